"""A real redis-server on loopback, without persistence, and what the Redis tests have in common."""

import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime

import anyio
import pytest
import redis

from agentroster import RegistryEvent
from agentroster.errors import LogUnavailable

PASSWORD = "open-sesame-42"
PATIENCE = 30


class Server:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url, protocol=2)
        self._folder = folder

    def start(self):
        options = {"bind": "127.0.0.1", "port": self.port, "save": "", "dir": self._folder, "requirepass": PASSWORD}
        options |= {"masterauth": PASSWORD, "repl-diskless-sync-delay": 0}
        arguments = [part for key, value in options.items() for part in (f"--{key}", str(value))]
        self.process = subprocess.Popen(["redis-server", *arguments], stdout=subprocess.DEVNULL)
        until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.client.connection_pool.disconnect()

    def stored(self):
        return [RegistryEvent.model_validate_json(f[b"event"]) for _, f in self.client.xrange("agentroster:events")]

    def _answers(self):
        assert self.process.poll() is None, "redis-server did not start"
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False


@contextmanager
def running(folder):
    if not shutil.which("redis-server"):
        (pytest.fail if "CI" in os.environ else pytest.skip)("the program redis-server is not installed")
    server = Server(folder)
    try:
        server.start()
        yield server
    finally:
        server.kill()


def until(condition):
    """For changes in another process, which give nothing to wait on."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def threads():
    """The adapter's. One that `close` has given up on ends by itself, after its pause between attempts."""
    return [thread for thread in threading.enumerate() if thread.name.startswith("agentroster-redis")]


def event(id, **fields):
    return RegistryEvent(id=str(id), time=datetime.now(UTC), kind="test.happened", level="info", **fields)


def ids(page):
    return [entry.event.id for entry in page.entries]


async def fill(log, *numbers, **fields):
    """Append, and wait until the last can be read."""
    for number in numbers:
        log.append(event(number, **fields))
    with anyio.fail_after(PATIENCE):
        while True:
            try:
                if str(numbers[-1]) in ids(await log.read(limit=100_000)):
                    return
            except LogUnavailable:
                pass
            await anyio.sleep(0.005)
