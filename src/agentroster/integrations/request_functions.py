"""The app's own functions that say whose a request is, such as `tenant` and `authorize`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from agentroster._system.threads import Slots, in_worker
from agentroster._values.signatures import is_async

_MAX_THREADS = 1000
"""For each sync function. It is high because nobody knows yet whose request takes a thread."""


class RequestFunction:
    """A sync one may block, as on a token's look-up, so it runs in threads of its own and not on the event loop."""

    def __init__(self, function: Callable[[Any], object]) -> None:
        self._function = function
        self._threads = None if is_async(function) else Slots(_MAX_THREADS)

    async def ask(self, request: object) -> object:
        if self._threads:
            answer = await in_worker(partial(self._function, request), self._threads)
        else:
            answer = self._function(request)
        if inspect.isawaitable(answer):
            return await answer
        return answer
