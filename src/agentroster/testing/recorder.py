"""`EventRecorder`: keeps a registry's events, for assertions."""

from __future__ import annotations

from contextlib import ExitStack
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, Self

from agentroster import Registry
from agentroster._values.ids import ComponentId
from agentroster.adapters import follow_aliases, tap_events
from agentroster.events.envelope import RegistryEvent
from agentroster.events.filters import EventFilter
from agentroster.events.kinds import LEVELS
from agentroster.events.tree import RunTree


class Seen:
    """A place in the recording. A further `saw` looks only at what came after it."""

    def __init__(self, registry: Registry, events: list[RegistryEvent], position: int = -1) -> None:
        self._registry = registry
        self.events = events
        self._position = position

    @property
    def event(self) -> RegistryEvent:
        """The event that `saw` found."""
        return self.events[self._position]

    def saw(self, kind: str, component: str | None = None) -> Seen:
        """Fail unless there was such an event. `kind` may be a pattern, and `component` an id or a bare name."""
        __tracebackhide__ = True
        positions = self._find(kind, component)
        if later := [position for position in positions if position > self._position]:
            return Seen(self._registry, self.events, later[0])
        after = f" after {self.event.kind}, only before it" if positions else ""
        raise self._failure(f"saw no {_wanted(kind, component)}{after}")

    def never(self, kind: str, component: str | None = None) -> Self:
        """Fail if there was such an event, anywhere in the recording."""
        __tracebackhide__ = True
        if kind not in LEVELS and "*" not in kind and (close := get_close_matches(kind, LEVELS, n=1, cutoff=0.88)):
            raise ValueError(
                f'{kind} would never be seen. Did you mean "{close[0]}"? For a kind of your own, write "{kind}*"'
            )
        if positions := self._find(kind, component):
            raise self._failure(f"expected no {_wanted(kind, component)}, but saw {len(positions)}")
        return self

    def _find(self, kind: str, component: str | None) -> list[int]:
        def is_it(id: ComponentId | None) -> bool:
            if component is None or id is None:
                return component is None
            asked = follow_aliases(self._registry, ComponentId(component, None if ":" in component else id.kind))
            return any(each in (id, id.key, f"{id.kind}:{id.name}") for each in asked)

        return [n for n, event in enumerate(self.events) if fnmatchcase(event.kind, kind) and is_it(event.component)]

    def _failure(self, message: str) -> AssertionError:
        outside = [f"{event.kind} {event.component or ''}" for event in self.events if not event.run]
        return AssertionError("\n".join([message, RunTree(self.events).text(times=False) or "(no runs)", *outside]))


def _wanted(kind: str, component: str | None) -> str:
    return f"{kind} of {component}" if component else kind


class EventRecorder(Seen):
    """Records every tenant's events, in every thread, from now until `close()` or the end of its `with` block.

        recorder.saw("tool.started", "charge").saw("tool.completed").never("*.failed")

    A kind may be a pattern, and a component an id, an alias or a name. A failed check prints the run tree.
    """

    def __init__(self, registry: Registry, filter: EventFilter | None = None, *, content: bool = False) -> None:
        super().__init__(registry, [])
        self._recording = ExitStack()
        self._recording.callback(tap_events(registry, self.events.append, filter, content=content))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        self._recording.close()

    @property
    def tree(self) -> RunTree:
        return RunTree(self.events)

    def snapshot(self) -> list[dict[str, Any]]:
        """The events as JSON that is the same each time: without times or empty fields, and with ids numbered."""
        numbers: dict[str, int] = {}
        records = []
        for event in self.events:
            record = event.model_dump(mode="json", exclude={"version", "time", "level"})
            record |= record.pop("run") or {}
            for name in ("root_run_id", "parent_run_id", "run_id", "parent", "span_id", "id"):
                if id := record.get(name):
                    record[name] = numbers.setdefault(id, len(numbers) + 1)
            records.append({name: value for name, value in record.items() if value})
        return records
