"""The cache of instances: finding one to reuse, building only once, and publishing the result."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any, Literal

from agentroster.errors import DependencyCycle, ScopeClosed, ScopeError
from agentroster.loops import Latch
from agentroster.scopes.build import Build, builds_in_progress, finished, needed_by
from agentroster.scopes.context import CURRENT
from agentroster.scopes.definition import NOTHING, Definition
from agentroster.scopes.overrides import OverrideScope
from agentroster.scopes.reaper import outdated
from agentroster.scopes.scope import Scope


def claim(
    definition: Definition, scope: Scope, parent: Build | None, cached: bool, ignored: tuple[Build, ...] = ()
) -> tuple[Build, Literal["reuse", "wait", "build"]]:
    """A build, and what the caller must do with it. After waiting it must claim again, however that build ended."""
    lifetime = definition.lifetime if cached else "call"
    widest: Scope | None
    config_scope: Scope | None
    if lifetime == "run":
        widest = config_scope = scope.root
    elif lifetime == "tenant":
        widest = config_scope = scope.tenant
    else:
        widest = scope.owner
        config_scope = parent.config_scope if parent and parent.scope is scope else scope.keeper
    if widest is None or config_scope is None:
        raise _no_scope(definition, scope, parent)
    if definition.scope.depth > widest.depth and definition.scope.role != "override":
        widest = definition.scope

    while True:
        turn, others = definition.turn, widest.instances.get(definition)
        home: Any = scope
        while cached:
            for other in home.instances.get(definition, ()):
                is_finished = other.value is not NOTHING
                if other.serves(home, scope.current_table(), config_scope):
                    if is_finished or other not in ignored:
                        return other, "reuse" if is_finished else "wait"
                elif home.run is None and any(c.lapsed() for c in other.conditions):
                    scope.owner.reaper.sweep()
            if home is widest:
                break
            home = home.parent
        build = Build(definition, scope, parent, widest, config_scope, cached, CURRENT.get())
        with scope.owner.lock:
            if cached and not (definition.turn == turn and _enter(build, others)):
                continue
            if parent is not None:
                parent.unfinished += (build,)
            break
    if parent is not None and widest.depth > parent.home.depth:
        parent.tie(widest)
    return build, "build"


def _enter(build: Build, others: tuple[Build, ...] | None) -> bool:
    """Put the build in its home's cache, unless that has changed. A plan claims an empty place without the lock."""
    instances, definition, claim = build.home.instances, build.definition, (*(others or ()), build)
    if instances.setdefault(definition, claim) not in (claim, others):
        return False
    instances[definition] = claim
    definition.turn += 1
    return True


def refuse_cycle(build: Build) -> None:
    above = build.parent
    while above is not None:
        if above.definition is build.definition:
            raise _cycle([*builds_in_progress()[:-1], build])
        above = above.parent


@contextmanager
def queued_behind(other: Build, scope: Scope, *, blocking: bool) -> Iterator[Latch | None]:
    """The latch that says when to look again, or `None` if blocking on it would stop `other` for good."""
    app, mine, key, latch = scope.owner, builds_in_progress(), object(), Latch()
    with app.lock:
        stuck = False
        paths = [[other]]
        for path in paths:  # grows as it goes: every build that `other` is waiting for
            if path[-1] in mine:
                raise _cycle([*mine, *path])
            stuck |= blocking and path[-1].thread == get_ident()
            waits = (b for held, b, woken in app.waits.values() if path[-1] in held and not woken.is_set)
            paths += [[*path, build] for build in waits if build.owner and build not in path]
        if other.home in scope.chain():
            latch = other.latch = other.latch or latch
        if other.owner is None or latch is not other.latch:  # it finished or moved away just now
            latch.set()
        app.waits[key] = (mine, other, latch)
    try:
        yield None if stuck and not latch.is_set else latch
    finally:
        with app.lock:
            del app.waits[key]


def publish(build: Build, value: Any) -> None:
    """Hand the instance to its home or its dependent. Raises if that has ended in the meantime."""
    app, parent = build.scope.owner, build.parent
    if build.unfinished:  # a task that the factory started is still building on the requester's layers
        build.confine()
    with app.lock:
        if app.open_overrides or build.home.run is None:
            had_a_say = {build.definition.scope, *(fake for x in build.lookups for fake in x.fakes)}
            fakes = (scope for scope in had_a_say if isinstance(scope, OverrideScope))
            build.fakes = tuple(sorted(fakes, key=lambda scope: scope.order))
        if build.definition.id.kind == "credential":
            build.secrets += (value,)
            (build.scope.root or build.scope.keeper).keep_secret(value)
        if not build.cached and parent is not None and parent.owner is not None:
            parent.secrets += build.secrets
            parent.closers += build.closers
            build.closers = ()
            _end(build, parent, value)
            return
        if build.cached and build.home.run is None and outdated(build) and build.scope.root:
            build.tie(build.scope.root)  # its definitions changed under it, so only this run can use it
        home = build.home if build.cached else build.scope.keeper
        if home.closed or (home.closing and build.closers):
            raise ScopeClosed(f"the {home.role} ended while {build.definition.id.label} was being built")
        if build.closers:
            build.order = next(finished)
            home.to_close[build] = None
        for secret in build.secrets:
            home.keep_secret(secret)
        if build.cached or build.closers:
            for fake in build.fakes:
                fake.tied.add(build)
        _end(build, home.with_overrides(build.fakes) if build.fakes else home, value)
        build.home = home


def withdraw(build: Build) -> None:
    """Forget a build that failed, so that those who waited for it try for themselves."""
    with build.scope.owner.lock:
        if build.cached:
            build.uncache()
        _end(build, build.scope.owner, NOTHING)


def _end(build: Build, outer: Any, value: Any) -> None:
    if (parent := build.parent) is not None:
        if parent.unfinished:
            parent.unfinished = tuple([other for other in parent.unfinished if other is not build])
        parent.used(build, build.scope)  # also after a failure, which the factory above may catch
    build.finish(value, outer)


def _no_scope(definition: Definition, scope: Scope, parent: Build | None) -> ScopeError:
    if parent:  # its factory may catch this and fall back, which others must not inherit
        parent.confine()
    fix = "registry.run()" if definition.lifetime == "run" else "registry.run(tenant=...)"
    return ScopeError(
        f'{definition.id.label} has the lifetime "{definition.lifetime}", but there is no '
        f"{definition.lifetime} here. Look it up inside `with {fix}`{needed_by()}"
    )


def _cycle(path: list[Build]) -> DependencyCycle:
    ids = " -> ".join(build.definition.id for build in path)
    return DependencyCycle(
        f"{path[-1].definition.id.label} depends on itself: {ids}. "
        "Break the cycle by taking one of them as `.provider` and calling that later"
    )
