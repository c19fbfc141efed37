"""One request's response, and the moment in it at which the request's instances close."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from contextvars import ContextVar, copy_context
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from agentroster.adapters import RunBlock
from agentroster.integrations.outcomes import OUTCOME, Cancelled, Outcome, Progress, length_of_body

_UNSET = object()
_MARK: ContextVar[None] = ContextVar("agentroster.wsgi")


class Exchange:
    """Stands between the app and the server, and settles the run before the bytes that complete the response.

    Those are the chunk that reaches `Content-Length` or, without one, the end of the body. The head is held back until
    the first chunk, so that a failed commit can still become a 500.

    All of the app's code runs in one copy of the server's context, and only that copy is in the run. So no thread is
    left in it, whether the body is read by another thread, between other requests, or never.
    """

    def __init__(self, run: RunBlock[Any], environ: WSGIEnvironment, start_response: StartResponse) -> None:
        """Opens the run."""
        self._run, self._environ, self._start_response = run, environ, start_response
        self._outcome = environ[OUTCOME] = Outcome()
        self._head: tuple[str, list[tuple[str, str]]] | None = None
        self._status = 0
        self._bytes_left: int | None = None
        self._progress: Progress | None = None
        self._body: Iterable[bytes] = ()
        self._write_to_server: Callable[[bytes], object] | None = None
        self._is_settled = False
        self._context = _AppContext()
        self._context.run(run.__enter__)

    @property
    def has_sent_head(self) -> bool:
        return self._write_to_server is not None

    def start(self, app: WSGIApplication) -> Iterator[bytes]:
        """Call the app, and return the body for the server. From here on, the run is certain to end."""
        chunks = self._respond(app)
        next(chunks)
        return chunks

    def _respond(self, app: WSGIApplication) -> Generator[bytes, None, None]:
        """Yields once for `start`, so that even a body that is dropped unread ends the run."""
        in_run = self._context.run
        error: BaseException | None = None
        try:
            chunks, chunk = in_run(self._begin, app)
            yield b""
            while chunk is not None:
                yield chunk
                try:
                    chunk = in_run(self._next_chunk, chunks)
                except Exception as raised:
                    if self._progress and (event := self._progress.last_words(raised)):
                        yield event
                    raise
        except GeneratorExit:
            if not self._is_settled:
                error = Cancelled("the client left before the response was complete")
        except BaseException as raised:
            error = raised
            raise
        finally:
            try:
                in_run(self._end, error)
            finally:
                self._context.merge_back()

    def _begin(self, app: WSGIApplication) -> tuple[Iterator[bytes], bytes | None]:
        self._body = body = app(self._environ, self._note_head)
        if isinstance(body, list | tuple) or getattr(body, "streaming", True) is False:  # the second is Django's
            chunks = iter(list(body))
            self._settle()  # all is there, even if the head gives no length
        else:
            chunks = iter(body)
        return chunks, self._next_chunk(chunks)

    def _next_chunk(self, chunks: Iterator[bytes]) -> bytes | None:
        try:
            chunk = next(chunks, None)
            if chunk and len(chunk) == self._bytes_left:  # the code that made it has not ended, and may yet fail
                chunk += next(filter(None, chunks), b"")
        except Exception as error:
            # A generator in those frames would be left to the garbage collector, and end in another tenant's request.
            traceback.clear_frames(error.__traceback__)
            raise
        if chunk is None:
            self._settle()
        self._let_go(chunk or b"")
        return chunk

    def _note_head(self, status: str, headers: list[tuple[str, str]], exc_info: Any = None) -> Callable[[bytes], None]:
        """The `start_response` that the app is given."""
        if exc_info is not None and exc_info[1] is not None:
            if self.has_sent_head:
                raise exc_info[1].with_traceback(exc_info[2])
            self._outcome.note(exc_info[1])
        self._head, self._status = (status, headers), int(status[:3])
        stated = None
        for name, value in headers:
            if name.lower() == "content-length":
                stated = value
        self._bytes_left = length_of_body(self._environ["REQUEST_METHOD"], self._status, stated)
        if self._bytes_left is None:
            self._progress = Progress({name.lower(): value for name, value in headers})
        return self._write

    def _write(self, chunk: bytes) -> None:
        write = self._let_go(chunk)
        try:
            write(chunk)
        except OSError:
            if not self._is_settled:
                self._run.fail(Cancelled("the client left before the response was complete"))
            raise

    def _let_go(self, chunk: bytes) -> Callable[[bytes], object]:
        """Do what must come before the server gets `chunk`, and return the server's `write`."""
        if self._head is None:
            raise RuntimeError("the app gave a body before it had called start_response")
        if self._bytes_left is not None:
            self._bytes_left -= len(chunk)
            if self._bytes_left <= 0:
                self._settle()
        elif self._progress:
            self._progress.note(chunk)
        if self._write_to_server is None:
            self._outcome.raise_hidden_limit(self._status)
            self._write_to_server = self._start_response(*self._head)
        return self._write_to_server

    def _settle(self) -> None:
        if not self._is_settled and self._head is not None:
            self._is_settled = True
            self._run.settle_sync(self._outcome.failure(self._status))

    def _end(self, error: BaseException | None) -> None:
        """A streamed body is closed first, since its own clean-up may use the request's instances."""
        try:
            if close := getattr(self._body, "close", None):
                close()
        except BaseException as raised:
            error = error or raised
            raise
        finally:
            self._run.__exit__(None, error, None)


class _AppContext:
    """A copy of the server's context, for the app to run in."""

    def __init__(self) -> None:
        self._token = _MARK.set(None)
        self._before, self._copy = copy_context(), copy_context()
        self.run = self._copy.run

    def merge_back(self) -> None:
        """Give the server's context what the app has set, but not the run. Django keeps its caches' clients there."""
        try:
            _MARK.reset(self._token)
        except ValueError:  # the body was closed in another context, which may be another request's
            return
        for variable, value in self._copy.items():
            if value is not self._before.get(variable, _UNSET) and not variable.name.startswith("agentroster."):
                variable.set(value)
