"""The fast path: a lookup that a table has answered before, with its bookkeeping worked out in advance.

What a component's declared arguments will find is the same in every run on one table. A plan has
that record ready, and builds the `"run"` components in one loop, dependencies first. Anything else that
happens, such as a lookup inside a factory, a teardown or a failure, goes through the plain path's code.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from agentroster.components.ids import ComponentId
from agentroster.scopes.build import Build
from agentroster.scopes.context import CURRENT
from agentroster.scopes.definition import NOTHING, Condition, Definition
from agentroster.scopes.lookup import UNFINISHED, abandon, aprovide, find, open_generator, provide
from agentroster.scopes.scope import Scope
from agentroster.scopes.sharing import publish
from agentroster.scopes.table import Lookup, Table
from agentroster.scopes.teardown import log

SIGHTINGS = 2
"""A question gets a plan when it has been asked this often."""


def get(question: str, scope: Scope, parent: Build | None) -> Any:
    """The instance for a reference, by a plan if there is one."""
    if parent is not None or scope.owner.tracing:
        return provide(find(question, scope, parent), scope, parent)
    if (plan := scope.table.plans.get(question)) is None or (value := plan.follow(scope)) is NOTHING:
        value = provide(find(question, scope, None), scope, None)
        _learn(question, scope)
    return value


async def aget(question: str, scope: Scope, parent: Build | None) -> Any:
    if parent is not None or scope.owner.tracing:
        return await aprovide(find(question, scope, parent), scope, parent)
    if (plan := scope.table.plans.get(question)) is None or (value := plan.follow(scope)) is NOTHING:
        value = await aprovide(find(question, scope, None), scope, None)
        _learn(question, scope)
    return value


def _learn(question: str, scope: Scope) -> None:
    """Note that the plain path has answered `question`, and in time make a plan from what it has cached."""
    table, lookup = scope.table, scope.table.answers.get(question)
    if table.stale or not table.is_shared or scope is not scope.root or question in table.plans:
        return
    if lookup is None or lookup.question != question:  # an odd spelling, of which there is no end
        return
    sightings = table.memo.setdefault("sightings", {})
    seen = sightings[question] = sightings.get(question, 0) + 1
    # After a failure it tries less and less often. What was missing may have been built since.
    if seen >= SIGHTINGS and seen & (seen - 1) == 0:
        try:
            table.plans[question] = Plan(question, table, scope)
        except _Unplannable:
            return
        sightings.pop(question, None)


class _Unplannable(Exception):
    pass


class _Step:
    """A plain object, a shared instance, or else a `"run"` component to build. `slot` is where its value goes."""

    __slots__ = ("conditions", "definition", "getters", "lookups", "names", "needs", "path", "pick", "slot", "target")

    def __init__(self, definition: Definition, path: tuple[ComponentId, ...], slot: int) -> None:
        self.definition, self.path, self.slot = definition, path, slot
        self.lookups: frozenset[Lookup] = frozenset()
        self.conditions: frozenset[Condition] = frozenset()
        self.target: Any = None
        self.needs: list[_Step] = []
        self.getters: list[tuple[int, Callable[[Build], Any]]] = []  # arguments that are no components, by slot
        self.pick: Callable[[list[Any]], Any] = itemgetter(slice(0))  # takes its arguments from the slots
        self.names: list[str] = []  # of the last arguments, which go by keyword


class Plan:
    __slots__ = ("_conditions", "_last", "_question", "_shared", "_slots", "_steps", "_table")

    def __init__(self, question: str, table: Table, run: Scope) -> None:
        self._question, self._table = question, table
        self._steps: list[_Step] = []
        self._slots: list[Any] = []
        self._shared: list[Build] = []
        self._last = self._step_for(question, run, (), {})
        self._conditions = [condition.holds for condition in self._last.conditions]

    def follow(self, run: Scope) -> Any:
        """The instance, or `NOTHING` if the plain path must take over. It never waits."""
        if self._table.stale:
            return NOTHING
        for holds in self._conditions:
            if not holds():
                return self._drop()
        for build in self._shared:
            if build not in build.home.instances.get(build.definition, ()):
                return self._drop()
        if not self._steps:
            return self._slots[0]
        if run is not run.root:
            return NOTHING
        if found := run.instances.get(self._last.definition):
            return found[0].value if self._fits(found[0], self._last, run) else NOTHING
        token = CURRENT.set(outer := CURRENT.get())
        try:
            return self._build(run, outer)
        finally:
            CURRENT.reset(token)

    def _build(self, run: Scope, outer: Any) -> Any:
        instances, slots = run.instances, self._slots.copy()
        unusual: dict[_Step, Build] = {}  # whose record has more in it than was planned
        for step in self._steps:
            lookups, conditions = step.lookups, step.conditions
            build = Build(step.definition, run, None, run, run, True, outer, lookups, conditions, step.path)
            claim = (build,)
            if (found := instances.setdefault(step.definition, claim)) is not claim:
                if not self._fits(build := found[0], step, run):
                    return NOTHING
                slots[step.slot] = value = build.value
                if build.lookups is not lookups or build.conditions is not conditions:
                    unusual[step] = build
                continue
            CURRENT.set(build)
            try:
                if unusual:
                    for needed in unusual.keys() & step.needs:
                        build.used(unusual[needed], run)
                for slot, getter in step.getters:
                    slots[slot] = getter(build)
                if step.names:
                    args, split = step.pick(slots), -len(step.names)
                    value = step.target(*args[:split], **dict(zip(step.names, args[split:], strict=True)))
                else:
                    value = step.target(*step.pick(slots))
                if type(value) in UNFINISHED:
                    value = open_generator(build, value)
                slots[step.slot] = value
                if build.lookups is not lookups or build.conditions is not conditions or build.unfinished:
                    publish(unusual.setdefault(step, build), value)
                    continue
            except BaseException as error:
                log(abandon(build, error).run())
                raise
            build.value = value
            build.outer = run
            build.owner = None
            if build.latch:
                build.latch.set()
        return value

    def _fits(self, build: Build, step: _Step, run: Scope) -> bool:
        if build.value is NOTHING or build.is_async or build.home is not run:
            return False
        return (build.lookups is step.lookups and build.conditions is step.conditions) or build.serves(
            run, self._table, run
        )

    def _drop(self) -> Any:
        self._table.plans.pop(self._question, None)
        return NOTHING

    def _step_for(self, question: str, run: Scope, path: tuple[ComponentId, ...], made: dict[Any, _Step]) -> _Step:
        lookup = self._table.answer(question)
        if (definition := lookup.definition) is None or lookup.aliased:  # following an alias is an event
            raise _Unplannable
        if definition not in made:
            made[definition] = step = _Step(definition, path, self._new_slot(definition.value))
            if definition.value is NOTHING:
                build = self._cached(definition, run)
                if definition.lifetime == "run":
                    self._take_apart(step, run, made)
                elif build.home is run or build.reads_config:
                    raise _Unplannable
                else:
                    self._slots[step.slot], step.lookups, step.conditions = build.value, build.lookups, build.conditions
                    self._shared.append(build)
        return made[definition]

    def _cached(self, definition: Definition, run: Scope) -> Build:
        for home in reversed(run.chain()):
            for build in home.instances.get(definition, ()):
                if build.value is not NOTHING and not build.is_async and build.serves(home, self._table, run):
                    return build
        raise _Unplannable

    def _take_apart(self, step: _Step, run: Scope, made: dict[Any, _Step]) -> None:
        definition, recipe = step.definition, step.definition.recipe()
        if (arguments := recipe.arguments()) is None or definition.id.kind == "credential":
            raise _Unplannable
        step.target, step.conditions = recipe.target, frozenset([recipe])
        step.names, slots = [name for name in arguments if isinstance(name, str)], []
        for argument in arguments.values():
            if isinstance(argument, str):
                step.needs.append(needed := self._step_for(argument, run, (*step.path, definition.id), made))
                step.lookups |= {self._table.answer(argument), *needed.lookups}
                step.conditions |= needed.conditions
                slots.append(needed.slot)
            else:
                slots.append(self._new_slot(NOTHING))
                step.getters.append((slots[-1], argument))
        if slots:  # given one index, `itemgetter` would not return a sequence
            step.pick = itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))
        self._steps.append(step)

    def _new_slot(self, value: Any) -> int:
        self._slots.append(value)
        return len(self._slots) - 1
