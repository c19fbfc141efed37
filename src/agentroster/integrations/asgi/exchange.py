"""One request's messages, and the moment among them at which its instances close."""

from __future__ import annotations

from starlette.types import Message, Receive, Scope, Send

from agentroster.integrations.asgi.handled import HANDLERS, WatchedScope
from agentroster.integrations.outcomes import Cancelled, failure_of
from agentroster.registry.blocks import RunBlock

# With these the server reads the body from a file, after a teardown may have deleted it.
_SENT_BY_THE_SERVER = ("http.response.pathsend", "http.response.zerocopysend")


class Exchange:
    """Stands between the app and the server, and settles the run before the message that completes the response.

    That message is the last chunk, or the one that reaches `content-length`. Where the length is known, the head
    is held back until the first chunk, so that a failed commit can still become a 500.
    """

    def __init__(self, run: RunBlock, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = WatchedScope(scope)
        if any(name in (scope.get("extensions") or ()) for name in _SENT_BY_THE_SERVER):
            self.scope["extensions"] = {k: v for k, v in scope["extensions"].items() if k not in _SENT_BY_THE_SERVER}
        self._run, self._outer_scope, self._receive, self._send = run, scope, receive, send
        self._status = 0  # until there is a response
        self._head: Message | None = None
        self._bytes_left: int | None = None
        self._is_streaming = self._client_has_left = False

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            self._client_has_left = True
            self._cancel_if_cut_short()
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status, self._bytes_left = message["status"], _length_of_body(self.scope["method"], message)
            self._share_scope()
            if self._bytes_left is not None:
                self._head = message
                return
            self._is_streaming = True
        elif message["type"] == "http.response.body":
            if self._bytes_left is not None:
                self._bytes_left -= len(message.get("body", b""))
            is_complete = self._bytes_left is not None and self._bytes_left <= 0
            self._is_streaming = message.get("more_body", False) and not is_complete
            if not self._is_streaming:
                await self._run.settle(self._failure())
        self._cancel_if_cut_short()
        try:
            if head := self._head:
                self._head = None
                await self._send(head)
            await self._send(message)
        except OSError:  # how a server says that the client has left
            self._client_has_left = True
            self._cancel_if_cut_short()
            raise

    def end(self, error: BaseException | None) -> None:
        """The app has returned or raised. Unless its response was complete, the request has failed."""
        self._share_scope()
        if error is None and self.scope["type"] == "http":
            self._run.conclude(self._failure() or Cancelled("the app returned before its response was complete"))
        elif error is None:
            self._run.conclude(self._failure())

    def _failure(self) -> BaseException | None:
        raised = self.scope.raised[0] if self.scope.raised else None
        return failure_of(self._status, raised=raised, sees_exceptions=self.scope.sees_exceptions)

    def _cancel_if_cut_short(self) -> None:
        if self._client_has_left and self._is_streaming:
            self._run.conclude(Cancelled("the client left before the response was complete"))

    def _share_scope(self) -> None:
        """Middleware outside, such as for metrics, expects to find the route in its own scope."""
        for key, value in self.scope.items():
            if key not in (HANDLERS, "extensions"):
                self._outer_scope[key] = value


def _length_of_body(method: str, head: Message) -> int | None:
    if method == "HEAD" or head["status"] in (204, 304):
        return 0
    for name, value in head.get("headers", ()):
        if name.lower() == b"content-length" and value.isdigit():
            return int(value)
    return None
