"""Two uvicorn processes on one Redis. Each has its own port, so that a test can say which one it asks."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx2
import pytest

from agentroster import RegistryEvent
from agentroster.events import RunTree
from tests.integrations.redis_server import PATIENCE, running, until

ONE_RUN = ["run.started", "agent.started", "tool.started", "tool.completed", "agent.completed", "run.completed"]


@contextmanager
def worker(url):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "tests.integrations.redis_worker", url, str(listener.fileno())]
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        process = subprocess.Popen(command, pass_fds=[listener.fileno()], cwd=Path(__file__).parents[2])
    try:
        with httpx2.Client(base_url=address, headers={"x-tenant": "acme"}, timeout=PATIENCE, trust_env=False) as client:
            client.pid = process.pid
            yield client
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with running(tmp_path_factory.mktemp("redis")) as server, ExitStack() as stack:
        yield [stack.enter_context(worker(server.url)) for _ in range(2)]


def invoke(client, agent="support", tenant="acme"):
    """Returns once the run's events have reached Redis."""
    headers = {"x-tenant": tenant}
    outcome = client.post(f"/agents/{agent}/invoke", json={"input": "hi"}, headers=headers).raise_for_status().json()
    until(lambda: "run.completed" in client.get(f"/runs/{outcome['run_id']}/events", headers=headers).text)
    return outcome


@contextmanager
def stream(client, last_id=None):
    with client.stream("GET", "/events/stream", headers={"last-event-id": last_id} if last_id else {}) as response:
        yield messages(response.raise_for_status())


def messages(response):
    fields = {}
    for line in response.iter_lines():
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        else:
            if "data" in fields and fields.get("event") != "position":
                yield fields
            fields = {}


def take(messages, count):
    taken = [next(messages) for _ in range(count)]
    events = [json.loads(message["data"]) for message in taken]
    return [(event["run"]["root_run_id"], event["kind"]) for event in events], taken[-1]["id"]


def of(*outcomes):
    return [(outcome["run_id"], kind) for outcome in outcomes for kind in ONE_RUN]


def test_a_run_on_one_worker_streams_from_the_other_to_its_own_tenant_alone(workers):
    one, two = workers
    with stream(two) as live:
        foreign, own = invoke(one, tenant="globex"), invoke(one)
        assert take(live, 6)[0] == of(own)
    assert own["output"] == one.pid
    assert two.get(f"/runs/{foreign['run_id']}/events").status_code == 404


def test_a_client_that_reconnects_to_either_worker_misses_nothing_and_gets_nothing_twice(workers):
    one, two = workers
    with stream(two) as live:
        first = invoke(one)
        before, last_id = take(live, 3)
    second = invoke(two)
    with stream(one, last_id) as live:
        third = invoke(two)
        assert before + take(live, 15)[0] == of(first, second, third)


def test_a_client_that_retention_has_passed_is_told_of_the_gap(workers):
    one, two = workers
    with stream(two) as live:
        invoke(one)
        _, last_id = take(live, 6)
    later = [invoke(one) for _ in range(9)]
    with stream(two, last_id) as live:
        assert next(live)["event"] == "gap"
        left = []
        while of(later[-1])[-1] not in left:
            left += take(live, 1)[0]
    assert 25 <= len(left) <= 50  # the other tenant keeps its share
    assert left == of(*later)[-len(left) :]


def test_a_run_continued_on_another_worker_is_in_the_same_tree(workers):
    one, two = workers
    first = invoke(one, "hand_over")
    assert two.post("/jobs", params={"config": first["output"]}).json() == two.pid
    path = f"/runs/{first['run_id']}/events"
    until(lambda: one.get(path).text.count("run.completed") == 2)
    tree = RunTree(RegistryEvent.model_validate(item) for item in one.get(path).json()["items"])
    assert tree.text(times=False).splitlines() == [
        "run tenant=acme completed",
        "└─ agent:hand_over completed",
        "   └─ run completed",
        "      └─ agent:support completed",
        "         └─ tool:pid completed",
    ]


def test_an_invalidation_on_one_worker_reaches_the_other(workers):
    one, two = workers
    invoke(two), invoke(two, tenant="globex")
    assert two.get("/tenants").json() == ["acme", "globex"]
    one.delete("/tenants/acme").raise_for_status()
    until(lambda: two.get("/tenants").json() == ["globex"])
