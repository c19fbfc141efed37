"""Logging trouble that no caller sees: with its cause, without secrets, and not each time that it repeats."""

from __future__ import annotations

import errno
import logging
import os
import re
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass

from agentroster._system.forks import repair_after_fork
from agentroster.errors import RegistryError

logger = logging.getLogger("agentroster")

QUIET_SECONDS = 60.0
_MAX_MESSAGES = 1024
_MAX_CAUSES = 5
_CODES = {"sqlite_errorname": r"SQLITE_[A-Z_]+", "sqlstate": r"[0-9A-Z]{5}", "status_code": r"[1-5][0-9]{2}"}
"""Attributes by which libraries name a cause, each with the only form in which it is shown."""


def log_failure(what: str, error: BaseException) -> None:
    """Log the error's cause and where it came from. Unless it is the registry's own, its message stays out."""
    for single in _ungrouped(error):
        logger.error("%s raised %s%s", what, _causes(single), _frames(single))


@dataclass(slots=True)
class _Repeat:
    level: int
    quiet_until: float = -1.0
    unlogged: int = 0


class ThrottledLog:
    """Logs a message at once, and after that at most once a minute, with the number of times that it came up."""

    def __init__(self, to: logging.Logger = logger) -> None:
        self._logger = to
        self._lock = threading.RLock()
        self._repeats: dict[str, _Repeat] = {}
        repair_after_fork(self, ThrottledLog._start_afresh)

    def failure(self, what: str, error: BaseException, occasion: str = "") -> None:
        """Like `log_failure`. Failures that differ only in their `occasion` count as one."""
        for single in _ungrouped(error):
            message = f"{what} raised {_causes(single)}"
            if times := self._due(logging.ERROR, message, 1):
                self._logger.error("%s%s%s%s", occasion, message, _how_often(times), _frames(single))

    def warning(self, message: str, times: int = 1) -> None:
        if times := self._due(logging.WARNING, message, times):
            self._logger.warning("%s%s", message, _how_often(times))

    def flush(self) -> None:
        """Log the repeats that have been held back."""
        with self._lock:
            repeats, self._repeats = self._repeats, {}
        for message, repeat in repeats.items():
            if repeat.unlogged:
                self._logger.log(repeat.level, "%s%s", message, _how_often(repeat.unlogged))

    def _due(self, level: int, message: str, times: int) -> int:
        """Count the message in. Returns the number to log it with, or 0 if it is too soon."""
        now = time.monotonic()
        with self._lock:
            repeat = self._repeats.pop(message, _Repeat(level))
            self._repeats[message] = repeat  # now the newest
            if len(self._repeats) > _MAX_MESSAGES:
                del self._repeats[next(iter(self._repeats))]
            repeat.unlogged += times
            if now < repeat.quiet_until:
                return 0
            times, repeat.unlogged, repeat.quiet_until = repeat.unlogged, 0, now + QUIET_SECONDS
            return times

    def _start_afresh(self) -> None:
        self._lock, self._repeats = threading.RLock(), {}


def _how_often(times: int) -> str:
    return f" ({times:,} times)" if times > 1 else ""


def _ungrouped(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _ungrouped(inner)
    else:
        yield error


def _frames(error: BaseException) -> str:
    steps = traceback.walk_tb(error.__traceback__)
    return "".join(f'\n  File "{f.f_code.co_filename}", line {line}, in {f.f_code.co_name}' for f, line in steps)


def _causes(error: BaseException) -> str:
    """The error, and those that led to it."""
    chain = [error]
    while len(chain) < _MAX_CAUSES and (earlier := _led_to(chain[-1])) is not None:
        chain.append(earlier)
    return ", after ".join(map(_described, chain))


def _led_to(error: BaseException) -> BaseException | None:
    """An error that some outer caller was handling, as when a listener hears `run.failed`, is no cause."""
    if error.__suppress_context__:
        return error.__cause__
    if (context := error.__context__) is None or context.__traceback__ is None:
        return None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return context if context.__traceback__.tb_frame in frames else None


def _described(error: BaseException) -> str:
    """Only words from a fixed list join the type's name: a message or a file's name may hold a key."""
    name = type(error).__name__
    if isinstance(error, RegistryError):
        return f"{name}: {error}"
    # Subclasses, such as those of ssl, give `errno` meanings of their own.
    if isinstance(error, OSError) and type(error).__module__ == "builtins":
        if isinstance(error.errno, int) and error.errno in errno.errorcode:
            return f"{name}: {os.strerror(error.errno)}"
    for attribute, form in _CODES.items():
        code = vars(error).get(attribute)
        if isinstance(code, str | int) and re.fullmatch(form, str(code)):
            return f"{name}: {code}"
    return name
