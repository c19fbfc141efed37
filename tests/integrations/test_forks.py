"""What was set up before a fork works in each child."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest

from tests.integrations.redis_server import PATIENCE, running, until

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def write_agent(home, instructions):
    (home / "agents/helper").mkdir(parents=True, exist_ok=True)
    (home / "draft").write_text(f"id: helper\nname: Helper\ninstructions: {instructions}\n")
    (home / "draft").replace(home / "agents/helper/manifest.yaml")


@contextmanager
def gunicorn(home):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["--preload", "--workers=2", f"--bind=fd://{listener.fileno()}", "--no-control-socket"]
        process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "gunicorn",
                *options,
                "--graceful-timeout=1",
                "tests.integrations.preloaded_app:app",
            ],
            pass_fds=[listener.fileno()],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "APP_HOME": str(home)},
        )
        address = listener.getsockname()
    try:
        yield address
    finally:
        process.terminate()
        process.wait()


def ask_both(address, cursor=""):
    """Each worker's answer. A sync worker takes one connection at a time, so a silent one keeps it for later."""
    with socket.create_connection(address, PATIENCE) as held, held.makefile("rb") as reply:
        other = httpx2.get(f"http://127.0.0.1:{address[1]}/?{cursor}", timeout=PATIENCE, trust_env=False)
        held.sendall(f"GET /?{cursor} HTTP/1.0\r\n\r\n".encode())
        answers = [other.json(), json.loads(reply.read().partition(b"\r\n\r\n")[2])]
    return sorted(answers, key=lambda answer: answer["pid"])


def test_gunicorns_preloaded_workers_serve_watch_listen_and_log_each_for_itself(tmp_path):
    write_agent(tmp_path, "first")
    with gunicorn(tmp_path) as address:
        one, two = ask_both(address)
        assert one["pid"] != two["pid"]
        for answer in (one, two):
            assert (answer["agent"], answer["heard"], answer["logged"]) == ("preloaded", *[[answer["pid"]]] * 2)
        (tmp_path / "go on").touch()

        own, foreign = ask_both(address, one["cursor"])
        assert (own["gap"], own["logged"]) == (False, [one["pid"]])
        assert (foreign["gap"], foreign["logged"]) == (True, [two["pid"]] * 2)

        write_agent(tmp_path, "edited")
        until(lambda: [answer["agent"] for answer in ask_both(address)] == ["edited"] * 2)
        until(lambda: (tmp_path / "master").read_text() == "edited")


def run_program(program, *arguments):
    done = subprocess.run([sys.executable, "-c", program, *arguments], timeout=PATIENCE, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_invalidations_that_were_shared_before_the_fork_pass_between_parent_and_child(tmp_path):
    program = """
import os, signal, sys, time
from agentroster import Registry, Tenant
from agentroster.integrations.redis import share_invalidations

def load(tenant):
    with registry.run(tenant=tenant):
        pass

def wait_to_lose(tenant):
    while tenant in registry.tenants.loaded():
        time.sleep(0.01)

registry = Registry(tenants=lambda id: Tenant())
with share_invalidations(registry, sys.argv[1]):
    load("ping")
    if child := os.fork():
        wait_to_lose("ping")
        registry.tenants.invalidate("pong")
        print(os.waitpid(child, 0)[1])
    else:
        signal.alarm(20)
        wait_to_lose("ping")  # as it does on subscribing
        load("pong")
        registry.tenants.invalidate("ping")
        wait_to_lose("pong")
"""
    with running(tmp_path) as server:
        assert run_program(program, server.url) == ["0"]


def test_events_that_the_parents_listener_is_working_on_are_not_heard_again_in_the_child():
    program = """
import asyncio, os, threading
from agentroster import EventFilter, Registry

registry, heard, working, forked = Registry(), [], threading.Event(), threading.Event()

async def listener(event):
    working.set()
    forked.wait()
    heard.append(event.kind)

async def serve(*kinds):
    async with registry:
        for kind in kinds:
            registry.emit(kind)
    print(*heard, flush=True)

registry.listeners.register(listener, filter=EventFilter("my.*"))
(thread := threading.Thread(target=asyncio.run, args=[serve("my.one", "my.two")])).start()
working.wait()
if child := os.fork():
    os.waitpid(child, 0)
    forked.set()
else:
    forked = threading.Event()
    forked.set()
    asyncio.run(serve("my.child"))
    os._exit(0)
"""
    assert run_program(program) == ["my.child", "my.one", "my.two"]
