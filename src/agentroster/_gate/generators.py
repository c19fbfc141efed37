"""Generators that components return. Their code runs later, and must still run in the call that made them.

`stream` reads one to its end inside the call. `invoke` returns it, so there the call's span and runs stay open, and
each step of the generator runs in a copy of the call's context, whoever asks for it.
"""

from __future__ import annotations

import threading
import types
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import AsyncExitStack, ExitStack, aclosing
from contextvars import Context, copy_context
from functools import partial
from typing import Any

import anyio

from agentroster._gate.limiting import Passage
from agentroster._gate.streams import Send
from agentroster._scopes.context import CURRENT
from agentroster._scopes.spans import SPAN
from agentroster._system.stepping import await_in, step_in
from agentroster._system.threads import Slots, in_worker

GENERATORS = (types.GeneratorType, types.AsyncGeneratorType)


async def drain(generator: Any, send: Send, threads: Slots) -> Any:
    """Send all that the generator yields, and give what it returns. A sync one runs in worker threads."""
    if isinstance(generator, types.AsyncGeneratorType):
        async with aclosing(generator):
            async for item in generator:
                await send(item, item if isinstance(item, str) else None)
        return None
    turn = threading.Lock()  # a cancelled step goes on in its thread, and closing must wait for it
    context = copy_context()

    def step(method: Callable[[], Any]) -> tuple[bool, Any]:
        with turn:
            try:
                return False, context.run(method)
            except StopIteration as stop:
                return True, stop.value

    try:
        while True:
            has_ended, item = await in_worker(partial(step, generator.__next__), threads)
            if has_ended:
                return item
            await send(item, item if isinstance(item, str) else None)
    finally:
        with anyio.CancelScope(shield=True):
            await in_worker(partial(step, generator.close), threads)


async def collect(generator: Any, threads: Slots) -> list[Any]:
    items = []

    async def add(item: Any, text: str | None = None) -> None:
        items.append(item)

    await drain(generator, add, threads)
    return items


class Handover:
    """The blocks around one invocation. They end with it or, if it returns a generator, with that."""

    __slots__ = ("_passage", "blocks")

    def __init__(self) -> None:
        self.blocks: list[Any] | None = None
        """Those left open for a generator, the innermost first."""
        self._passage: Passage | None = None

    def around(self, block: Any) -> _Around:
        """`block` must work with both `with` and `async with`, since it does not know which generator will end it."""
        return _Around(block, self)

    def keep_place(self, passage: Passage) -> None:
        """If there is a generator, it has the call's place under `Concurrency` until it ends."""
        if self.blocks is not None:
            self._passage = passage
            self.blocks.append(passage.outlast())
            passage.share()

    def share_place(self) -> None:
        if self._passage:
            self._passage.share()

    async def keep(self, generator: Any) -> Any:
        """A generator of the same sort, already inside its `try`, so that dropping it ends the blocks too."""
        self.blocks = []
        if isinstance(generator, types.GeneratorType):
            next(kept := _kept(generator, copy_context(), self.blocks, self.share_place))
            return kept
        await anext(kept_async := _kept_async(generator, copy_context(), self.blocks, self.share_place))
        return kept_async


class _Around:
    __slots__ = ("_block", "_frame", "_handover", "_span")

    def __init__(self, block: Any, handover: Handover) -> None:
        self._block, self._handover = block, handover
        self._frame, self._span = CURRENT.get(), SPAN.get()

    def __aenter__(self) -> Awaitable[Any]:
        entering: Awaitable[Any] = self._block.__aenter__()
        return entering

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._handover.blocks is None or error is not None:
            await self._block.__aexit__(kind, error, traceback)
        else:
            self._handover.blocks.append(self._block)
            if self._block._pair:
                self._block._pair.leave()
            CURRENT.set(self._frame)
            SPAN.set(self._span)


def _kept(
    generator: Generator[Any, Any, Any], context: Context, blocks: list[Any], on_read: Callable[[], None]
) -> Generator[Any, Any, Any]:
    with ExitStack() as stack:
        stack.push(lambda *details: context.run(_close, generator, blocks, details))
        yield None
        on_read()
        return (yield from step_in(context, generator))


def _close(generator: Generator[Any, Any, Any], blocks: list[Any], details: Any) -> None:
    stack = ExitStack()
    for block in reversed(blocks):
        stack.push(block)
    stack.callback(generator.close)
    stack.__exit__(*details)


async def _kept_async(
    generator: AsyncGenerator[Any, Any], context: Context, blocks: list[Any], on_read: Callable[[], None]
) -> Any:
    async with AsyncExitStack() as stack:
        stack.push_async_exit(lambda *details: await_in(context, _aclose(generator, blocks, details)))
        yield None
        on_read()
        step = generator.asend(None)
        while True:
            try:
                item = await await_in(context, step)
            except StopAsyncIteration:
                return
            try:
                step = generator.asend((yield item))
            except Exception as thrown:
                step = generator.athrow(thrown)


async def _aclose(generator: AsyncGenerator[Any, Any], blocks: list[Any], details: Any) -> None:
    stack = AsyncExitStack()
    for block in reversed(blocks):
        stack.push_async_exit(block)
    stack.push_async_callback(generator.aclose)
    await stack.__aexit__(*details)
