"""`EventFilter`: which events a listener or a subscriber wants."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Protocol

from agentroster._values.frozen import freeze_strings
from agentroster._values.ids import KINDS, VIEWS, ComponentId
from agentroster.errors import InvalidDefinition
from agentroster.events.envelope import RegistryEvent, RunInfo
from agentroster.events.kinds import RANKS, Level


class Heading(Protocol):
    """The parts of an event that a filter reads. They are known before the event is built."""

    @property
    def kind(self) -> str: ...
    @property
    def level(self) -> Level: ...
    @property
    def component(self) -> ComponentId | None: ...
    @property
    def tenant(self) -> str | None: ...
    @property
    def run(self) -> RunInfo | None: ...
    @property
    def tags(self) -> tuple[str, ...]: ...


@dataclass(frozen=True)
class EventFilter:
    """An event must match every field that is given: any one item of a list, but all of `tags`.

    `kinds` takes names and patterns such as `tool.*`, and `run_id` covers that run's descendants.
    """

    kinds: Collection[str] | None = None
    component_kinds: Collection[str] | None = None
    component_names: Collection[str] | None = None
    run_id: str | None = None
    thread_id: str | None = None
    tenant: str | None = None
    tags: Collection[str] = ()
    min_level: Level = "debug"

    def __post_init__(self) -> None:
        values = vars(self)
        for name in ("kinds", "component_kinds", "component_names", "tags"):
            if values[name] is not None or name == "tags":
                values[name] = freeze_strings(name, values[name])
        if self.component_kinds:
            values["component_kinds"] = kinds = tuple(KINDS.get(kind, kind) for kind in self.component_kinds)
            if unknown := [kind for kind in kinds if kind not in VIEWS]:
                raise InvalidDefinition(f"{unknown[0]!r} is not a kind of component: {', '.join(VIEWS)}")
        if self.component_names:
            values["component_names"] = tuple(ComponentId(name, "tool").ref for name in self.component_names)
        if self.min_level not in RANKS:
            raise InvalidDefinition(f"min_level is one of {', '.join(RANKS)}, not {self.min_level!r}")

    def hears(self, kind: str, level: Level) -> bool:
        return RANKS[level] >= RANKS[self.min_level] and (self.kinds is None or _is_one_of(kind, tuple(self.kinds)))

    def matches(self, event: Heading, ancestors: Callable[[], Iterable[str]] = tuple) -> bool:
        """`ancestors` gives the ids of the runs above the event's, which names only its parent and root."""
        if not self.hears(event.kind, event.level) or self.tenant not in (None, event.tenant):
            return False
        id = event.component
        if self.component_kinds is not None and not (id and id.kind in self.component_kinds):
            return False
        if self.component_names is not None:
            if not id or not {id.ref, id.path}.intersection(self.component_names):
                return False
        if self.tags and not set(self.tags).issubset(event.tags):
            return False
        if self.run_id is None and self.thread_id is None:
            return True
        if (run := event.run) is None or self.thread_id not in (None, run.thread_id):
            return False
        return self.run_id in (None, run.run_id, run.parent_run_id, run.root_run_id) or self.run_id in ancestors()

    def select(self, events: Iterable[RegistryEvent]) -> Iterator[RegistryEvent]:
        """The matching events of a stored stream."""
        return filter(self.follower(), events)

    def follower(self) -> Callable[[RegistryEvent], bool]:
        """Like `matches`, for events in their order, from which it learns the runs inside `run_id`."""
        family, unbound = {self.run_id}, replace(self, run_id=None)

        def matches(event: RegistryEvent) -> bool:
            if self.run_id and event.run and event.run.parent_run_id in family:
                family.add(event.run.run_id)
            descends = self.run_id and event.run and event.run.run_id in family
            return (unbound if descends else self).matches(event)

        return matches


@lru_cache(maxsize=4096)
def _is_one_of(kind: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(kind, pattern) for pattern in patterns)
