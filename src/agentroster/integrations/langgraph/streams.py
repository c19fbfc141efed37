"""A graph's stream: the items that the caller asked for, the text in them, and the result that `ainvoke` would give."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, get_args

from langchain_core.messages import AIMessage, AIMessageChunk
from langgraph.types import StreamMode

from agentroster.adapters import Send, check_type
from agentroster.errors import InvalidDefinition
from agentroster.integrations.langgraph.invocation import in_invocation, running_loop
from agentroster.integrations.langgraph.private import INTERRUPTS
from agentroster.integrations.langgraph.structure import Graph, Path, path_of

_FROM_MODELS = (
    AIMessageChunk,
    AIMessage,
)  # the subclass first, as pydantic's isinstance is quick only for an exact type


class GraphStream:
    """`tool_nodes` are the paths of the nodes whose messages, such as a sub-agent's, are no part of the answer."""

    def __init__(
        self,
        tool_nodes: Collection[Path],
        /,
        stream_mode: StreamMode | Sequence[StreamMode] = "messages",
        subgraphs: bool = False,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise InvalidDefinition(f"a graph's stream takes stream_mode and subgraphs, and no {min(unknown)!r}")
        check_type("subgraphs", subgraphs, bool)
        self._names_modes = isinstance(stream_mode, list | tuple)
        self._modes: list[Any] = [*stream_mode] if self._names_modes else [stream_mode]
        if not self._modes or any(mode not in get_args(StreamMode) for mode in self._modes):
            known = ", ".join(get_args(StreamMode))
            raise InvalidDefinition(f"stream_mode is one of {known}, or a list of them, and not {stream_mode!r}")
        self._tool_nodes, self._subgraphs = tool_nodes, subgraphs
        self._source: object = None
        self._is_in_tool = False

    async def run(self, graph: Graph, input: Any, config: Any, context: Any, send: Send) -> Any:
        modes: Any = list({*self._modes, "values", "updates"})  # the result is made of the last two
        items: Any = graph.astream(input, config, context=context, stream_mode=modes, subgraphs=self._subgraphs)
        state, interrupts = None, []
        async with aclosing(items):
            async for item in items:
                *where, mode, data = item
                if not any(where):  # of the graph itself, and not of a subgraph
                    if mode == "values":
                        state = _output(graph, data)
                    elif mode == "updates" and isinstance(data, dict):
                        interrupts += data.get(INTERRUPTS, ())
                if mode in self._modes:
                    text = self._text(*data) if mode == "messages" else None
                    await send(self._shaped(where, mode, data), text)
        if interrupts:
            return {**(state if isinstance(state, dict) else {}), INTERRUPTS: interrupts}
        return state

    def _shaped(self, where: list[Any], mode: str, data: Any) -> Any:
        """As LangGraph gives it for the caller's own options."""
        if self._names_modes:
            return *where, mode, data
        return (*where, data) if self._subgraphs else data

    def _text(self, message: Any, metadata: Mapping[str, Any]) -> str | None:
        if metadata is not self._source:  # the chunks of one answer share it
            path = path_of(metadata)
            self._source, self._is_in_tool = metadata, any(path[: len(node)] == node for node in self._tool_nodes)
        if self._is_in_tool or not isinstance(message, _FROM_MODELS):
            return None
        return message.content if isinstance(message.content, str) else str(message.text)


def _output(graph: Graph, state: Any) -> Any:
    """A stream shows the whole state, and the result only what the output schema has."""
    if isinstance(graph.output_channels, str) or not isinstance(state, dict):
        return state
    return {key: state[key] for key in graph.output_channels if key in state} or None


def without_waking_the_loop(init: Any, streamer: Any, /, *args: Any, **kwargs: Any) -> None:
    """Stands in for the making of LangGraph's handler of messages.

    That queues each piece as another thread would, which takes two system calls. Most come from the loop's own.
    """
    init(streamer, *args, **kwargs)
    put, loop = streamer.stream, running_loop()
    if loop and in_invocation() and isinstance(put, partial) and put.func == loop.call_soon_threadsafe:
        streamer.stream = partial(_call_soon, loop, *put.args)


def _call_soon(loop: asyncio.AbstractEventLoop, put: Callable[[Any], None], item: Any) -> None:
    if running_loop() is loop:
        loop.call_soon(put, item)
    else:
        loop.call_soon_threadsafe(put, item)
