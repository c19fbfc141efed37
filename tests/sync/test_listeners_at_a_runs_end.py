"""A run that ends on the shared loop stays open until a sync listener has heard of that."""

import time

from agentroster import EventFilter


def test_a_listener_can_still_use_the_run(registry):
    @registry.listeners.register(filter=EventFilter(["agent.completed", "run.completed"]))
    def slow(event):
        time.sleep(0.02)
        heard.append(registry.config.run_id == event.run.run_id)

    heard = []
    registry.agents.register("support", lambda input: input)
    registry.agents.invoke_sync("support", "hi")
    assert heard == [True, True]
