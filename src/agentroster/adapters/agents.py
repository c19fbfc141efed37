"""The shortest way to an adapter: one function that runs the framework's agent, given a `Turn`."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, Unpack

from dependency_injector import providers

from agentroster._gate.model_calls import ModelCall
from agentroster._gate.streams import Send
from agentroster._providers.sources import Component
from agentroster._registry.registry import Registry
from agentroster._values.descriptors import AgentOptions, ComponentDescriptor
from agentroster._values.frozen import freeze_strings
from agentroster.adapters.models import ModelGate, current_model_call
from agentroster.adapters.tools import OfferedTool, call_tool, invoke_native, offered_tools, parse_names, permits
from agentroster.errors import RegistryError, ToolFailed

T = TypeVar("T")
_OwnTool = Callable[[Any, str], Awaitable[Any]]


class Turn:
    """One invocation of an agent that `agent_source` made."""

    def __init__(self, registry: Registry, agent: ComponentDescriptor, send: Send | None) -> None:
        self.registry = registry
        self.gate = ModelGate(registry, agent.metadata.model_policy)
        self.streamed = send is not None
        self._names, self._send = agent.metadata.tools, send
        self._pieces = 0

    async def tools(self) -> dict[str, OfferedTool]:
        """Those of the agent's `tools=` that the scope has, by the name to show the model."""
        return await offered_tools(self.registry, self._names)

    async def call_tool(self, ref: str, arguments: Mapping[str, Any] | str) -> Any:
        """What to tell the model: the tool's result, or why its arguments were invalid or it raised `ToolFailed`.

        `arguments` may be the JSON text that the model wrote.
        """
        try:
            return await call_tool(self.registry, ref, _parsed(arguments))
        except ToolFailed as error:
            return str(error)

    def permits(self, name: str) -> bool:
        """Whether the scope's `allow` and `deny` lists let one of the framework's own tools through."""
        return permits(self.registry, name)

    def gated(self, name: str, call: _OwnTool) -> _OwnTool:
        """One of the framework's own tools behind the gate. Both take a context, and the arguments as JSON text."""

        async def through_gate(context: Any, arguments: str) -> Any:
            try:
                return await invoke_native(
                    self.registry, name, _parsed(arguments), lambda passed: call(context, json.dumps(passed))
                )
            except ToolFailed as error:
                return str(error)

        return through_gate

    async def ask(
        self,
        request: Callable[[ModelCall], Awaitable[T]],
        native: Any,
        fall_back_on: type[Exception] | tuple[type[Exception], ...],
        **about: Any,
    ) -> T:
        """Have `request` send to `call.choice.model`, inside the gate. `about` is for `ModelGate.request`.

        What it returns is the call's response and output.
        After an error in `fall_back_on` the next allowed model is asked, unless text has already been streamed.
        """
        choice, before = await self.gate.choose(), self._pieces
        while True:
            try:
                async with self.gate.request(choice, native, streamed=self.streamed, **about) as call:
                    call.report(response=(answer := await request(call)), output=answer)
                return answer
            except fall_back_on:
                if self._pieces != before or (following := await self.gate.fall_back()) is None:
                    raise
                choice = following

    async def send(self, item: Any, text: str | None = None) -> None:
        """Hand an item to the stream's reader. Inside `ask`, its text is also the request's delta."""
        if text:
            self._pieces += 1
            if call := current_model_call():
                await call.adelta(text)
        if self._send:
            await self._send(item, text)


def _parsed(arguments: Mapping[str, Any] | str) -> dict[str, Any]:
    if not isinstance(arguments, str):
        return dict(arguments)
    try:
        parsed = json.loads(arguments or "{}")
    except ValueError as error:
        raise ToolFailed(f"Invalid arguments. They are not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ToolFailed("Invalid arguments. They must be a JSON object")
    return parsed


@dataclass(frozen=True)
class _Agent:
    run: Callable[[Turn, Any], Awaitable[Any]]
    registry: Registry
    descriptor: ComponentDescriptor

    async def ainvoke(self, input: Any = None) -> Any:
        return await self.stream_to(input, None)

    async def stream_to(self, input: Any, send: Send | None) -> Any:
        turn = Turn(self.registry, self.descriptor, send)
        try:
            with turn.gate.as_parent():
                return await self.run(turn, input)
        except Exception as error:
            if isinstance(error, RegistryError) or not isinstance(error.__cause__, RegistryError):
                raise
            wrapped = error.__cause__
        raise wrapped  # a framework may wrap a tool's error, and a caller must still see which limit it has met


def agent_source(run: Callable[[Turn, Any], Awaitable[Any]], **options: Unpack[AgentOptions]) -> Component[Any]:
    """A source for `agents`, which calls `run(turn, input)` whether it is invoked or streamed.

    Among the `options`, `tools` names the registry's tools for `turn.tools`, and `model_policy` is for `turn.ask`.
    """
    names = freeze_strings("tools", options.get("tools", ()))
    parse_names(names)

    def bind(registry: Registry, descriptor: ComponentDescriptor) -> _Agent:
        return _Agent(run, registry, descriptor)

    options["tools"] = options["offers"] = names
    return Component(providers.Factory(bind), **options)
