"""Stand-ins that give scripted results and record their calls."""

from __future__ import annotations

import inspect
import re
import threading
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from agentroster.adapters import Send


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

    Like every fake, it gives its results in turn and then repeats the last. An exception among them is raised, and a
    function is called with the arguments. For a tool that streams, give it a generator function.
    """

    def __init__(self, *results: Any, is_async: bool = False) -> None:
        super().__init__(*results)
        self._is_async = is_async

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        answer = self._answer_later if self._is_async else self._answer
        return answer({**dict(enumerate(args)), **kwargs}, *args, **kwargs)


class FakeAgent(_Fake):
    """An agent that gives its results in turn, as `FakeTool` does. `calls` has each input."""

    def invoke(self, input: Any = None, *_: Any, **__: Any) -> Any:
        return self._answer(input, input)

    async def ainvoke(self, input: Any = None, *_: Any, **__: Any) -> Any:
        return await self._answer_later(input, input)

    __call__ = invoke

    async def stream_to(self, input: Any, send: Send, **options: Any) -> Any:
        """For `stream`: a text comes word by word, and any other result as one item."""
        result = await self.ainvoke(input)
        for word in words_of(result) if isinstance(result, str) else ():
            await send(word, word)
        return result


class FakeGraph(FakeAgent):
    """Without results, it gives back the state that it was given."""

    def __init__(self, *results: Any) -> None:
        super().__init__(*(results or [lambda state: state]))


@dataclass(frozen=True)
class FakeCall:
    """A `FakeModel`'s reply that calls a tool, in any framework. `name` is the one that the model sees."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


class FakeModel(FakeAgent):
    """`calls` has each prompt. A reply is a text, which it streams word by word, a `FakeCall`, or a list of those.

    It serves as a registered model under Pydantic AI, LangChain and LangGraph.
    """

    def __init__(self, *replies: Any) -> None:
        super().__init__(*(replies or [""]))

    def stream(self, prompt: Any = None) -> Iterator[str]:
        return iter(words_of(self.invoke(prompt)))

    async def astream(self, prompt: Any = None) -> AsyncIterator[str]:
        for word in words_of(await self.ainvoke(prompt)):
            yield word


def words_of(reply: Any) -> list[str]:
    """The pieces in which a fake streams a text."""
    return re.findall(r"\S+\s*|\s+", str(reply))
