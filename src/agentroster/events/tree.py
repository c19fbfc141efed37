"""The run tree, rebuilt from envelopes alone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from agentroster.events.envelope import RegistryEvent
from agentroster.events.kinds import prefix_of

_ENDS = ("completed", "failed")
_SPANS = ("run.", "agent.", "graph.", "graph.node_", "tool.", "model.")


def printable(text: str) -> str:
    """Text for a terminal or a log line, where a newline or an escape code must not take effect."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


@dataclass(eq=False)
class Node:
    """A run or a span. Either of its two events may be missing from a stream that was filtered or cut."""

    id: str
    started: RegistryEvent | None = None
    ended: RegistryEvent | None = None
    events: list[RegistryEvent] = field(default_factory=list)
    """The other events that happened directly in it."""
    children: list[Node] = field(default_factory=list)
    is_run: bool = False

    @property
    def name(self) -> str:
        """The component's id, or `run`."""
        event = self.started or self.ended
        if event is None:
            return "run" if self.is_run else "span"
        kind = prefix_of(event.kind)[:-1]
        if event.component is None:
            return kind
        return event.component if kind == event.component.kind else f"{kind} {event.component}"

    @property
    def status(self) -> Literal["running", "completed", "failed", "cancelled", "unknown"]:
        if self.ended is None:
            return "running" if self.started else "unknown"
        if self.ended.kind.endswith("completed"):
            return "completed"
        return "cancelled" if self.ended.payload.get("cancelled") else "failed"

    @property
    def seconds(self) -> float | None:
        return (self.ended.time - self.started.time).total_seconds() if self.started and self.ended else None

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()

    def json(self) -> dict[str, Any]:
        event = self.started or self.ended
        return {
            "id": self.id,
            "name": str(self.name),
            "tenant": event and event.tenant,
            "user": event and event.user,
            "status": self.status,
            "error": self.ended.payload.get("error") if self.ended else None,
            "started": self.started.time.isoformat() if self.started else None,
            "seconds": self.seconds,
            "events": [event.kind for event in self.events],
            "children": [child.json() for child in self.children],
        }

    def text(self, *, times: bool = True) -> str:
        event = self.started or self.ended
        who = [f"{key}={value}" for key in ("tenant", "user") if (value := getattr(event, key, None))]
        return "\n".join(self._lines(who, times))

    def _lines(self, who: list[str], times: bool) -> Iterator[str]:
        node = self.started.payload.get("node") if self.started else None
        status: str = self.status
        if self.ended and self.ended.payload.get("interrupted") is True:
            status = "paused"
        words = [self.name, *([node] if isinstance(node, str) else []), *who, status]
        if self.started and isinstance(versions := self.started.payload.get("versions"), dict):
            words += [f"[{id} {reason}]" for id, reason in versions.items()]
        if self.status == "failed" and self.ended:
            words.append(f"({self.ended.payload.get('error')})")
        if times and self.seconds is not None:
            words.append(f"{self.seconds * 1000:.1f} ms")
        if self.ended and "usage" in self.ended.payload:
            cost = self.ended.payload.get("cost")
            words.append("cost unknown" if cost is None else f"${cost}")
        yield printable(" ".join(words))
        entries = [(child._time(), list(child._lines([], times))) for child in self.children]
        entries += [(time, [line]) for time, line in self._other_events()]
        entries.sort(key=lambda entry: entry[0])
        for number, (_, lines) in enumerate(entries, 1):
            first, rest = ("└─ ", "   ") if number == len(entries) else ("├─ ", "│  ")
            yield from (f"{rest if index else first}{line}" for index, line in enumerate(lines))

    def _other_events(self) -> Iterator[tuple[datetime, str]]:
        """One line for each kind and component, so that a thousand deltas stay readable."""
        groups: dict[str, list[RegistryEvent]] = {}
        for event in self.events:
            if event.kind.startswith("agent.child_"):  # the child's own line says it
                continue
            own = event.component is None or event.component == self.name
            line = event.kind if own else f"{event.kind} {event.component}"
            groups.setdefault(line + _why(event), []).append(event)
        for line, events in groups.items():
            yield events[0].time, printable(f"{line} x{len(events)}" if len(events) > 1 else line)

    def _time(self) -> datetime:
        event = self.started or self.ended or next(iter(self.events), None)
        return event.time if event else self.children[0]._time()


class RunTree:
    """A view of events, in any order. Give them at once, or call it with each, as a listener."""

    def __init__(self, events: Iterable[RegistryEvent] = ()) -> None:
        self._events = {event.id: event for event in events}

    def __call__(self, event: RegistryEvent) -> None:
        self._events[event.id] = event

    @property
    def roots(self) -> list[Node]:
        events = sorted(self._events.copy().values(), key=lambda event: event.time)
        nodes = {event.id: Node(event.id, event, is_run=_is_run(event.id, event)) for event in events if _opens(event)}
        above: dict[str, str | None] = {id: node.started.parent for id, node in nodes.items() if node.started}
        for event in events:
            if run := event.run:  # where an opening event is missing, the run's ids still give the place
                for id, parent in ((run.run_id, run.parent_run_id), (event.parent, run.run_id)):
                    if id and id not in nodes and not (_opens(event) and event.id == run.run_id):
                        nodes[id], above[id] = Node(id, is_run=_is_run(id, event)), parent
            if not _opens(event) and event.parent in nodes:
                node = nodes[event.parent]
                if _closes(event, node):
                    node.ended = event
                else:
                    node.events.append(event)
        roots: list[Node] = []
        for id, node in nodes.items():
            parent = above[id] if above[id] in nodes else _parent_run(node)
            (nodes[parent].children if parent in nodes else roots).append(node)
        return roots

    def text(self, *, times: bool = True) -> str:
        return "\n".join(root.text(times=times) for root in self.roots)

    def json(self) -> list[dict[str, Any]]:
        return [root.json() for root in self.roots]

    __str__ = text


def _why(event: RegistryEvent) -> str:
    """For a refusal, its rule. For model resolution, the step that led to the model, and what was wrong with it."""
    if event.kind == "registry.component_refused":
        return f" ({event.payload.get('why')})"
    if not event.kind.startswith("model.") or "source" not in event.payload:
        return ""
    return f" ({': '.join(str(event.payload[key]) for key in ('source', 'detail') if key in event.payload)})"


def _is_run(id: str, event: RegistryEvent) -> bool:
    return event.run is not None and event.run.run_id == id


def _opens(event: RegistryEvent) -> bool:
    return event.id == event.run.span_id if event.run else event.kind.endswith(".started")


def _closes(event: RegistryEvent, node: Node) -> bool:
    if node.ended or not event.kind.endswith(_ENDS):
        return False
    if node.started is None:
        return prefix_of(event.kind) in _SPANS
    return prefix_of(event.kind) == prefix_of(node.started.kind) and event.component == node.started.component


def _parent_run(node: Node) -> str | None:
    return node.started.run.parent_run_id if node.started and node.started.run else None
