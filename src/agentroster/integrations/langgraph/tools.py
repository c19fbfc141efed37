"""The scope's tools for LangChain models and `ToolNode`, and the gate in front of LangChain's own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, NoReturn

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langchain_core.utils.pydantic import get_fields
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.types import Command
from pydantic_core import to_json

from agentroster.components.frozen import freeze_strings, thaw
from agentroster.errors import DuplicateComponent, InvalidDefinition, TypeMismatch
from agentroster.integrations.langgraph.keys import OWNER
from agentroster.integrations.tools import invoke_native, offered_tools, permits
from agentroster.providers.arguments import check_type
from agentroster.registry.registry import Registry


async def scoped_tools(
    registry: Registry, names: Iterable[str] | None = None, *, native: Iterable[BaseTool] = ()
) -> list[BaseTool]:
    """For `model.bind_tools`: those of `names` that the current scope has, and those of `native` that it permits."""
    check_type("registry", registry, Registry)
    tools: dict[str, BaseTool] = {
        name: _Registered(
            name=name,
            description=tool.description or "",
            args_schema={"properties": {}, **thaw(tool.schema)},
            registry=registry,
            ref=tool.ref,
        )
        for name, tool in (await offered_tools(registry, names)).items()
    }
    for own in _listed(native):
        check_type("each tool in native", own, BaseTool)
        if own.name in tools:
            raise DuplicateComponent(f"a LangChain tool and a registered one are both offered as {own.name!r}")
        if own.ref in registry.tools if isinstance(own, _Registered) else permits(registry, own.name):
            tools[own.name] = own if isinstance(own, _Gated) else _Native.around(own, registry)
    return list(tools.values())


def _listed(native: Iterable[BaseTool]) -> list[BaseTool]:
    if isinstance(native, BaseTool | str) or not isinstance(native, Iterable):  # a tool iterates over its fields
        raise InvalidDefinition(f"native is a list of tools, not a {type(native).__name__}")
    return list(native)


class _Gated(BaseTool):
    """It holds no instance, so each call is made in the scope that is current then."""

    registry: Registry

    def _run(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeMismatch(f"the tool {self.name!r} passes the registry's gate, which is async: use ainvoke")

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if not (isinstance(input, dict) and input.get("type") == "tool_call"):
            return await self._call(input, None, config)
        result = await self._call(input["args"], input, config)
        parts = result if isinstance(result, list) and result else [result]
        if all(isinstance(part, ToolMessage | Command) for part in parts):
            return result
        text = result if isinstance(result, str) else to_json(result, fallback=str).decode()
        return ToolMessage(text, name=self.name, tool_call_id=input["id"])

    async def _call(self, arguments: Any, call: dict[str, Any] | None, config: RunnableConfig | None) -> Any:
        raise NotImplementedError


class _Registered(_Gated):
    ref: str

    async def _call(self, arguments: Any, call: dict[str, Any] | None, config: RunnableConfig | None) -> Any:
        return await self.registry.tools.invoke(self.ref, arguments)


class _Native(_Gated):
    tool: BaseTool
    injected: frozenset[str]

    @classmethod
    def around(cls, tool: BaseTool, registry: Registry) -> _Native:
        shown, injected = tool.tool_call_schema, set()
        if not isinstance(shown, dict):
            injected = set(get_fields(tool.get_input_schema())) - set(get_fields(shown))
        same = {name: getattr(tool, name) for name in ("name", "description", "return_direct", "extras")}
        schema = tool.args_schema or tool.get_input_schema()
        return cls(args_schema=schema, registry=registry, tool=tool, injected=frozenset(injected), **same)

    async def _call(self, arguments: Any, call: dict[str, Any] | None, config: RunnableConfig | None) -> Any:
        # State, store and runtime come from LangGraph and not from the model: middleware and events do not see them.
        injected = {k: v for k, v in arguments.items() if k in self.injected or isinstance(v, ToolRuntime)}

        async def run(passed: dict[str, Any]) -> Any:
            passed = {**passed, **injected}
            return await self.tool.ainvoke({**call, "args": passed} if call else passed, config)

        shown = {name: value for name, value in arguments.items() if name not in injected}
        return await invoke_native(self.registry, self.name, shown, run)


_OFFER: ContextVar[tuple[ToolNode, dict[str, BaseTool]] | None] = ContextVar("agentroster.offer", default=None)


class _GatedNode(ToolNode):
    """During a call it has only the scope's tools, so LangGraph answers for a denied one as for an unknown one."""

    def _source(self) -> tuple[Registry, Sequence[str] | None] | None:
        return (owner.registry, ()) if (owner := OWNER.get()) else None

    @property
    def tools_by_name(self) -> dict[str, BaseTool]:
        offer = _OFFER.get()
        return offer[1] if offer and offer[0] is self else super().tools_by_name

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if self._source():
            raise TypeMismatch(f"the tools of {self.name!r} pass the registry's gate, which is async: use ainvoke")
        return super().invoke(input, config, **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if (source := self._source()) is None:
            return await super().ainvoke(input, config, **kwargs)
        tools = await scoped_tools(*source, native=super().tools_by_name.values())
        token = _OFFER.set((self, {tool.name: tool for tool in tools}))
        try:
            return await super().ainvoke(input, config, **kwargs)
        finally:
            _OFFER.reset(token)


class ScopedToolNode(_GatedNode):
    """Runs what `scoped_tools` gives for the same arguments, at the time of each call. `options` are `ToolNode`'s."""

    def __init__(
        self, registry: Registry, names: Iterable[str] | None = None, *, native: Iterable[BaseTool] = (), **options: Any
    ) -> None:
        check_type("registry", registry, Registry)
        super().__init__(_listed(native), **options)
        self._offered = registry, None if names is None else freeze_strings("tools", names)

    def _source(self) -> tuple[Registry, Sequence[str] | None]:
        return self._offered


def gate(node: ToolNode) -> None:
    """Make a graph's own `ToolNode` pass the gate while an adapted graph runs it."""
    if not isinstance(node, _GatedNode):
        # In place, because no public API reads back the options that a replacement would need.
        node.__class__ = _gated_class(type(node))


@cache
def _gated_class(original: type) -> type:
    return type(original.__name__, (_GatedNode, original), {})
