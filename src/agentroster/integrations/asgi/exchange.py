"""One request's messages, and the moment among them at which its instances close."""

from __future__ import annotations

from typing import Any

from starlette.types import Message, Receive, Scope, Send

from agentroster.adapters import RunBlock
from agentroster.integrations.asgi.handled import HANDLERS, WatchedScope
from agentroster.integrations.asgi.outbox import Outbox
from agentroster.integrations.outcomes import Cancelled, failure_of

# With these the server reads the body from a file, after a teardown may have deleted it.
_SENT_BY_THE_SERVER = frozenset({"http.response.pathsend", "http.response.zerocopysend"})


class Exchange:
    """Stands between the app and the server, and settles the run before the message that completes the response.

    That message is the last chunk, or the one that reaches `content-length`. Where the length is known, the head
    is held back until the first chunk, so that a failed commit can still become a 500.

    Compression outside a `BaseHTTPMiddleware` makes every response look like a stream: no length, one chunk, and then
    at once the end. So the head and first chunk of a compressed response are held back for a moment.
    """

    def __init__(self, run: RunBlock[Any], scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = WatchedScope(scope)
        if (extensions := scope.get("extensions")) and not _SENT_BY_THE_SERVER.isdisjoint(extensions):
            self.scope["extensions"] = {k: v for k, v in extensions.items() if k not in _SENT_BY_THE_SERVER}
        self._run, self._outer_scope, self._receive = run, scope, receive
        self._outbox = Outbox(send)
        self._status = 0  # until there is a response
        self._bytes_left: int | None = None
        self._is_streaming = self._client_has_left = self._is_settled = False
        self._may_be_one_chunk = self._is_end_in_doubt = False

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            self._note_that_client_left()
        return message

    async def send(self, message: Message) -> None:
        if self._outbox.was_timed:
            await self._outbox.take_over()
        may_go = True
        if message["type"] == "http.response.start":
            may_go = self._note_head(message)
        elif message["type"] == "http.response.body":
            may_go = await self._note_chunk(message)
        if self._client_has_left:
            self._cancel_if_cut_short()
        self._outbox.held.append(message)
        if may_go:
            try:
                await self._outbox.flush()
            except OSError:  # how a server says that the client has left
                self._note_that_client_left()
                raise

    async def send_rest(self) -> None:
        """The app has returned, so an end that was in doubt is the true one."""
        if self._is_end_in_doubt:
            await self._outbox.flush()

    async def break_off(self, error: Exception) -> None:
        await self._outbox.break_off(error)

    def end(self, error: BaseException | None) -> None:
        """The app has returned or raised. Unless its response was complete, the request has failed."""
        self._outbox.stop_timer()
        if not self._status:
            self._share_scope()
        if error is not None or self._is_settled:
            return
        if self.scope["type"] == "http":
            self._run.conclude(self._failure() or Cancelled("the app returned before its response was complete"))
        else:
            self._run.conclude(self._failure())

    def _note_head(self, head: Message) -> bool:
        """Returns whether it may be sent now."""
        self._status, self._bytes_left = head["status"], _length_of_body(self.scope["method"], head)
        self._share_scope()
        if self._bytes_left is not None:
            return False
        self._is_streaming = True
        self._may_be_one_chunk = any(name.lower() == b"content-encoding" for name, _ in head.get("headers", ()))
        if self._may_be_one_chunk:
            self._outbox.flush_soon()
        return not self._may_be_one_chunk

    async def _note_chunk(self, chunk: Message) -> bool:
        """Returns whether it may be sent now. If it completes the response, the run is settled first."""
        if self._bytes_left is not None:
            self._bytes_left -= len(chunk.get("body", b""))
        is_complete = self._bytes_left is not None and self._bytes_left <= 0
        self._is_streaming = chunk.get("more_body", False) and not is_complete
        if not self._is_streaming:
            self._is_settled = True
            await self._run.settle(self._failure())
            # A `BaseHTTPMiddleware` inside ends a stream that raised as if it were whole, and raises afterwards.
            self._is_end_in_doubt = bool(self.scope.raised) and self._bytes_left is None and self._status < 400
            return not self._is_end_in_doubt
        if self._may_be_one_chunk and self._outbox.held:
            self._may_be_one_chunk = False
            self._outbox.flush_soon()
            return False
        return True

    def _note_that_client_left(self) -> None:
        self._client_has_left = True
        self._cancel_if_cut_short()

    def _failure(self) -> BaseException | None:
        raised = self.scope.raised[0] if self.scope.raised else None
        return failure_of(self._status, raised=raised, sees_exceptions=self.scope.sees_exceptions)

    def _cancel_if_cut_short(self) -> None:
        if self._client_has_left and self._is_streaming:
            self._run.conclude(Cancelled("the client left before the response was complete"))

    def _share_scope(self) -> None:
        """Middleware outside, such as for metrics, expects to find the route in its own scope."""
        shared = self.scope.copy()
        shared.pop(HANDLERS, None)
        shared.pop("extensions", None)
        self._outer_scope.update(shared)


def _length_of_body(method: str, head: Message) -> int | None:
    if method == "HEAD" or head["status"] in (204, 304):
        return 0
    for name, value in head.get("headers", ()):
        if name.lower() == b"content-length" and value.isdigit():
            return int(value)
    return None
