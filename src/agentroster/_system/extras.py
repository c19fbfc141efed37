"""Says which extra to install when an optional library is missing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Put it around the first import of the libraries that `extra` installs.

    with needs_extra("redis"):
        import redis
    """
    try:
        yield
    except ImportError as error:
        message = f'{error}. To use this part of agentroster, install "agentroster[{extra}]"'
        raise type(error)(message, name=error.name) from error
