from decimal import Decimal

import pytest

from agentroster import EventFilter
from agentroster.errors import InvalidDefinition
from agentroster.events import EventView, GraphChanges, RunTree, StreamedText, ToolTimeline, Usage
from agentroster.testing import deterministic


def play(registry):
    def call_model(name, words, **payload):
        with registry.span(f"model:{name}") as span:
            for word in words:
                registry.emit("model.delta", f"model:{name}", word)
            span.payload.update(payload)

    with deterministic(registry):
        with registry.run(tenant="acme"):
            call_model("fast", ["Hel", "lo"], usage={"input_tokens": 10, "output_tokens": 2}, cost=Decimal("0.1"))
            with registry.run(), registry.span("graph:flow", kind="graph.node") as node:
                with pytest.raises(KeyError), registry.span("tool:lookup"):
                    raise KeyError
                call_model("fast", ["!"], usage={"input_tokens": 5}, cost=0.2)
                node.payload.update(node="triage", update={"queue": "billing"})
        with registry.run(tenant="globex"), registry.span("tool:search"):
            call_model("local", [], usage={"input_tokens": 1}, cost=None)


@pytest.fixture(params=["live", "stored"])
def view(request, shared, hear):
    def view(cls):
        events = hear(shared, content=True)
        shared.listeners.register("view", live := cls(), content=True)
        play(shared)
        return live if request.param == "live" else cls(events)

    return view


def test_the_run_tree_as_text_and_json(view):
    tree = view(RunTree)
    assert tree.roots[0].text().splitlines() == [
        "run tenant=acme completed 14.0 ms",
        "├─ model:fast completed 3.0 ms $0.1",
        "│  └─ model.delta x2",
        "└─ run completed 8.0 ms",
        "   └─ graph.node graph:flow completed 6.0 ms",
        "      ├─ tool:lookup failed (KeyError) 1.0 ms",
        "      └─ model:fast completed 2.0 ms $0.2",
        "         └─ model.delta",
    ]
    (tool,) = tree.json()[1]["children"]
    assert (tool["name"], tool["tenant"], tool["status"], tool["seconds"]) == (
        "tool:search",
        "globex",
        "completed",
        0.003,
    )


def test_a_tree_from_part_of_a_stream_keeps_what_it_can(shared, hear):
    events = hear(shared, filter=EventFilter(["tool.*", "run.completed"], tenant="acme"))
    play(shared)
    assert RunTree(events).text(times=False).splitlines() == [
        "run tenant=acme completed",
        "└─ run completed",
        "   └─ span unknown",
        "      └─ tool:lookup failed (KeyError)",
    ]
    assert RunTree(events[:1]).text().endswith("tool:lookup running")


def test_names_cannot_forge_lines_or_send_escape_codes(registry, hear):
    events = hear(registry)
    with registry.run(user="a\n\x1b[2Jb"):
        pass
    assert RunTree(events).text(times=False) == r"run user=a\n\x1b[2Jb completed"


def test_the_tool_timeline(view):
    calls = view(ToolTimeline).calls
    assert [(call.name, call.status, call.seconds) for call in calls] == [
        ("tool:lookup", "failed", 0.001),
        ("tool:search", "completed", 0.003),
    ]


def test_streamed_text(view):
    streamed = view(StreamedText)
    assert (list(streamed.by_span.values()), streamed.text) == (["Hello", "!"], "Hello!")


def test_streamed_text_says_that_it_needs_content(shared, hear):
    events = hear(shared)
    play(shared)
    with pytest.raises(InvalidDefinition, match="content=True"):
        StreamedText(events)


def test_graph_changes(view):
    assert [change[1:] for change in view(GraphChanges).changes] == [("graph:flow", "triage", {"queue": "billing"})]


def test_usage_adds_up_exactly_and_says_when_a_cost_is_unknown(view):
    usage = view(Usage)
    acme = usage.by_tenant["acme"]
    assert (acme.tokens, acme.cost, acme.complete) == ({"input_tokens": 15, "output_tokens": 2}, Decimal("0.3"), True)
    assert acme == usage.by_model["model:fast"] == next(iter(usage.by_run.values()))
    assert (usage.total.tokens["input_tokens"], usage.total.cost, usage.total.complete) == (16, Decimal("0.3"), False)


def test_an_app_can_write_its_own_view(view):
    class Failures(EventView):
        count = 0

        def add(self, event):
            self.count += event.level == "error"

    assert view(Failures).count == 1
