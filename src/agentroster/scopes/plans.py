"""The fast path: a lookup that a table has answered before, with its bookkeeping worked out in advance.

What a component's declared arguments will find is the same in every run on one table. So a plan holds the shared
instances among them, and a step for each `"run"` or `"call"` component, whose record is ready before it is built.
Whatever else happens in a step, such as a lookup inside the factory or a teardown, is added to that record by the
plain path's code.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from agentroster.errors import TypeMismatch
from agentroster.scopes.build import BLANK, Build
from agentroster.scopes.context import CURRENT
from agentroster.scopes.definition import NOTHING, Condition, Definition, Given
from agentroster.scopes.lookup import UNFINISHED, abandon, aprovide, find, open_generator, provide
from agentroster.scopes.runs import RunScope
from agentroster.scopes.scope import Scope
from agentroster.scopes.sharing import publish
from agentroster.scopes.table import Lookup, Table
from agentroster.scopes.teardown import log

if TYPE_CHECKING:
    from agentroster.scopes.app import AppScope

SIGHTINGS = 2
"""A reference gets a plan when it has been asked for this often."""

_Getter = Callable[[RunScope, Table, Build], Any]
"""Gives an argument, for the run that asks, the table that it had at the start, and the build that takes it."""


def recall(app: AppScope, bound: Scope | None, kind: str, ref: str, awaited: bool) -> Any:
    """The instance by its plan, or `NOTHING` if the caller must `fetch` it."""
    scope: Any
    scope = frame = CURRENT.get()
    if frame is None:
        if bound is None and app.tenants.declared:
            return NOTHING
        scope = bound or app
    elif type(frame) is not RunScope or frame.owner is not app or (bound is not None and bound is not frame):
        return NOTHING
    table = scope.table
    if table.stale:
        if scope.closed:
            return NOTHING
        table = scope.current_table()
    plan = table.plans[kind].get(ref) if type(ref) is str else None
    if type(plan) is not Plan or app.tracing or (plan.is_async and not awaited):
        return NOTHING
    if table.base is not None and not plan.kinds <= table.inherited:
        return NOTHING

    for provider, overriding in plan.overridings:
        if provider.last_overriding is not overriding:
            return _forget(table)
    for build in plan.shared:
        if not build.cached:
            return _forget(table)
    for condition in plan.conditions:
        if not condition.holds():
            return _forget(table)
    if plan.value is not NOTHING or scope.run is None:
        return plan.value

    token = CURRENT.set(frame)  # each step sets its own, and this undoes them all
    try:
        return plan.get(scope, table, None)
    except _Detour:
        return NOTHING
    except TypeMismatch:
        if awaited:  # a factory that had always given a value has given something to await
            return _forget(table)
        raise
    finally:
        CURRENT.reset(token)


def fetch(question: str, scope: Scope, parent: Build | None) -> Any:
    """The instance by the plain path, which in time leads to a plan."""
    instance = provide(find(question, scope, parent), scope, parent)
    if parent is None:
        _learn(question, scope)
    return instance


async def afetch(question: str, scope: Scope, parent: Build | None) -> Any:
    instance = await aprovide(find(question, scope, parent), scope, parent)
    if parent is None:
        _learn(question, scope)
    return instance


def _learn(question: str, scope: Scope) -> None:
    table, (kind, _, ref) = scope.table, question.partition(":")
    if table.stale or not (base := table.base or table).is_shared:
        return
    if isinstance(seen := base.plans[kind].get(ref, 0), Plan):  # until there is one, it counts the sightings
        return
    if (lookup := table.answers.get(question)) is None or lookup.declared is None:
        return
    if question != lookup.question and ref != lookup.declared.id.spelling:  # of odd spellings there is no end
        return
    if table.base is not None and kind not in table.inherited:
        return
    seen = base.plans[kind][ref] = seen + 1
    # After a failure it tries less and less often. What was missing may have been built since.
    if seen >= SIGHTINGS and seen & (seen - 1) == 0:
        try:
            plan = Plan(*_Planner(base, scope.tenant or scope.owner).part_for(question))
        except _Unplannable:
            return
        if table.base is None or plan.kinds <= table.inherited:  # or the plain path has not tried these factories
            base.plans[kind][ref] = plan


def _forget(table: Table) -> Any:
    """Drop all the table's plans, since they have parts in common."""
    table.plans.clear()
    (table.base or table).memo.pop("parts", None)
    return NOTHING


class _Unplannable(Exception):
    pass


class _Detour(BaseException):
    """The run's cache holds what the plan did not foresee, such as a build that another thread has begun."""


class Plan:
    """A part, with what must be checked before each use."""

    __slots__ = ("conditions", "get", "is_async", "kinds", "overridings", "shared", "value")

    def __init__(self, lookup: Lookup, part: _Part) -> None:
        self.get, self.value, self.is_async, self.shared = part.get, part.value, part.is_async, part.shared
        self.kinds = {each.question.partition(":")[0] for each in (lookup, *part.lookups)}
        self.overridings = [pair for condition in part.conditions for pair in condition.overridings or ()]
        self.conditions = [condition for condition in part.conditions if condition.overridings is None]


class _Part:
    """A component in a plan, with the record that a build of it has. By itself, one that exists already."""

    __slots__ = ("conditions", "is_async", "lookups", "shared", "value")

    def __init__(self, value: Any, build: Build | None = None) -> None:
        self.value = value
        self.lookups: frozenset[Lookup] = build.lookups if build else BLANK
        self.conditions: frozenset[Condition] = build.conditions if build else BLANK
        self.is_async = build.is_async if build else False
        self.shared: tuple[Build, ...] = (build,) if build else ()

    def get(self, run: RunScope, table: Table, parent: Build | None) -> Any:
        return self.value


class _Step(_Part):
    """A `"run"` or `"call"` component. It never waits: where it would have to, it raises `_Detour`."""

    __slots__ = ("cached", "definition", "getters", "is_secret", "may_detour", "needs", "recipe", "target")

    def __init__(self, definition: Definition, planner: _Planner) -> None:
        super().__init__(NOTHING)
        self.definition, self.recipe = definition, definition.recipe()
        if definition.awaits or definition.options.get("dependencies") or (call := self.recipe.as_call()) is None:
            raise _Unplannable
        target, arguments = call
        names = [name for name in arguments if isinstance(name, str)]
        self.target = partial(_call_with_keywords, target, names) if names else target
        self.cached = self.may_detour = definition.lifetime == "run"
        self.is_secret = definition.id.kind == "credential"
        self.conditions = frozenset([self.recipe])
        self.getters: list[_Getter] = []
        self.needs: dict[int, tuple[Lookup, _Part]] = {}  # the arguments that are components, by position
        has_made = False
        for argument in arguments.values():
            if isinstance(argument, Given):
                self.getters.append(partial(_given, argument.get))
                has_made |= argument.is_new
            elif isinstance(part := self._need(*planner.part_for(argument)), _Step):
                if has_made and part.may_detour:  # a detour would lose what is made, and the plain path make it again
                    raise _Unplannable
                self.may_detour |= part.may_detour
                has_made |= not part.cached

    def _need(self, lookup: Lookup, part: _Part) -> _Part:
        self.needs[len(self.getters)] = lookup, part
        self.getters.append(part.get)
        self.lookups |= {lookup, *part.lookups}
        self.conditions |= part.conditions
        self.is_async |= part.is_async
        self.shared = tuple({*self.shared, *part.shared})
        return part

    def get(self, run: RunScope, table: Table, parent: Build | None) -> Any:
        root: Any = run.root
        definition, cached, lookups, conditions = self.definition, self.cached, self.lookups, self.conditions
        if cached and definition in root.instances:
            return self._reuse(run, root, parent)
        config_scope = root if cached else parent.config_scope if parent else run
        build = Build(definition, run, parent, root, config_scope, cached, parent or CURRENT.get())
        if cached and root.instances.setdefault(definition, claim := (build,)) is not claim:
            raise _Detour
        try:
            if run is not root and _moved_to_a_child(definition, run):
                raise _Detour
            args: list[Any] = []
            for getter in self.getters:
                if table.stale or run.table is not table:  # a factory has changed a layer
                    self._catch_up(run, table, build, args)
                    break
                args.append(getter(run, table, build))
            else:
                # Whatever adds to a record replaces one of these sets.
                if build.lookups is BLANK and build.conditions is BLANK:
                    build.lookups, build.conditions, build.is_async = lookups, conditions, self.is_async
                else:
                    self._catch_up(run, table, build, args)
            CURRENT.set(build)
            value = self.target(*args)
            if type(value) in UNFINISHED:
                value = open_generator(build, value)
            as_planned = build.lookups is lookups and build.conditions is conditions
            if as_planned and not (self.is_secret or build.unfinished or root.closed):
                build.finish(value, root if cached else parent or run)
            else:
                publish(build, value)
        except BaseException as error:
            log(abandon(build, None if type(error) is _Detour else error).run())
            raise
        return value

    def _catch_up(self, run: RunScope, table: Table, build: Build, args: list[Any]) -> None:
        """Put on record the arguments that came by the plan, and get the others by the plain path."""
        with run.owner.lock:
            for position, (lookup, part) in self.needs.items():
                if position < len(args):
                    build.lookups |= {lookup}
                    if not (isinstance(part, _Step) and part.recipe in build.conditions):  # it gave its own record
                        build.lookups |= part.lookups
                        build.conditions |= part.conditions
                        build.is_async |= part.is_async
            build.conditions |= {self.recipe}
        for position in range(len(args), len(self.getters)):
            CURRENT.set(build)
            need = self.needs.get(position)
            args.append(fetch(need[0].question, run, build) if need else self.getters[position](run, table, build))

    def _reuse(self, run: RunScope, root: RunScope, parent: Build | None) -> Any:
        if run is root or not _moved_to_a_child(self.definition, run):
            for build in root.instances.get(self.definition, ()):
                if build.value is NOTHING or (build.is_async and not self.is_async):
                    break
                if build.lookups is self.lookups and build.conditions is self.conditions:
                    return build.value
                if build.serves(root, run.current_table(), root):
                    if parent is not None:
                        parent.used(build, run)
                    return build.value
        raise _Detour


class _Planner:
    """Makes parts, and keeps them on the table for all its plans. `keeper` is the table's tenant, or else the app."""

    def __init__(self, table: Table, keeper: Scope) -> None:
        self._table, self._keeper = table, keeper
        self._parts: dict[Definition, _Part] = table.memo.setdefault("parts", {})
        self._begun: set[Definition] = set()

    def part_for(self, question: str) -> tuple[Lookup, _Part]:
        lookup = self._table.answer(question)
        if (definition := lookup.definition) is None or lookup.aliased:  # following an alias is an event
            raise _Unplannable
        if definition not in self._parts:
            self._parts[definition] = self._part(definition)
        return lookup, self._parts[definition]

    def _part(self, definition: Definition) -> _Part:
        if definition.value is not NOTHING:
            return _Part(definition.value)
        if definition.compile and definition.lifetime in ("run", "call") and definition not in self._begun:
            self._begun.add(definition)
            return _Step(definition, self)
        for home in reversed(self._keeper.chain()):
            for build in home.instances.get(definition, ()):
                is_for_all = build.value is not NOTHING and not build.reads_config
                if is_for_all and build.serves(home, self._table, self._keeper):
                    return _Part(build.value, build)
        raise _Unplannable


def _moved_to_a_child(definition: Definition, run: RunScope) -> bool:
    """Whether a build that began in the root run has been tied to `run`, or to one between the two."""
    return run.up is not None and (definition in run.instances or _moved_to_a_child(definition, run.up))


def _given(get: Callable[[Build], Any], run: RunScope, table: Table, build: Build) -> Any:
    CURRENT.set(build)  # it may run the app's code, whose lookups belong to the build
    return get(build)


def _call_with_keywords(target: Callable[..., Any], names: list[str], *args: Any) -> Any:
    return target(*args[: -len(names)], **dict(zip(names, args[-len(names) :], strict=True)))
