"""What an async generator does under `invoke_sync` has the calling thread at hand, as the call itself has."""

import threading

from tests.sync.test_sync_listeners import hear


def test_a_streams_events_are_heard_before_its_next_item(registry):
    @registry.tools.register
    async def count():
        for number in range(2):
            registry.emit("my.step")
            yield number

    heard = hear(registry, ["my.*", "tool.completed"])
    with registry.run():
        assert [len(heard) for _ in registry.tools.invoke_sync("count")] == [1, 2]
    assert heard == ["my.step", "my.step", "tool.completed"]


def test_a_sync_tool_that_it_invokes_runs_in_the_calling_thread(registry):
    @registry.tools.register
    async def outer():
        yield await registry.tools.invoke("inner")

    registry.tools.register("inner", lambda: threading.get_ident())
    with registry.run():
        assert list(registry.tools.invoke_sync("outer")) == [threading.get_ident()]
