"""From a reference to an instance. The sync and async paths differ only where they await."""

from __future__ import annotations

from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from agentroster.components.ids import VIEWS, ComponentId
from agentroster.components.settings import did_you_mean
from agentroster.errors import ComponentNotFound, MissingDependency, RegistryError, ScopeError, TypeMismatch
from agentroster.scopes.build import Build, needed_by
from agentroster.scopes.context import CURRENT
from agentroster.scopes.definition import NOTHING, Arguments, Definition
from agentroster.scopes.dynamic import accept
from agentroster.scopes.generators import AsyncCloser, Closer, SyncCloser
from agentroster.scopes.scope import Scope
from agentroster.scopes.sharing import claim, publish, queued_behind, refuse_cycle, withdraw
from agentroster.scopes.table import Lookup, Table
from agentroster.scopes.teardown import Teardown, log

UNFINISHED = frozenset({GeneratorType, CoroutineType, AsyncGeneratorType})


def ask(question: str, scope: Scope, parent: Build | None) -> Lookup:
    """Put a question to the scope's layers. `parent` is the build that wants to know."""
    table = scope.table
    if table.stale:
        table = scope.current_table()
    lookup = table.answers.get(question) or table.answer(question)
    if lookup.declared is None or lookup.aliased:
        lookup = _unusual(lookup, scope, table)
    if parent is not None:
        parent.saw(lookup, scope)
    return lookup


def _unusual(lookup: Lookup, scope: Scope, table: Table) -> Lookup:
    if lookup.refused or " " in lookup.question:
        return lookup
    asked = ComponentId(lookup.question)
    id = table.follow(asked)[-1]
    if lookup.definition is None and accept(id, table):
        lookup = scope.current_table().answer(asked)
    if lookup.aliased and lookup.declared:
        scope.owner.report(scope, "registry.alias_resolved", lookup.declared.id, {"alias": asked})
    return lookup


def find(ref: str, scope: Scope, parent: Build | None) -> Definition:
    if (definition := ask(ref, scope, parent).definition) is None:
        raise not_found(ComponentId(ref), scope)
    return definition


def provide(definition: Definition, scope: Scope, parent: Build | None, call: Arguments | None = None) -> Any:
    """The instance for `scope`. With `call`, a new one that takes those arguments and is never cached."""
    if definition.compile is None:
        return _plain(definition, scope)
    if parent is not None and parent.ready and call is None and scope is parent.scope:
        if values := parent.ready.get(definition):
            return values.pop() if len(values) > 1 else values[0]
    cached = call is None and definition.lifetime != "call"
    ignored: tuple[Build, ...] = ()
    while True:
        build, action = claim(definition, scope, parent, cached, ignored)
        if action == "build":
            break
        if action == "reuse":
            value = _reuse(build, scope, parent)
            if build.is_async:
                raise needs_aget(definition)
            return value
        with queued_behind(build, scope, blocking=True) as latch:
            if latch:
                latch.block()
            elif build.is_async:
                raise needs_aget(definition)
            else:  # a task of this thread's loop has it, and cannot go on while this call blocks
                ignored += (build,)

    token = CURRENT.set(build)
    traced = scope.owner.tracing
    try:
        if traced:
            scope.owner.report(scope, "registry.instantiate_started", definition.id, None)
        if parent is not None:
            refuse_cycle(build)
        recipe = definition.recipe()
        build.depends_on(recipe)
        if recipe.is_async:
            raise needs_aget(definition)
        value = recipe.make(build, call)
        if type(value) in UNFINISHED:
            value = open_generator(build, value)
        publish(build, value)
    except BaseException as error:
        log(abandon(build, error).run())
        raise
    finally:
        CURRENT.reset(token)
        if traced:
            _trace_end(build, scope)
    return value


async def aprovide(definition: Definition, scope: Scope, parent: Build | None, call: Arguments | None = None) -> Any:
    """Like `provide`, for components that are async or depend on one that is."""
    if definition.compile is None:
        return _plain(definition, scope)
    cached = call is None and definition.lifetime != "call"
    while True:
        build, action = claim(definition, scope, parent, cached)
        if action == "build":
            break
        if action == "reuse":
            return _reuse(build, scope, parent)
        with queued_behind(build, scope, blocking=False) as latch:
            assert latch is not None
            await latch.wait()

    token = CURRENT.set(build)
    traced = scope.owner.tracing
    try:
        if traced:
            scope.owner.report(scope, "registry.instantiate_started", definition.id, None)
        if parent is not None:
            refuse_cycle(build)
        recipe = definition.recipe()
        build.depends_on(recipe)
        build.is_async = recipe.is_async
        for id in definition.options.get("dependencies", ()):
            if _is_async(id, scope.current_table(), set()):
                await await_early(find(id, scope, build), build)
        value = await recipe.amake(build, call)
        if type(value) is CoroutineType:
            build.awaited()
            value = await value
        elif type(value) is AsyncGeneratorType:
            build.awaited()
            value = await _aopen(build, value)
        elif type(value) is GeneratorType:
            value = open_generator(build, value)
        publish(build, value)
    except BaseException as error:
        log(await abandon(build, error).arun())
        raise
    finally:
        if CURRENT.get() is build:  # it is not when the garbage collector closes this coroutine
            CURRENT.reset(token)
        if traced:
            _trace_end(build, scope)
    return value


async def await_early(definition: Definition, build: Build) -> None:
    """Get a dependency now, so that the sync code that asks for it later in `build` finds it ready."""
    value = await aprovide(definition, build.scope, build)
    if build.ready is None:
        build.ready = {}
    build.ready.setdefault(definition, []).append(value)


def _is_async(id: ComponentId, table: Table, seen: set[Definition]) -> bool:
    definition = table.answer(id).definition
    if definition is None or definition.compile is None or definition in seen:
        return False
    seen.add(definition)
    return definition.recipe().is_async or any(_is_async(d, table, seen) for d in definition.dependencies())


def _trace_end(build: Build, scope: Scope) -> None:
    built = build.value is not NOTHING
    shared_by = build.home.role if built and build.cached else None
    payload = {"built": built, "shared_by": shared_by}
    scope.owner.report(scope, "registry.instantiate_completed", build.definition.id, payload)


def _reuse(build: Build, scope: Scope, parent: Build | None) -> Any:
    if parent is not None:
        parent.used(build, scope)
    return build.value


def _plain(definition: Definition, scope: Scope) -> Any:
    if definition.value is NOTHING:
        raise unfilled(definition.id, scope)
    return definition.value


def open_generator(build: Build, generator: Any) -> Any:
    if type(generator) is not GeneratorType:
        getattr(generator, "close", bool)()  # or Python warns that it was never awaited
        raise needs_aget(build.definition)
    if (root := _keeper(build).root) and root.earlier:  # they may hold a lock that the new one will wait for
        log(root.take_earlier().run())
    closer = SyncCloser(build.definition.id, build)
    return _opened(build, closer, closer.open(generator))


async def _aopen(build: Build, generator: Any) -> Any:
    app, keeper, label = build.scope.owner, _keeper(build), build.definition.id.label
    if keeper.run and not keeper.run.is_async:
        raise ScopeError(
            f"{label} is an async generator, which a plain `with` cannot close. "
            f"Open the run with `async with registry.run(...)`{needed_by()}"
        )
    if not keeper.run and not app.entered_async:
        raise ScopeError(
            f"{label} is an async generator that outlives the run, so something must close it. "
            f"Run the app inside `async with registry`{needed_by()}"
        )
    if keeper.root and keeper.root.earlier:
        log(await keeper.root.take_earlier().arun())
    closer = AsyncCloser(build.definition.id, build)
    crashed = partial(_evict, closer, keeper)
    return _opened(build, closer, await closer.open(generator, shared=not keeper.run, crashed=crashed))


def _keeper(build: Build) -> Scope:
    if (keeper := build.keeper()) is None:
        if build.parent:
            build.parent.confine()
        raise ScopeError(
            f"{build.definition.id.label} has a teardown, but outside a run nothing would close it. Look it "
            f'up inside `with registry.run()`, or give it the lifetime "app"{needed_by()}'
        )
    return keeper


def _opened(build: Build, closer: Closer, value: Any) -> Any:
    build.closers += (closer,)
    build.depends_on(closer)
    return value


def _evict(closer: Closer, keeper: Scope) -> None:
    if not keeper.run:  # a run reports the failure itself, when it ends
        log([closer])
        keeper.owner.reaper.sweep()


def abandon(build: Build, error: BaseException | None) -> Teardown:
    """Give up a build. Returns the teardown of what it had opened so far."""
    noted = any(note.startswith("while building ") for note in getattr(error, "__notes__", ()))
    if isinstance(error, Exception) and not isinstance(error, RegistryError) and not noted:
        note = f"while building {build.definition.id.label} {build.scope.label}"
        error.add_note(note + needed_by().rpartition(" -> ")[0])
    batch = Teardown(build.scope.owner)
    batch.add(build, error)
    withdraw(build)
    return batch


def not_found(id: ComponentId, scope: Scope) -> ComponentNotFound:
    """Reads the same whether the component is filtered out or was never there."""
    table = scope.last_table()
    target = table.follow(id)[-1]
    visible = (lookup.declared for lookup in table.visible(id.kind))
    hint = did_you_mean(id.ref, [d.id.ref for d in visible if d and not d.options.get("hidden")])
    if target != id and not any(d.id.key == target.key for d in table.definitions()):
        hint = f' It is an alias of "{target.ref}", which is gone.'
    return ComponentNotFound(f"{id.label} is not registered {scope.label}.{hint}{needed_by()}")


def unfilled(id: ComponentId, scope: Scope) -> MissingDependency:
    given = f'{VIEWS[id.kind]}={{"{id.ref}": ...}}'
    return MissingDependency(
        f"{id.label} is required, but nothing supplies it {scope.label}. "
        f"Give it in Tenant({given}) or run({given}){needed_by()}"
    )


def needs_aget(definition: Definition) -> TypeMismatch:
    return TypeMismatch(
        f"{definition.id.label} is async, so it and what depends on it come from `await ....aget(...)`, "
        f"not from get{needed_by()}"
    )
