"""The app's own functions that say whose a request is, such as `tenant` and `authorize`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from agentroster._system.threads import Slots, in_worker
from agentroster._values.signatures import is_async

_MAX_THREADS = 1000
"""For each set of functions. It is high because nobody knows yet whose request takes a thread."""


class RequestFunctions:
    """Asked in order. A sync one may block, as on a token's look-up, so it runs in a thread and not on the event loop.

    Going to a thread costs more than all the rest of a request's run, so sync ones that follow each other go together.
    """

    def __init__(self, functions: Mapping[str, Callable[[Any], object]]) -> None:
        self._functions = [(name, function, is_async(function)) for name, function in functions.items()]
        self._threads = Slots(_MAX_THREADS)

    async def ask(self, request: object, check: Callable[[str, Any], object]) -> dict[str, Any]:
        """The answers by name. One that is no string passes `check` before the next function is asked."""
        answers: dict[str, Any] = {}
        for name, function, stays_on_loop in self._functions:
            if stays_on_loop:
                answers[name] = function(request)
            elif name not in answers:
                await in_worker(partial(self._ask_in_thread, request, answers), self._threads)
            answer = answers[name]
            answers[name] = check(name, await answer if inspect.isawaitable(answer) else answer)
        return answers

    def _ask_in_thread(self, request: object, answers: dict[str, Any]) -> None:
        for name, function, stays_on_loop in self._functions[len(answers) :]:
            if stays_on_loop:
                return
            answers[name] = function(request)
            if not isinstance(answers[name], str):
                return


class RequestFunction:
    """One alone, whose answer may be anything."""

    def __init__(self, function: Callable[[Any], object]) -> None:
        self._functions = RequestFunctions({"only": function})

    async def ask(self, request: object) -> object:
        return (await self._functions.ask(request, lambda name, answer: answer))["only"]
