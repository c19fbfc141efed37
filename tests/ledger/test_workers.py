"""Four processes with 50 runs each share one budget, and the ledger agrees with what the provider has served."""

import multiprocessing
import threading
from decimal import Decimal

import pytest

from agentroster.limits import Budget
from tests.integrations.providers import Reply, Tokens, serving
from tests.ledger.kit import registry_on, rows
from tests.ledger.postgres import PATIENCE, until
from tests.ledger.worker import work

TOKENS, COST = 1100, Decimal("0.002")
"""Of each request that is served."""
IN_TOKENS = Budget(tokens=60 * TOKENS + 1, per="day")
IN_DOLLARS = Budget(usd=60 * COST + Decimal("0.0001"), per="month")
NAMES = "first", "second", "third", "fourth"


class Fleet:
    """The workers, and a provider that keeps its answers back until `answering` is set."""

    def __init__(self, server):
        self.server, self.answering, self.workers = server, threading.Event(), {}
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["tests.ledger.worker", "genai_prices", "openai.resources"])
        self.has_met_an_outage = self._context.Event()
        self._barriers = []
        server.script = self._answer

    def start(self, names, url, budget, *, hangs_up=False, **options):
        options |= {"database": url, "provider": self.server.openai_url, "budget": budget}
        self._barriers.append(together := self._context.Barrier(len(names)))
        for name in names:
            arguments = options, name, together, self.has_met_an_outage, hangs_up
            self.workers[name] = self._context.Process(target=work, args=arguments)
            self.workers[name].start()

    def wait_for_requests(self, count):
        until(lambda: len(self.server.requests) >= count)

    def join(self, names):
        self.answering.set()
        for name in names:
            self.workers[name].join(PATIENCE)
            assert self.workers[name].exitcode == 0

    def served(self):
        return sum(request.finished for request in self.server.requests if request.key in NAMES)

    def stop(self):
        for worker in self.workers.values():
            worker.kill()
            worker.join()
        self.answering.set()

    def _answer(self, request):
        if request.streamed:
            return Reply(then="stall", usage=None)
        self.answering.wait(PATIENCE * 2)
        return Reply(usage=Tokens(input=1000, output=100, cache_read=0))


@pytest.fixture
def fleet():
    with serving() as server:
        fleet = Fleet(server)
        try:
            yield fleet
        finally:
            fleet.stop()


def report(url, **filters):
    with registry_on(url) as registry:
        return registry.usage.report_sync(**filters)


def check_the_books(url, fleet, budget):
    (whole,), served = report(url), fleet.served()
    if budget.usd:
        assert budget.usd <= whole.cost < budget.usd + COST
    else:
        assert budget.tokens <= whole.input_tokens + whole.output_tokens < budget.tokens + TOKENS
    lines = [line for line in report(url, by="user") if line.user in NAMES]
    assert sum(line.estimated for line in lines) == 0
    assert sum(line.requests for line in lines) == served
    assert sum(line.input_tokens + line.output_tokens for line in lines) == served * TOKENS
    assert sum(line.cost for line in lines) == served * COST


def test_workers_that_start_together_on_an_empty_database_pass_a_budget_by_one_request(url, fleet):
    fleet.start(NAMES, url, IN_DOLLARS)
    fleet.wait_for_requests(30)
    fleet.join(NAMES)
    check_the_books(url, fleet, IN_DOLLARS)
    assert fleet.served() == len(fleet.server.requests) == 61
    assert rows(url, "agentroster_holds") == []
    assert not fleet.has_met_an_outage.is_set()


def test_a_killed_workers_holds_expire_and_its_requests_are_estimates(url, fleet):
    fleet.start(["doomed"], url, IN_TOKENS, lease=2)
    fleet.wait_for_requests(20)
    fleet.start(NAMES[:3], url, IN_TOKENS)
    fleet.workers["doomed"].kill()
    fleet.join(NAMES[:3])
    check_the_books(url, fleet, IN_TOKENS)
    (lost,) = report(url, user="doomed")
    assert 50 >= lost.estimated == lost.requests >= sum(request.key == "doomed" for request in fleet.server.requests)


def test_a_database_that_restarts_loses_no_row_and_lets_nothing_past(postgres, fleet):
    url = postgres.new_database()
    fleet.start(NAMES, url, IN_TOKENS)
    fleet.wait_for_requests(30)
    postgres.crash()
    fleet.answering.set()
    assert fleet.has_met_an_outage.wait(PATIENCE)
    until(lambda: fleet.served() >= 30)
    postgres.start()
    fleet.join(NAMES)
    check_the_books(url, fleet, IN_TOKENS)
    assert fleet.served() == 61
    assert rows(url, "agentroster_holds") == []


def test_clients_that_hang_up_pay_an_estimate_and_leave_no_hold(url, fleet):
    fleet.start(["leaver"], url, IN_DOLLARS, hangs_up=True)
    fleet.wait_for_requests(10)
    fleet.start(NAMES[:3], url, IN_DOLLARS)
    fleet.join(["leaver", *NAMES[:3]])
    check_the_books(url, fleet, IN_DOLLARS)
    (left,) = report(url, user="leaver")
    assert left.estimated == left.requests == sum(request.streamed for request in fleet.server.requests)
    assert left.cost > 0
    assert rows(url, "agentroster_holds") == []
