"""Running a generator or an awaitable in one context, whichever thread or task takes its steps."""

from __future__ import annotations

import types
from collections.abc import Awaitable, Generator
from contextvars import Context
from typing import Any, TypeVar

T = TypeVar("T")


def step_in(context: Context, generator: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
    """For `yield from`: the generator, with each step taken in `context`."""
    resume: Any = generator.send
    value = None
    while True:
        try:
            item = context.run(resume, value)
        except StopIteration as end:
            result: T = end.value
            return result
        try:
            resume, value = generator.send, (yield item)
        except GeneratorExit:
            context.run(generator.close)
            raise
        except BaseException as error:
            resume, value = generator.throw, error


@types.coroutine
def await_in(context: Context, awaitable: Awaitable[T]) -> Generator[Any, Any, T]:
    return (yield from step_in(context, awaitable.__await__()))
