"""`invoke_sync`: the gate, passed from a thread that has no event loop."""

from __future__ import annotations

from functools import partial
from types import AsyncGeneratorType
from typing import Any

from agentroster._app.app import App
from agentroster._gate.invoke import Invocation
from agentroster._scopes.scope import Scope
from agentroster._system.loops import is_on_a_loop
from agentroster._system.sync_callers import SyncCaller
from agentroster.errors import ScopeError


def run_and_wait(invocation: Invocation, app: App, bound: Scope | None) -> Any:
    """The invocation's result. An async generator comes back as a sync one."""
    if is_on_a_loop():
        raise ScopeError("invoke_sync would block this thread's event loop. Use `await ....invoke(...)` here")
    caller = SyncCaller(app.loop_for_sync_code())
    output = caller.call(partial(invocation.run, app, bound))
    invocation.share_place()
    if isinstance(output, AsyncGeneratorType):
        return caller.iterate(output)
    return output
