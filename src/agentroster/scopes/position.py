"""Working out, from the context, which scope a call is in and which build it is part of."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from agentroster.errors import ScopeError
from agentroster.scopes.build import Build
from agentroster.scopes.context import CURRENT
from agentroster.scopes.scope import Scope

if TYPE_CHECKING:
    from agentroster.scopes.app import AppScope


def ambient(app: AppScope, asked: str | None) -> tuple[Scope, Build | None]:
    """The context's scope and build. Frames in between hear of the lookup, and may refuse it."""
    frame: Any = CURRENT.get()
    direct = True
    while frame is not None:
        if frame.owner is not app:
            frame.passed(asked)
            direct = direct and isinstance(frame, Build | Scope)
            frame = frame.outer
        elif type(frame) is Build:
            return frame.scope, frame if direct else None
        elif frame.closed and frame.leave():  # its block was ended from another context
            frame = CURRENT.get()
        else:
            return frame, None
    return app, None


def locate(app: AppScope, bound: Scope | None, asked: str) -> tuple[Scope, Build | None]:
    """Where a lookup happens, for a registry that is `bound` to the app or a run, or follows the context."""
    here, build = ambient(app, None if bound is app else asked)
    if bound is None or (bound is here.keeper and bound is not app):
        return here, build
    if bound is app:
        # Always a scope of its own in a build, which tells the lookups made there from the build's.
        return (app.with_overrides(here.overrides) if build or here.overrides else app), build
    if build:
        build.confine()
    return (bound.with_overrides(here.overrides) if here.overrides else bound), None


def locate_use(app: AppScope, bound: Scope | None, asked: str) -> tuple[Scope, Build | None]:
    """Like `locate`, for a question whose answer depends on the tenant. A lost context must not pass for the app."""
    frame: Any = CURRENT.get()
    if frame is not None and frame.role == "run" and frame.owner is app and not frame.closed and bound in (None, frame):
        return frame, None
    scope, build = position = locate(app, bound, asked)
    if scope.run is None and bound is None and build is None and not scope.tenant and app.tenants.declared:
        scope.check_open()
        raise ScopeError(
            f"{asked} was asked for outside any run, in a registry with tenants. Open one with "
            "registry.run(tenant=...). In a thread that lacks the context, use the run that the block "
            "yields. For the app's own, use registry.root"
        )
    return position


def is_for_all(app: AppScope, bound: Scope | None) -> bool:
    """Whether a change means the app's own layer: it is made through `registry.root`, or outside any run."""
    return (bound or ambient(app, None)[0].keeper) is app


def whereabouts(app: AppScope, bound: Scope | None) -> Scope:
    """The scope that an event belongs to. Reporting one is no lookup, so it ties no build."""
    here = ambient(app, None)[0]
    if bound is None or bound is here.keeper:
        return here
    return bound.with_overrides(here.overrides) if here.overrides else bound
