"""All that the adapter uses of LangGraph and LangChain beyond their public API. A test names each of these."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from langchain_core.language_models import BaseLanguageModel
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langgraph._internal._runnable import RunnableCallable

FunctionStep = RunnableCallable
"""What LangGraph makes of a function. For a sync one, its `afunc` is a partial of LangChain's `run_in_executor`."""

CACHE_KEY = "__pregel_cache"
"""The key in `configurable` under which a graph hands its cache down to the graphs that its nodes call."""

EVENT_STREAM, ASYNC_EVENT_STREAM = "_iter_v2_events", "_aiter_v2_events"
"""The methods of a chat model that send the request of `stream_events(version="v3")`."""

FORMAT_TOOL = "_format_tool_to_openai_function"
"""The function by which every `bind_tools` converts a tool's schema."""

FIND_INJECTED = "_get_all_injected_args"
"""The function by which a `ToolNode` reads the signature of a tool that it was not made with, at each call."""

OPEN_RESPONSE = "_acreate"
"""The method of `ChatAnthropic` that gives the HTTP response of a request, which its stream never closes."""


def is_only_sync(tool: BaseTool) -> bool:
    """Whether LangChain would run it in the event loop's default pool of threads."""
    if type(tool).ainvoke in (StructuredTool.ainvoke, Tool.ainvoke):
        return getattr(tool, "coroutine", None) is None
    return all(getattr(type(tool), name) is getattr(BaseTool, name) for name in ("ainvoke", "arun", "_arun"))


def model_params(model: BaseLanguageModel[Any], options: Mapping[str, Any]) -> tuple[str | None, str | None, Any]:
    """The provider, the model's name and the cap on output, for a request with these options."""
    params = model._get_ls_params(**options)
    return params.get("ls_provider"), params.get("ls_model_name"), params.get("ls_max_tokens")


class WithoutInjectedArguments:
    """For a tool that is made for one call. LangChain would read each instance's signatures to find that out."""

    @property
    def _injected_args_keys(self) -> frozenset[str]:
        return frozenset()
