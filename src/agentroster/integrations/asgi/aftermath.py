"""What goes on after a response was cut off, which no ASGI message shows: its generators, and its background tasks.

Starlette abandons the generator at a `yield`. The garbage collector would run its `finally` in whichever request is
current by then, and so with another tenant's session and bill. So it is closed here, in its own request. Only a
background task's writes may commit after that. To see both, three of Starlette's methods are wrapped.
"""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import Context, ContextVar, copy_context
from functools import wraps
from types import AsyncGeneratorType, FrameType, GeneratorType
from typing import Any

import anyio
from starlette.background import BackgroundTask
from starlette.responses import StreamingResponse
from starlette.types import Send

from agentroster.adapters import RunBlock
from agentroster.integrations.asgi.private import generators_of_endpoint

AFTERMATHS: ContextVar[tuple[Aftermath, ...]] = ContextVar("aftermaths", default=())
"""Those of the current request, the innermost first. Two registries may each have one."""


class Aftermath:
    """It is among the context's `AFTERMATHS` from its making until `end`."""

    def __init__(self, run: RunBlock[Any], notice_cut: Callable[[], None] | None = None) -> None:
        """`notice_cut` fails the run if its response was cut off, for a caller that does not hear the client leave."""
        self._run, self._notice_cut = run, notice_cut
        self._generators: dict[Any, tuple[Context, FrameType | None]] = {}
        self.mark = object()
        """Stands for the request, without keeping it alive."""
        self._token = AFTERMATHS.set((self, *AFTERMATHS.get()))

    def close_later(self, content: object) -> None:
        if isinstance(content, GeneratorType | AsyncGeneratorType):
            self._generators = {each: held for each, held in self._generators.items() if _frame_of(each)}
            self._generators.setdefault(content, (copy_context(), _frame_of(content)))

    async def end(self) -> None:
        try:
            await self.close_generators()
        finally:
            self._generators.clear()  # their contexts lead back here
            AFTERMATHS.reset(self._token)

    async def close_generators(self) -> None:
        """Close those that were left at a `yield`, each in the context that it was made in.

        One that an exception has ended may have further generators in its frame, which the traceback keeps alive.
        """
        for generator, (context, frame) in list(self._generators.items()):
            if _is_left_at_yield(generator):
                with anyio.CancelScope(shield=True):
                    async with anyio.create_task_group() as group:
                        context.run(group.start_soon, self._close, generator)
            elif frame and not _frame_of(generator):
                context.run(frame.clear)

    async def _close(self, generator: Any) -> None:
        try:
            if isinstance(generator, GeneratorType):
                await anyio.to_thread.run_sync(generator.close)
            else:
                await generator.aclose()
        except Exception as error:
            self._run.owner.bus.log.failure("closing a stream's generator", error)

    @asynccontextmanager
    async def around_task(self) -> AsyncIterator[None]:
        """After a cut, give the task instances of its own. What comes before and after it rolls back."""
        if self._notice_cut:
            self._notice_cut()
        if cut := self._run.pending_failure:
            await self.close_generators()
            await self._run.settle(cut)
        yield
        if cut:
            await self._run.settle(None)
            self._run.fail(cut)


def _frame_of(generator: Any) -> FrameType | None:
    """It has none once it has ended."""
    frame: FrameType | None = generator.gi_frame if isinstance(generator, GeneratorType) else generator.ag_frame
    return frame


def _is_left_at_yield(generator: Any) -> bool:
    if isinstance(generator, GeneratorType):
        return generator.gi_suspended
    return bool(_frame_of(generator)) and not generator.ag_running


_make_response, _stream = StreamingResponse.__init__, StreamingResponse.stream_response
_run_task = BackgroundTask.__call__


@wraps(_make_response)
def _make_and_note_generators(self: StreamingResponse, content: Any, *args: Any, **kwargs: Any) -> None:
    _make_response(self, content, *args, **kwargs)
    if aftermaths := AFTERMATHS.get():
        for each in (content, *generators_of_endpoint(sys._getframe(1))):
            aftermaths[0].close_later(each)


@wraps(_stream)
async def _stream_and_let_go(self: StreamingResponse, send: Send) -> None:
    try:
        await _stream(self, send)
    except anyio.get_cancelled_exc_class() as cancelled:
        error: BaseException | None = cancelled
        while isinstance(error, type(cancelled)):  # or their frames would keep closures alive until a collection
            error.__traceback__, error = None, error.__context__
        raise


@wraps(_run_task)
async def _run_task_apart(self: BackgroundTask) -> None:
    async with AsyncExitStack() as stack:
        for aftermath in AFTERMATHS.get():
            await stack.enter_async_context(aftermath.around_task())
        await _run_task(self)


StreamingResponse.__init__ = _make_and_note_generators  # type: ignore[method-assign]
StreamingResponse.stream_response = _stream_and_let_go  # type: ignore[method-assign]
BackgroundTask.__call__ = _run_task_apart  # type: ignore[method-assign]
