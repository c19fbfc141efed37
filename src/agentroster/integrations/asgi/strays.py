"""Keeping the clean-up of a request's abandoned async generators out of other requests.

An event loop closes such a generator in a task, which inherits the context in which the garbage collector happened to
run. So each is marked with its request when it starts, and gets an empty context if it is collected anywhere else.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any

from starlette.concurrency import iterate_in_threadpool

from agentroster.integrations.asgi.aftermath import AFTERMATHS


class _MarkedName(str):
    """A generator takes no attributes, and its weak references are gone by then. So its name carries the mark."""

    request: object


def watch_async_generators() -> None:
    """Wrap the hooks of this thread's event loop, unless that is done. The loop removes them when it stops."""
    start, finalize = sys.get_asyncgen_hooks()
    if start and finalize and getattr(start, "func", None) is not _start:
        sys.set_asyncgen_hooks(partial(_start, start), partial(_finalize, finalize))


def _start(hook: Callable[[Any], None], generator: Any) -> None:
    if aftermaths := AFTERMATHS.get():
        generator.__name__ = name = _MarkedName(generator.__name__)
        name.request = aftermaths[0].mark
        if generator.ag_code is iterate_in_threadpool.__code__:  # a sync generator has no such hooks
            aftermaths[0].close_later(generator.ag_frame.f_locals.get("iterator"))
    hook(generator)


def _finalize(hook: Callable[[Any], None], generator: Any) -> None:
    name = generator.__name__
    if isinstance(name, _MarkedName) and all(each.mark is not name.request for each in AFTERMATHS.get()):
        Context().run(hook, generator)
    else:
        hook(generator)
