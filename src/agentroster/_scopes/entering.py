"""A scope in the context: what it leads to, and putting back the scope that was current before it."""

from __future__ import annotations

from contextvars import Token

from agentroster._scopes.context import Frame, get_current, outward, reset_current
from agentroster._scopes.scope import NO_LEVEL, Scope

_UNSET = Token.MISSING


def stand_before(scope: Scope, frame: Frame | None) -> None:
    """Have `scope` lead to `frame` in the context. Its own app's scopes are shadowed then, so not worth keeping."""
    while isinstance(frame, Scope) and frame.owner is scope.owner:
        frame = frame.outer
    scope.outer = frame


def as_frame(scope: Scope) -> Scope:
    """What makes an open scope current here, and leaves every other registry in the run that it is in now."""
    frames = outward(get_current())
    foreign = next((frame for frame in frames if frame.owner is not None and frame.owner is not scope.owner), None)
    if foreign is None or foreign is scope.outer:
        return scope
    view = Scope(scope.owner, NO_LEVEL).stand_under(scope, ())
    view.outer = foreign
    return view


def leave(scope: Scope) -> bool:
    """Stop being current, and say whether that worked.

    A generator or a fixture may end the block in another context, or after other scopes were entered. Resetting then
    would raise, or would put back a scope that belongs to someone else.
    """
    token = scope.token
    if token is None or (get_current() is not scope and not _is_behind_ended_scopes(scope)):
        return False
    try:
        reset_current(token)
    except (ValueError, RuntimeError):
        return False
    scope.token = None
    if (before := token.old_value) is not _UNSET and before.closed:  # it ended meanwhile
        leave(before)
    return True


def _is_behind_ended_scopes(scope: Scope) -> bool:
    frame = get_current()
    while isinstance(frame, Scope) and frame is not scope and frame.token and (frame.closed or frame.keeper.closed):
        frame = frame.token.old_value
    return frame is scope
