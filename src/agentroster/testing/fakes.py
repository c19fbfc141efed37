"""Stand-ins that give scripted results and record their calls."""

from __future__ import annotations

import inspect
import re
import threading
from collections.abc import AsyncIterator, Iterator
from typing import Any


class _Fake:
    """Gives its results in turn, and the last one again and again. An exception is raised, and a function is called."""

    def __init__(self, *results: Any) -> None:
        self.calls: list[Any] = []
        self._results = results or (None,)
        self._turn = 0
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}, called {len(self.calls)} times>"

    def _answer(self, record: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            self.calls.append(record)
            result = self._results[min(self._turn, len(self._results) - 1)]
            self._turn += 1
        if isinstance(result, BaseException) or (isinstance(result, type) and issubclass(result, BaseException)):
            raise result
        return result(*args, **kwargs) if inspect.isroutine(result) else result

    async def _answer_later(self, record: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = self._answer(record, *args, **kwargs)
        return await result if inspect.isawaitable(result) else result


class FakeTool(_Fake):
    """`calls` has each call's arguments, by name or, if they came without one, by position.

    `invoke` can call it in place of any tool. Code that awaits the tool directly needs `is_async=True`.
    """

    def __init__(self, *results: Any, is_async: bool = False) -> None:
        super().__init__(*results)
        self._is_async = is_async

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        answer = self._answer_later if self._is_async else self._answer
        return answer({**dict(enumerate(args)), **kwargs}, *args, **kwargs)


class FakeAgent(_Fake):
    """`calls` has each input."""

    def invoke(self, input: Any = None, *_: Any, **__: Any) -> Any:
        return self._answer(input, input)

    async def ainvoke(self, input: Any = None, *_: Any, **__: Any) -> Any:
        return await self._answer_later(input, input)

    __call__ = invoke


class FakeGraph(FakeAgent):
    """Without results, it gives back the state that it was given."""

    def __init__(self, *results: Any) -> None:
        super().__init__(*(results or [lambda state: state]))


class FakeModel(FakeAgent):
    """`calls` has each prompt. It streams a reply word by word."""

    def __init__(self, *replies: Any) -> None:
        super().__init__(*(replies or [""]))

    def stream(self, prompt: Any = None) -> Iterator[str]:
        return iter(_words(self.invoke(prompt)))

    async def astream(self, prompt: Any = None) -> AsyncIterator[str]:
        for word in _words(await self.ainvoke(prompt)):
            yield word


def _words(reply: Any) -> list[str]:
    return re.findall(r"\S+\s*|\s+", str(reply))
