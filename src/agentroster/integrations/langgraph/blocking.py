"""Passing the async gate from sync code. The gate runs on an event loop, the work in the caller's thread."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from agentroster._system.threads import awaiting_loop
from agentroster.adapters import ModelCall
from agentroster.integrations.langgraph.invocation import Invocation, running_loop

# The seconds after which a loop that has not picked the gate up is taken to be waiting for this very thread. Middleware
# may hold connections that belong to that loop, so where there is any, the loop is given longer.
_PATIENCE, _PATIENCE_WITH_MIDDLEWARE = 0.01, 1.0

Gate = Callable[[Callable[[Any], Awaitable[Any]]], Awaitable[Any]]


@dataclass
class Job:
    """The gate has let the work through, and waits for `finish`."""

    argument: Any
    context: Context = field(default_factory=copy_context)
    done: Future[tuple[Any, BaseException | None]] = field(default_factory=Future)

    def finish(self, result: Any = None, error: BaseException | None = None) -> None:
        if self.done.set_running_or_notify_cancel():
            self.done.set_result((result, error))


class Relay:
    """Starts `gate(work)`, where each `await work(argument)` becomes a `Job` for the calling thread."""

    def __init__(self, gate: Gate, invocation: Invocation) -> None:
        self._gate = gate
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._outcome: Future[Any] = Future()
        self._claim, self._started = threading.Lock(), threading.Event()
        if not self._start_on_the_graphs_loop(invocation):
            threading.Thread(target=copy_context().run, args=(asyncio.run, self._run()), daemon=True).start()

    def next_job(self) -> Job | None:
        """Blocks. There is none once the gate has ended."""
        return self._jobs.get()

    def result(self) -> Any:
        """Blocks until the gate has ended, and gives its result or raises its error."""
        return self._outcome.result()

    def serve(self, work: Callable[[Any], Any]) -> Any:
        """Do every job with `work`, and give the gate's result."""
        while job := self.next_job():
            try:
                result = job.context.run(work, job.argument)
            except BaseException as error:
                job.finish(error=error)
            else:
                job.finish(result)
        return self.result()

    def _start_on_the_graphs_loop(self, invocation: Invocation) -> bool:
        """A loop that awaits this very thread is only busy, however long it takes to pick the gate up."""
        loop = awaiting_loop() or invocation.loop
        if loop is None or loop is running_loop() or not loop.is_running():
            return False
        with suppress(RuntimeError):  # it has just closed
            asyncio.run_coroutine_threadsafe(self._run(), loop)
        if loop is awaiting_loop():
            while loop.is_running() and not self._started.wait(_PATIENCE_WITH_MIDDLEWARE):
                pass
        elif not self._started.wait(_PATIENCE) and invocation.registry.middleware.list():
            self._started.wait(_PATIENCE_WITH_MIDDLEWARE)
        return self._started.is_set()

    async def _run(self) -> None:
        if not self._claim.acquire(blocking=False):  # the other loop was first
            return
        self._started.set()
        try:
            self._outcome.set_result(await self._gate(self._hand_over))
        except BaseException as error:
            self._outcome.set_exception(error)
        finally:
            self._jobs.put(None)

    async def _hand_over(self, argument: Any) -> Any:
        self._jobs.put(job := Job(argument))
        result, error = await asyncio.wrap_future(job.done)
        if error:
            raise error
        return result


@contextmanager
def inside(call: ModelCall, invocation: Invocation) -> Iterator[None]:
    """`async with call`, for sync code."""

    async def gate(work: Callable[[None], Awaitable[None]]) -> None:
        async with call:
            await work(None)

    relay = Relay(gate, invocation)
    if job := relay.next_job():
        try:
            yield
        except GeneratorExit:  # perhaps from the garbage collector, in a thread that must not wait for the loop
            call.report(partial=True)
            job.finish()
            raise
        except BaseException as error:
            job.finish(error=error)
        else:
            job.finish()
    relay.result()
