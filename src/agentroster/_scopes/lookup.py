"""From a reference to an instance: the name gives a definition, that a node, and the node is cached or built."""

from __future__ import annotations

from functools import partial
from threading import get_ident
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from agentroster._graph.builder import Form, functions_of
from agentroster._graph.nodes import Node, forget_nodes, node_for, node_with
from agentroster._names.layers import RUN, Definition
from agentroster._names.recipes import NOTHING, Arguments
from agentroster._names.tables import Lookup, Table
from agentroster._scopes import expiry, members, reaper
from agentroster._scopes.build import Build
from agentroster._scopes.context import get_current, reset_current, set_current
from agentroster._scopes.instances import Record
from agentroster._scopes.paths import about, cycle, ended_meanwhile, needed_by, needs_aget, path_here
from agentroster._scopes.position import Position
from agentroster._scopes.refusals import report_refusal
from agentroster._scopes.scope import AppScope, Scope
from agentroster._system.loops import block_on, wait_on
from agentroster._system.sync_callers import get_sync_caller
from agentroster._values.ids import VIEWS, ComponentId
from agentroster._values.settings import did_you_mean
from agentroster.errors import ComponentNotFound, MissingDependency, ScopeError


def find(position: Position, question: str) -> Definition:
    if (definition := position.ask(question).definition) is None:
        raise not_found(ComponentId(question), position.untied)
    return definition


def provide(position: Position, definition: Definition, added: Arguments | None = None) -> Any:
    """The instance for that position. With `added` arguments, a new one that is never cached."""
    value, node = _cached(position, definition, added, blocking=True)
    if node is not None:
        value = _enter(node, position.untied.owner, False)(*_requester(position))
    position.got(definition)
    return value


async def aprovide(position: Position, definition: Definition, added: Arguments | None = None) -> Any:
    """Like `provide`, for components that are async or depend on one that is."""
    value, node = _cached(position, definition, added, blocking=False)
    if node is not None:
        value = await _enter(node, position.untied.owner, True)(*_requester(position))
    position.got(definition)
    return value


def look_up(build: Build, question: str, added: Arguments | None = None) -> Any:
    """An argument of the node that `build` is making, where the graph could not settle it."""
    position = Position(build.scope, build)
    return provide(position, find(position, question), added)


async def alook_up(build: Build, question: str, added: Arguments | None = None) -> Any:
    position = Position(build.scope, build)
    return await aprovide(position, find(position, question), added)


async def await_early(build: Build, definition: Definition) -> None:
    """Get a dependency now, so that the sync code that asks for it later in this node finds it ready."""
    key = build.node, definition
    value = await aprovide(Position(build.scope, build), definition)
    build.ready = build.ready or {}
    build.ready.setdefault(key, []).append(value)


def remember(position: Position, lookup: Lookup, ref: str) -> None:
    """Put a reference that was just got in the table's `nodes`, if there is no more to its lookup than its node."""
    scope, definition = position.untied, lookup.definition
    if definition is None or lookup.aliased or scope.owner.bus.tracing or (table := scope.table).stale:
        return
    kind, _, normalised = lookup.question.partition(":")
    if ref not in (normalised, lookup.question, definition.id.spelling):  # of odd spellings there is no end
        return
    node = node_for(definition, table)
    if definition.slot is not None and not hasattr(node, "enter"):
        node.enter, node.enter_async = _slot_getters(definition)
    elif definition.compile is not None and not hasattr(node, "enter"):
        node.enter, node.enter_async = (partial(_first_enter, node, is_async) for is_async in (False, True))
    with scope.owner.lock:
        if not table.stale and table.answers.get(lookup.question) is lookup:
            table.nodes.setdefault(kind, {})[ref] = node


def _first_enter(node: Node, is_async: bool, scope: Scope, parent: None, config_scope: Scope) -> Any:
    """Stands in for a node's `enter` until that is needed, as most nodes need only one of the two."""
    enter = functions_of(node, Form(is_async), _HELPERS)["enter"]
    setattr(node, "enter_async" if is_async else "enter", enter)
    return enter(scope, parent, config_scope)


def _slot_getters(definition: Definition) -> tuple[Any, Any]:
    def get(scope: Scope, parent: None, config_scope: Scope) -> Any:
        return scope.value_of(definition)

    async def aget(scope: Scope, parent: None, config_scope: Scope) -> Any:
        return scope.value_of(definition)

    return get, aget


def _cached(
    position: Position, definition: Definition, added: Arguments | None, *, blocking: bool
) -> tuple[Any, Node | None]:
    """The instance if it needs no build, or else the node to build."""
    scope, build = position.untied, position.build
    if definition.compile is None:
        if definition.required:
            raise unfilled(definition.id, scope)
        return scope.value_of(definition), None
    if build is not None and build.ready and added is None and scope is build.scope:
        if values := build.ready.get((build.node, definition)):
            return values.pop() if len(values) > 1 else values[0], None

    table = scope.current_table()
    node = _current_node(definition, table, scope.owner) if added is None else node_with(added, definition, table)
    _check_lifetimes(node, scope, build)
    if build is not None:
        _refuse_cycle(node, scope, build)
        build.used(Record.of_using(node), scope)
    if node.is_async and blocking:
        raise needs_aget(next(each for each in node.walk() if each.recipe and each.recipe.is_async).definition, scope)
    if node.expires:
        expiry.retire_expired(scope.homes())
    value = scope.caches[node.level].get(node, NOTHING)
    return value, node if value is NOTHING else None


def _requester(position: Position) -> tuple[Scope, Build | None, Scope]:
    """The arguments of a node's `enter`."""
    scope, build = position.untied, position.build
    return scope, build, build.config_scope if build and build.scope is scope else scope.keeper


def _current_node(definition: Definition, table: Table, app: AppScope) -> Node:
    """DI tells nobody when a provider is overridden, so each lookup checks those that its node was made from."""
    node = node_for(definition, table)
    if node.holds():
        return node
    forget_nodes(table)
    reaper.sweep(app, [recipe for recipe in node.reach.recipes if recipe.lapsed()])
    return node_for(definition, table)


def _refuse_cycle(node: Node, scope: Scope, build: Build | None) -> None:
    while build is not None and not build.is_over:
        for above in filter(None, (build.top, build.node)):
            # Each call with further arguments has a node of its own. Through the root, a definition may have another.
            if above is node or (above.definition is node.definition and build.scope is scope):
                raise cycle([*path_here(), node])
        build = build.parent


async def _await_declared(build: Build) -> None:
    assert build.node is not None
    for id in build.node.definition.options["dependencies"]:
        if _is_async(id, build.scope.current_table(), set()):
            await await_early(build, find(Position(build.scope, build), id))


def _is_async(id: ComponentId, table: Table, seen: set[Definition]) -> bool:
    definition = table.answer(id).definition
    if definition is None or definition.compile is None or definition in seen:
        return False
    seen.add(definition)
    return definition.recipe().is_async or any(_is_async(d, table, seen) for d in definition.dependencies())


def _check_lifetimes(node: Node, scope: Scope, build: Build | None) -> None:
    """Raise unless `scope` has the tenant, user, thread and run that the node and its arguments need."""
    keeper = scope.keeper
    if node.lifetime == "tenant" and not scope.tenant:
        lifetime, option = "tenant", "tenant=..."
    elif "user" in node.lifetimes and not keeper.user:
        lifetime, option = "user", "user=..."
    elif "thread" in node.lifetimes and not keeper.thread_id:
        lifetime, option = "thread", "thread_id=..."
    elif node.level >= RUN and not keeper.run:
        lifetime, option = "run", ""
    else:
        return
    if build:  # its factory may catch this and fall back, which others must not inherit
        build.confine()
    lacking = next(each for each in node.walk() if each.lifetime == lifetime)
    above = node.path_to(lacking)[:-1]
    raise ScopeError(
        f'{lacking.definition.id.label} has the lifetime "{lifetime}", but there is no {lifetime} here. '
        f"Look it up inside `with registry.run({option})`{needed_by(above)}",
        **about(lacking.definition.id, scope, above),
    )


def _enter(node: Node, app: AppScope, is_async: bool) -> Any:
    return functions_of(node, Form(is_async, is_apart=app.bus.tracing, is_traced=app.bus.tracing), _HELPERS)["enter"]


def _enter_apart(node: Node, is_async: bool) -> Any:
    return functions_of(node, Form(is_async, is_apart=True), _HELPERS)["enter"]


_HELPERS = {
    "Build": Build,
    "NOTHING": NOTHING,
    "UNFINISHED": frozenset({GeneratorType, CoroutineType, AsyncGeneratorType}),
    "alook_up": alook_up,
    "await_declared": _await_declared,
    "block_on": block_on,
    "check_lifetimes": _check_lifetimes,
    "ended_meanwhile": ended_meanwhile,
    "enter_apart": _enter_apart,
    "get_ident": get_ident,
    "get_current": get_current,
    "home_at": members.home_at,
    "get_sync_caller": get_sync_caller,
    "look_up": look_up,
    "reset_current": reset_current,
    "set_current": set_current,
    "wait_on": wait_on,
}
"""What the generated functions call."""


def not_found(id: ComponentId, scope: Scope, *, is_reported: bool = True) -> ComponentNotFound:
    """Reads the same whether the component is filtered out or was never there. Operators hear which it was."""
    if is_reported:
        report_refusal(id, scope)
    table = scope.last_table()
    if choice := table.lost(id):
        return gone(choice.id, scope, choice.why)
    target = table.follow(id)[-1]
    visible = (lookup.declared for lookup in table.visible(id.kind))
    hint = did_you_mean(id.ref, [d.id.ref for d in visible if d and not d.options.get("hidden")])
    if target != id and not any(d.id.key == target.key for d in table.definitions()):
        hint = f' It is an alias of "{target.ref}", which is gone.'
    return ComponentNotFound(f"{id.label} is not registered {scope.label}.{hint}{needed_by()}", **about(id, scope))


def gone(id: ComponentId, scope: Scope, why: str) -> ComponentNotFound:
    """For a version that was chosen, and that no other may stand in for."""
    return ComponentNotFound(
        f'{id.at(None).label} means version "{id.version}" {scope.label}, as {why}. '
        f"That version is gone, or was never registered{needed_by()}",
        **about(id, scope),
    )


def unfilled(id: ComponentId, scope: Scope) -> MissingDependency:
    given = f'{VIEWS[id.kind]}={{"{id.ref}": ...}}'
    return MissingDependency(
        f"{id.label} is required, but nothing supplies it {scope.label}. "
        f"Give it in Tenant({given}) or run({given}){needed_by()}",
        **about(id, scope),
    )
