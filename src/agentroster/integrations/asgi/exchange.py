"""One request's messages, and the moment among them at which its instances close."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import Any

import anyio.lowlevel
from starlette.types import Message, Receive, Scope, Send

from agentroster._system.loops import running_asyncio_loop
from agentroster.adapters import RunBlock
from agentroster.integrations.asgi.handled import HANDLERS, WatchedScope
from agentroster.integrations.asgi.outbox import Outbox
from agentroster.integrations.outcomes import Cancelled, Progress, length_of_body

# With these the server reads the body from a file, after a teardown may have deleted it.
_SENT_BY_THE_SERVER = frozenset({"http.response.pathsend", "http.response.zerocopysend"})

_WAIT_FOR_FIRST_CHUNK, _WAIT_FOR_END = 1.0, 0.02  # seconds


class Exchange:
    """Stands between the app and the server, and settles the run before the message that completes the response.

    That message is the last chunk, or the one that reaches `content-length`, which is held back until the last. So is
    the head until the first chunk, so that a failed commit can still become a 500, and a limit's refusal a 429. A
    stream may be quiet for long, so its head waits only for a second.

    Compression outside a `BaseHTTPMiddleware` makes every response look like a stream: no length, one chunk, and then
    at once the end. So the first chunk of a compressed response is held back for a moment.
    """

    def __init__(self, run: RunBlock[Any], scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = WatchedScope(scope)
        if (extensions := scope.get("extensions")) and not _SENT_BY_THE_SERVER.isdisjoint(extensions):
            self.scope["extensions"] = {k: v for k, v in extensions.items() if k not in _SENT_BY_THE_SERVER}
        self._run, self._outer_scope, self._receive = run, scope, receive
        self.outbox = Outbox(send)
        self._status = 0  # until there is a response
        self._bytes_left: int | None = None
        self._is_streaming = self._client_has_left = self._is_settled = False
        self._may_be_one_chunk = self._is_last_byte_held = self.is_end_in_doubt = False
        self._streaming_task: asyncio.Task[Any] | None = None

    @property
    def has_response(self) -> bool:
        return bool(self._status)

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            self._note_that_client_left()
        return message

    async def send(self, message: Message) -> None:
        if self.outbox.was_timed:
            await self.outbox.take_over()
        may_go = True
        if message["type"] == "http.response.start":
            self._note_head(message)
            may_go = False
        elif message["type"] == "http.response.body":
            if self._is_streaming and not message.get("more_body"):
                # FastAPI reads an endpoint's server-sent events in another task. If that raises, the body ends as if
                # it were whole, and only the cancellation of this task tells otherwise.
                await anyio.lowlevel.checkpoint()
                # At a shutdown, sse-starlette cancels the task that streams, and ends the body as if it were whole.
                if self._streaming_task and self._streaming_task.cancelled():
                    self._fail(Cancelled("the stream was cut off before its end"))
            may_go = self._note_chunk(message)
            if not (self._is_streaming or self._is_settled):
                self._is_settled = True
                await self._run.settle(self._failure())
        if self._client_has_left:
            self._cancel_if_cut_short()
        self.outbox.held.append(message)
        if may_go:
            try:
                await self.outbox.flush()
            except OSError:  # how a server says that the client has left
                self._note_that_client_left()
                raise

    def end(self, error: BaseException | None) -> None:
        """The app has returned or raised. Unless its response was complete, the request has failed."""
        self.outbox.stop_timer()
        if not self._status:
            self._share_scope()
        if error is not None or self._is_settled:
            return
        if self.scope["type"] == "http":
            self._fail(self._failure() or Cancelled("the app returned before its response was complete"))
        elif failure := self._failure():
            self._fail(failure)

    def _note_head(self, head: Message) -> None:
        self._status = head["status"]
        self._bytes_left = length_of_body(self.scope["method"], self._status, _stated_length(head))
        self._share_scope()
        self.scope.outcome.raise_hidden_limit(self._status)
        if self._bytes_left is None:
            self._is_streaming = True
            self._streaming_task = asyncio.current_task() if running_asyncio_loop() else None
            headers = {name.decode("latin-1").lower(): text.decode("latin-1") for name, text in head.get("headers", ())}
            self._may_be_one_chunk = "content-encoding" in headers
            self.outbox.progress = Progress(headers)
            self.outbox.flush_after(_WAIT_FOR_FIRST_CHUNK)

    def _note_chunk(self, chunk: Message) -> bool:
        """Returns whether it may be sent now or, if it completes the response, once the run is settled."""
        size, has_more = len(chunk.get("body", b"")), chunk.get("more_body", False)
        if self._bytes_left is not None:
            if has_more and size == self._bytes_left and (size or self._is_last_byte_held):
                self._bytes_left, self._is_streaming, self._is_last_byte_held = 0, True, True
                return False  # the code that made it has not ended, and may yet write or fail
            self._bytes_left -= size
        self._is_streaming = has_more and (self._bytes_left is None or self._bytes_left > 0)
        if not self._is_streaming:
            # A `BaseHTTPMiddleware` inside ends a stream that raised as if it were whole, and raises afterwards.
            may_have_broken = self._bytes_left is None or self._is_last_byte_held
            self.is_end_in_doubt = bool(self.scope.outcome.raised) and may_have_broken and self._status < 400
            return not self.is_end_in_doubt
        if self._may_be_one_chunk and self.outbox.held:
            self._may_be_one_chunk = False
            self.outbox.flush_after(_WAIT_FOR_END)
            return False
        return True

    def _note_that_client_left(self) -> None:
        self._client_has_left = True
        self._cancel_if_cut_short()

    def _failure(self) -> BaseException | None:
        outcome = self.scope.outcome
        if self._status >= 400 and self.scope.has_reached_an_endpoint:
            outcome.sees_exceptions = True
        return outcome.failure(self._status)

    def _cancel_if_cut_short(self) -> None:
        if self._client_has_left and self._is_streaming and not self._is_last_byte_held:
            self._fail(Cancelled("the client left before the response was complete"))

    def _fail(self, error: BaseException) -> None:
        if not self._is_settled:
            self._is_settled = True
            self._run.fail(error)

    def _share_scope(self) -> None:
        """Middleware outside, such as for metrics, expects to find the route in its own scope."""
        shared = self.scope.copy()
        shared.pop(HANDLERS, None)
        shared.pop("extensions", None)
        self._outer_scope.update(shared)


def _stated_length(head: Message) -> bytes | None:
    headers: Iterable[tuple[bytes, bytes]] = head.get("headers", ())
    for name, value in headers:
        if name.lower() == b"content-length":
            return value
    return None
