"""The desk as two uvicorn processes that share PostgreSQL and Redis."""

import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from decimal import Decimal
from pathlib import Path

import anyio
import httpx2
import pytest
from fastapi.testclient import TestClient

from containers.support_desk import SupportDesk
from examples.support_desk.chat import WAITING
from examples.support_desk.test_caller import Caller
from examples.support_desk.web import create_app
from tests.integrations import redis_server
from tests.ledger import postgres
from tests.ledger.postgres import until


@contextmanager
def worker(environment):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        command = [sys.executable, "-m", "uvicorn", "--factory", "examples.support_desk.web:create_app"]
        command += ["--fd", str(descriptor), "--log-level", "warning"]
        process = subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, pass_fds=[descriptor])
    try:
        with httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=90, trust_env=False) as client:
            yield Caller(client)
    finally:
        process.terminate()
        process.wait()


@pytest.fixture(scope="module")
def server():
    with postgres.running() as server:
        yield server


@pytest.fixture(scope="module")
def workers(server, tmp_path_factory):
    database = server.new_database()
    with ExitStack() as stack:
        redis = stack.enter_context(redis_server.running(tmp_path_factory.mktemp("redis")))
        stack.callback(redis.client.close)
        environment = {**os.environ, "DESK_DATABASE": database, "DESK_REDIS": redis.url, "DESK_ADMIN_TOKEN": "admin"}
        yield [stack.enter_context(worker(environment)) for _ in range(2)]


def at_once(count, call):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(call, range(count)))


def waiting_for(desk, customer):
    return [waiting for waiting in desk.waiting("acme") if waiting["customer"] == customer]


def test_an_admins_edit_reaches_the_other_worker(workers):
    one, other = workers
    assert other.ask("acme", "Refund order 1001").text.endswith(WAITING)

    assert one.edit("acme", deny={"tools": ["refund"]}).status_code == 204
    until(lambda: other.ask("acme", "Refund order 1001").text.endswith("I cannot pay it back."))

    assert one.edit("acme").status_code == 204
    until(lambda: other.ask("acme", "Refund order 1001").text.endswith(WAITING))


def test_a_refund_is_approved_through_the_other_worker_and_gets_one_receipt(workers):
    one, other = workers
    one.ask("acme", "Where is order 1002?", customer="c2")
    assert other.ask("acme", "Refund it.", customer="c2").text.endswith(WAITING)

    assert one.decide("acme", *waiting_for(one, "c2")).json().endswith("(Acme anvil) is now refunded.")
    assert until(lambda: other.receipts("acme", "c2")) == [1002]
    assert other.receipts("globex", "c2") == []
    assert other.ask("globex", "Where is order 1002?", customer="c2").text.endswith("(Globex hammock) is shipped.")


def test_of_decisions_made_at_once_on_both_workers_one_counts(workers):
    workers[0].ask("acme", "Refund order 1003", customer="c3")
    [waiting] = waiting_for(workers[0], "c3")

    statuses = at_once(6, lambda n: workers[n % 2].decide("acme", waiting).status_code)
    assert sorted(statuses) == [200, 404, 404, 404, 404, 404]


def test_a_customers_rate_of_refunds_holds_across_both(workers):
    for number in (1004, 1014, 1024, 1034):
        workers[0].ask("acme", f"Refund order {number}", customer="c4")
    workers[0].ask("acme", "Refund order 1005", customer="c5")

    waiting = waiting_for(workers[0], "c4")
    assert [workers[n % 2].decide("acme", waiting[n]).status_code for n in range(4)] == [200, 200, 200, 429]
    assert waiting_for(workers[0], "c4") == waiting[3:]
    assert workers[1].decide("acme", *waiting_for(workers[0], "c5")).status_code == 200


def test_a_budget_holds_across_both_and_stops_nobody_else(workers):
    def spent():
        return sum(Decimal(line["cost"]) for line in workers[0].bill("globex"))

    def knows_the_budget(desk):
        return len(desk.call("admin", "GET", "/inspector/usage/budgets?tenant=globex").json()["items"]) == 2

    def ask(n):
        return workers[n % 2].ask("globex", "Where is order 1006?", customer="c6", thread=str(n)).status_code

    budget, dearest_request = spent() + Decimal("0.0001"), Decimal("0.00003")
    workers[0].edit("globex", limits=[{"kind": "budget", "usd": str(budget), "per": "month"}])
    until(lambda: all(map(knows_the_budget, workers)))
    until(lambda: 429 in at_once(12, ask) and spent() >= budget)

    assert spent() < budget + dearest_request
    assert [ask(0), ask(1)] == [429, 429]
    assert workers[1].ask("acme", "Your hours?", customer="c6").text.endswith("Berlin time.")
    workers[0].edit("globex")
    until(lambda: [ask(0), ask(1)] == [200, 200])


def test_both_give_the_canary_to_the_same_customers(workers):
    def thanked(desk):
        return at_once(10, lambda n: "Thank you" in desk.ask("globex", "Your hours?", customer=f"c{n}").text)

    assert thanked(workers[0]) == thanked(workers[1])
    assert set(thanked(workers[0])) == {True, False}


def test_each_workers_inspector_shows_the_others_runs(workers):
    one, other = workers
    run = one.ask("acme", "Your hours?").headers["run-id"]

    assert until(lambda: run in other.call("admin", "GET", "/inspector/runs").text)


def test_a_tenant_whose_model_hangs_holds_up_no_other(server, monkeypatch):
    """Acme has a refund in an open transaction, and more chats than the database's pool has connections."""
    monkeypatch.setenv("DESK_DATABASE", server.new_database())
    monkeypatch.delenv("DESK_REDIS", raising=False)
    container, hanging, released = SupportDesk(), [], threading.Event()

    async def hang(call, next):
        if call.id == "model:large_stand_in":
            hanging.append(call)
            while not released.is_set():
                await anyio.sleep(0.05)
        return await next(call)

    with TestClient(create_app(container)) as client, ThreadPoolExecutor(37) as pool:
        desk = Caller(client)
        desk.ask("acme", "Refund order 1001")
        container.registry().middleware.register("hang", hang)
        try:
            replies = [pool.submit(desk.decide, "acme", *desk.waiting("acme"))]
            replies += [pool.submit(desk.ask, "acme", "Hello") for _ in range(36)]
            until(lambda: len(hanging) == len(replies))
            assert desk.ask("globex", "Refund order 1001").text.endswith("passed it to our staff.")
        finally:
            released.set()
        assert {reply.result().status_code for reply in replies} == {200}
