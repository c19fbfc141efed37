"""Views of an event stream. Each takes stored events at once, or is called with live ones as a listener."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

from agentroster.errors import InvalidDefinition
from agentroster.events.envelope import RegistryEvent
from agentroster.events.tree import Node, RunTree


class EventView:
    """Subclass this, and write `add`. It is called with one event at a time, also from several threads.

    Give a view stored events, or register it as a listener. It keeps everything, so register it on a run and not on a
    long-lived app.
    """

    def __init__(self, events: Iterable[RegistryEvent] = ()) -> None:
        self._lock = threading.Lock()
        for event in events:
            self.add(event)

    def __call__(self, event: RegistryEvent) -> None:
        with self._lock:
            self.add(event)

    def add(self, event: RegistryEvent) -> None:
        raise NotImplementedError


class ToolTimeline(EventView):
    """Tool calls, in the order in which they started."""

    def __init__(self, events: Iterable[RegistryEvent] = ()) -> None:
        self._tree = RunTree()
        super().__init__(events)

    def add(self, event: RegistryEvent) -> None:
        if event.kind.startswith("tool."):
            self._tree(event)

    @property
    def calls(self) -> list[Node]:
        started = [(node.started.time, node) for root in self._tree.roots for node in root.walk() if node.started]
        return [node for _, node in sorted(started, key=lambda pair: pair[0])]


class StreamedText(EventView):
    """The text of `model.delta` events. It needs them with `content=True`."""

    def __init__(self, events: Iterable[RegistryEvent] = ()) -> None:
        self._pieces: dict[str | None, list[str]] = defaultdict(list)
        super().__init__(events)

    def add(self, event: RegistryEvent) -> None:
        if event.kind == "model.delta":
            piece = event.payload.get("delta", event.payload.get("text", ""))
            if isinstance(piece, Mapping) and piece.get("type") == "str":
                raise InvalidDefinition("these events hold summaries. For their text, listen with content=True")
            self._pieces[event.parent].append(piece if isinstance(piece, str) else "")

    @property
    def by_span(self) -> dict[str | None, str]:
        """Each model call's text, by the id of its `started` event."""
        with self._lock:
            return {span: "".join(pieces) for span, pieces in self._pieces.items()}

    @property
    def text(self) -> str:
        return "".join(self.by_span.values())


class StateChange(NamedTuple):
    run_id: str | None
    graph: str | None
    node: str | None
    update: Any
    """What the node changed or, without `content=True`, a summary of it."""


class GraphChanges(EventView):
    """What each node of each graph changed, from `graph.node_completed` events."""

    def __init__(self, events: Iterable[RegistryEvent] = ()) -> None:
        self.changes: list[StateChange] = []
        super().__init__(events)

    def add(self, event: RegistryEvent) -> None:
        if event.kind == "graph.node_completed":
            run_id, payload = event.run.run_id if event.run else None, event.payload
            self.changes.append(StateChange(run_id, event.component, payload.get("node"), payload.get("update")))


@dataclass
class Total:
    tokens: Counter[str] = field(default_factory=Counter)
    cost: Decimal = Decimal(0)
    """The sum of the costs that are known."""
    complete: bool = True
    """`False` if some usage is an estimate or came without a cost, or a model's request was not metered at all."""


class Usage(EventView):
    """The sum of the `usage` and `cost` in payloads: in all, and by root run, tenant and model.

    `total`, and each value of `by_run`, `by_tenant` and `by_model`, has `tokens`, a `Decimal` `cost` and `complete`.
    That is false if some usage was an estimate or had no cost, or a model's span had no usage. Every payload counts, so
    report each usage once.
    """

    def __init__(self, events: Iterable[RegistryEvent] = ()) -> None:
        self.total = Total()
        self.by_run: dict[str | None, Total] = {}
        self.by_tenant: dict[str | None, Total] = {}
        self.by_model: dict[str | None, Total] = {}
        super().__init__(events)

    def add(self, event: RegistryEvent) -> None:
        usage, cost = event.payload.get("usage"), _money(event.payload.get("cost"))
        if not isinstance(usage, Mapping) and cost is None and event.kind not in ("model.completed", "model.failed"):
            return
        counts = {name: n for name, n in usage.items() if type(n) is int} if isinstance(usage, Mapping) else {}
        model = event.component if event.component and event.component.kind == "model" else None
        for total in (
            self.total,
            self.by_run.setdefault(event.run.root_run_id if event.run else None, Total()),
            self.by_tenant.setdefault(event.tenant, Total()),
            self.by_model.setdefault(model, Total()),
        ):
            total.tokens.update(counts)
            total.cost += cost or 0
            total.complete &= cost is not None and not event.payload.get("estimated")


def _money(value: Any) -> Decimal | None:
    try:
        amount = Decimal(str(value))
    except InvalidOperation:
        return None
    return amount if amount.is_finite() else None
