"""`own_context`: a generator that keeps its context to itself."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from contextvars import copy_context
from typing import Any, TypeVar, cast

from agentroster._system.stepping import await_in, step_in
from agentroster.errors import TypeMismatch

F = TypeVar("F", bound=Callable[..., Any])


def own_context(function: F) -> F:
    """Decorate a sync or async generator function, so that it may yield inside a run.

    The generator works in a copy of the context that its first step was taken in. A run that it opens is current
    in all of its steps, whichever thread or task takes them, and never for its consumer.

    Without it, a generator that yields inside a run or an override would move its consumer there, so opening such a
    block raises `ScopeError`. `@contextmanager` functions, pytest fixtures and factories need no decorator, and nor
    does a child run that adds nothing.

    That check reads the generator's source. Where there is none, as in a REPL, it refuses any run in a plain generator.
    It sees a run that is entered on the generator's own `with ExitStack() as stack`, but not on a stack kept elsewhere.
    """
    if inspect.isgeneratorfunction(function):

        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            return (yield from step_in(copy_context(), function(*args, **kwargs)))

        return cast(F, functools.wraps(function)(generate))

    if not inspect.isasyncgenfunction(function):
        raise TypeMismatch("own_context decorates a generator function, sync or async")

    async def agenerate(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        context, generator = copy_context(), function(*args, **kwargs)
        step = generator.asend(None)
        while True:
            try:
                item = await await_in(context, step)
            except StopAsyncIteration:
                return
            try:
                step = generator.asend((yield item))
            except BaseException as error:
                step = generator.athrow(error)

    return cast(F, functools.wraps(function)(agenerate))
