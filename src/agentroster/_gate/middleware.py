"""Middleware: what it is given, and the order in which a scope's is passed."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from agentroster._approval import Approval
from agentroster._names.layers import Definition
from agentroster._scopes.scope import Scope
from agentroster._values.config import RunConfig
from agentroster._values.ids import ComponentId


@dataclass(frozen=True, slots=True)
class Call:
    """What middleware is given. To change the input, pass on `dataclasses.replace(call, input=...)`.

    Where `id.kind` is `"model"`, the input is a `ModelRequest`, which cannot be changed.

    Otherwise `input` is validated and frozen. Arguments that middleware changes are validated and converted as if a
    caller had given them.

    Middleware surrounds a whole stream, so it cannot edit what has been sent. If it must see an answer before the user
    does, it can refuse a call whose `streamed` is true.
    """

    id: ComponentId
    input: Any
    config: RunConfig
    streamed: bool = False
    """Whether the caller gets the output piece by piece, before `next` returns."""
    approval: Approval | None = None
    """An approval that the caller gave for this very input. To ask for one, raise `ApprovalNeeded("why")`."""


Next = Callable[[Call], Awaitable[Any]]
Middleware = Callable[[Call, Next], Awaitable[Any]]


def middleware_of(scope: Scope) -> list[Definition]:
    """The innermost first."""
    table = scope.current_table()
    stack: list[Definition] | None = table.memo.get("middleware")
    if stack is None:
        stack = table.memo["middleware"] = [definition for definition, _ in reversed(table.stack("middleware"))]
    return stack


async def through(middleware: Middleware, step: Next, call: Call) -> Any:
    result = await middleware(call, step)
    return await result if inspect.iscoroutine(result) else result  # `return next(call)` must still run the call
