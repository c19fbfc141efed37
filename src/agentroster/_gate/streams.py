"""`Stream`: an invocation that runs in a task of its own, and hands its output to the caller piece by piece."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol, Self

import anyio.lowlevel

from agentroster._gate.limiting import Passage
from agentroster._gate.tasks import Task
from agentroster._scopes.scope import Scope
from agentroster._system.loops import Latch
from agentroster.errors import ScopeClosed, ScopeError

BUFFER = 32
"""How many items the producer may be ahead of the reader."""

_READING: ContextVar[Stream | None] = ContextVar("agentroster.stream", default=None)


class Send(Protocol):
    """The function that `stream_to` is given, to hand each item to the stream's reader."""

    async def __call__(self, item: Any, text: str | None = None) -> None:
        """Hand on the framework's own item, and the text that it adds to the answer. Waits while the reader lags."""


class Streams(Protocol):
    """What an agent or a graph has, beside `ainvoke`, so that `stream` can stream it."""

    async def stream_to(self, input: Any, send: Send, **options: Any) -> Any:
        """Run, `send` each item, and return what `ainvoke` would. It is cancelled if the reader leaves."""


class Stream:
    """What `stream(...)` returns, for `async with`. Iterate over it for the component's own items, or over `text()`.

    Leaving the block before the end cancels the call, and waits until it has stopped.

    The items are Pydantic AI's events, LangGraph's chunks, or what a generator yields. An error, such as an unknown
    name or a refusal, is raised where you read. What a model says before it calls a tool is part of the text.

    The call runs in a task of its own, at most 32 items ahead of the reader, and is cancelled when the run around it
    ends. Under `max_concurrency` it holds a slot until it ends, and calls inside its block need none.
    """

    def __init__(
        self, invoke: Callable[[Send], Awaitable[Any]], find_scope: Callable[[], Scope], passage: Passage
    ) -> None:
        self._invoke, self._find_scope, self._passage = invoke, find_scope, passage
        self._task: Task | None = None
        self._items: deque[tuple[Any, str | None]] = deque()
        self._changed: Latch | None = None
        self._is_open = self._has_sent = self._has_raised = False

    @property
    def result(self) -> Any:
        """What `invoke` would have returned, once the stream has been read to its end."""
        task = self._task
        if task is None or not task.done.is_set or task.is_cancelled:
            raise ScopeError("a stream has a result only once it has been read to its end")
        if task.error:
            raise task.error
        return task.result

    async def __aenter__(self) -> Self:
        if self._task is not None:
            raise ScopeError("what stream() returns is entered once. Call stream() again")
        self._is_open = True
        self._task = Task(self._produce, self._notify)
        self._task.start()
        # A server drops a response's generator without closing it. The call must not go on until that is collected.
        self._run = self._find_scope().run
        if self._run:
            with self._run.owner.lock:
                self._run.at_end += (self._task.cancel,)
        self._outer = _READING.get()
        _READING.set(self)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._task is not None
        self._is_open = False
        if _READING.get() is self:
            _READING.set(self._outer)
        if self._run:
            with self._run.owner.lock:
                self._run.at_end = tuple(each for each in self._run.at_end if each != self._task.cancel)
        self._items.clear()
        self._task.cancel()
        self._notify()
        await self._task.join()
        failure = self._task.error
        if error is None and isinstance(failure, Exception) and not (self._has_raised or isinstance(failure, _Left)):
            raise failure

    def __aiter__(self) -> AsyncIterator[Any]:
        return _Reader(partial(self._next, only_text=False))

    def text(self) -> AsyncIterator[str]:
        """The answer's text as it arrives, in the same form for every framework."""
        return _Reader(partial(self._next, only_text=True))

    async def _next(self, *, only_text: bool) -> Any:
        while True:
            if self._task is None or not self._is_open:
                raise ScopeError("a stream is read inside its block: `async with view.stream(...) as stream`")
            if self._items:
                item, text = self._items.popleft()
                if not self._items:
                    self._notify()
                if not only_text:
                    return item
                if text:
                    return text
            elif self._task.done.is_set:
                self._has_raised = True
                if self._task.is_cancelled:
                    raise ScopeClosed("the run that this stream was opened in has ended")
                raise self._task.error or StopAsyncIteration
            else:
                await self._change()

    async def _produce(self) -> Any:
        result = await self._invoke(self._send)
        if not self._has_sent and result is not None:  # it does not stream, or middleware answered in its place
            await self._send(result, result if isinstance(result, str) else None)
        return result

    async def _send(self, item: Any, text: str | None = None) -> None:
        while len(self._items) >= BUFFER:
            await self._change()
        if not self._is_open:  # the producer has swallowed its cancellation, or sends from another task
            await anyio.lowlevel.checkpoint()
            raise _Left("the stream's reader has left")
        self._has_sent = True
        self._items.append((item, text))
        self._notify()

    def _change(self) -> Awaitable[None]:
        # Not a memory object stream, which would go through the event loop twice for every item.
        self._changed = self._changed or Latch()
        return self._changed.wait()

    def _notify(self) -> None:
        if self._changed:
            self._changed.set()
            self._changed = None


def is_reading_a_stream() -> bool:
    """Whether this code is inside a stream's block, where the stream's call may be waiting for it."""
    stream = _READING.get()
    return stream is not None and stream._is_open


def passages_being_read() -> Iterator[Passage]:
    """Those of all the streams whose blocks this code is inside."""
    stream = _READING.get()
    while stream is not None:
        if stream._is_open:
            yield stream._passage
        stream = stream._outer


class _Left(Exception):
    """Stops a producer that its cancellation did not."""


class _Reader:
    """No generator, so that a reader who breaks off has nothing to close."""

    def __init__(self, next: Callable[[], Awaitable[Any]]) -> None:
        self._next = next

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[Any]:
        return self._next()
