"""Short versions of the benchmarks' memory checks."""

import pytest
from dependency_injector import providers

from agentroster import Component, EventFilter, Ref
from tests.benchmarks.requests import CONTENDERS
from tests.benchmarks.timing import growth

SLACK = 20_000  # bytes; a leak of one small object per operation would be several times this


@pytest.mark.parametrize("name", CONTENDERS)
def test_the_benchmarks_contenders_build_the_same_graph(name):
    request = CONTENDERS[name]()[0]
    one, other = request(5), request(5)
    assert one.client is other.client is one.service.users.session.client
    assert one.service.users.session is one.service.orders.session is not other.service.users.session


def test_plain_runs_leave_nothing_behind():
    assert growth(CONTENDERS["agentroster"]()[0], 5000) < SLACK


def test_runs_with_their_own_layers_overrides_and_listeners_leave_nothing_behind(shared):
    def session(key):
        yield key

    shared.stores.register("session", providers.Factory(session, Ref("credential:key")), lifetime="app")
    shared.tools.register("x", print)

    def requests(count):
        for number in range(count):
            listeners = {"ear": Component(lambda event: None, filter=EventFilter("run.*"))}
            with shared.run(tenant="acme", credentials={"key": f"key-{number}"}, listeners=listeners):
                with shared.override(tools={"x": len}), shared.run(deny={"tools": [f"t{number}"]}):
                    shared.stores.get("session")

    # The first round fills a bounded cache, and a weak table may be resized in another. A leak would show in each.
    assert any(growth(requests, 1000) < SLACK for _ in range(4))


@pytest.mark.anyio
async def test_a_stalled_subscriber_holds_no_more_than_its_buffer(registry):
    async with registry.run(), registry.events.subscribe(buffer=100):
        assert growth(lambda count: [registry.emit("my.event") for _ in range(count)], 5000) < SLACK
