"""All that the adapter uses of LangGraph and LangChain beyond their public API. A test names each of these."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from langchain_core.callbacks.manager import _ahandle_event_for_handler
from langchain_core.language_models import BaseLanguageModel, chat_models
from langchain_core.messages import ToolCall
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langgraph._internal._runnable import RunnableCallable
from langgraph.prebuilt import ToolNode
from langgraph.pregel._loop import PregelLoop
from langgraph.pregel._messages import StreamMessagesHandler

FunctionStep = RunnableCallable
"""What LangGraph makes of a function. For a sync one, its `afunc` is a partial of LangChain's `run_in_executor`."""

MessageStreamer = StreamMessagesHandler
"""The callback handler behind `stream_mode="messages"`. Its methods are sync and inline, and put items to `stream`."""

call_handler = _ahandle_event_for_handler
"""Gives one event to one callback handler, and deals with what that raises."""

GraphLoop, TAKE_INPUT = PregelLoop, "_first"
"""One run of a graph, and its method that adds the input to the `checkpoint_pending_writes` that it has loaded."""

CACHE_KEY = "__pregel_cache"
"""The key in `configurable` under which a graph hands its cache down to the graphs that its nodes call."""

CHECKPOINTER_KEY, SCRATCHPAD_KEY, SEND_KEY = "__pregel_checkpointer", "__pregel_scratchpad", "__pregel_send"
"""The keys under which a task has its graph's checkpointer, the answers to its interrupts, and its way to write."""

INTERRUPTS, ANSWERS = "__interrupt__", "__resume__"
"""The key of the interrupts in a result, and the channel in which a task's answers are saved."""

NO_TASK = "00000000-0000-0000-0000-000000000000"
"""The task under which an answer is saved that names no interrupt."""

REFUSE_UNKNOWN = "_validate_tool_call"
"""The method by which a `ToolNode` answers a call of a tool that it does not have."""

RUN_ONE_CALL = "_arun_one"
"""The method by which a `ToolNode` runs one call, with its middleware and error handlers."""

EVENT_STREAM, ASYNC_EVENT_STREAM = "_iter_v2_events", "_aiter_v2_events"
"""The methods of a chat model that send the request of `stream_events(version="v3")`."""

FORMAT_TOOL = "convert_to_openai_function"
"""The function by which every `bind_tools` converts a tool's schema, through `convert_to_openai_tool`."""

FIND_INJECTED = "_get_all_injected_args"
"""The function by which a `ToolNode` reads the signature of a tool that it was not made with, at each call."""

READ_SIGNATURE = "_signature_parameters"
"""The function by which a chat model reads the signature of one of its own methods, for each request."""

OPEN_RESPONSE = "_acreate"
"""The method of `ChatAnthropic` that gives the HTTP response of a request, which its stream never closes."""

OPENAI_MODULE, OPENAI_CONVERSION = "langchain_openai.chat_models.base", "BaseChatOpenAI._create_chat_result"
"""The module of `ChatOpenAI`, and the method by which it turns a parsed answer into messages, in a thread."""


def is_only_sync(tool: BaseTool) -> bool:
    """Whether LangChain would run it in the event loop's default pool of threads."""
    if type(tool).ainvoke in (StructuredTool.ainvoke, Tool.ainvoke):
        return getattr(tool, "coroutine", None) is None
    return all(getattr(type(tool), name) is getattr(BaseTool, name) for name in ("ainvoke", "arun", "_arun"))


def model_params(model: BaseLanguageModel[Any], options: Mapping[str, Any]) -> tuple[str | None, str | None, Any]:
    """The provider, the model's name and the cap on output, for a request with these options."""
    params = model._get_ls_params(**options)
    return params.get("ls_provider"), params.get("ls_model_name"), params.get("ls_max_tokens")


def chunks_so_far() -> list[Any]:
    """From inside `on_llm_new_token`, the very list in which the chat model that calls it collects its answer.

    That is a local variable of the four methods that read a stream. A model that streams in any other way gives none.
    """
    frame = inspect.currentframe()
    while frame and frame.f_globals is not vars(chat_models):
        frame = frame.f_back
    chunks = frame and frame.f_locals.get("chunks")
    return chunks if isinstance(chunks, list) else []


def calls_in(node: ToolNode, input: Any) -> list[ToolCall]:
    """The model's calls that the node runs for this input."""
    return node._parse_input(input)[0]


class SavedAnswers:
    """The list of answers that LangGraph keeps for a paused task. Each `interrupt()` takes the next place in it."""

    def __init__(self, configurable: Mapping[str, Any]) -> None:
        self._scratchpad, self._write = configurable[SCRATCHPAD_KEY], configurable[SEND_KEY]

    @classmethod
    def of_this_task(cls) -> SavedAnswers | None:
        """There is none outside a graph that has a checkpointer."""
        configurable = (var_child_runnable_config.get() or {}).get("configurable", {})
        return cls(configurable) if configurable.get(CHECKPOINTER_KEY) and SCRATCHPAD_KEY in configurable else None

    def all(self) -> list[Any]:
        return list(self._scratchpad.resume)

    def skip_past(self, place: int) -> None:
        """Have the next `interrupt()` take the answer after this one, and keep all up to here if the task pauses."""
        while self._scratchpad.interrupt_counter() < place:
            pass
        self._write([(ANSWERS, self._scratchpad.resume[: place + 1])])

    def add(self, value: Any) -> None:
        """Save a value as if it were the answer to one more interrupt."""
        self._scratchpad.resume.append(value)
        self.skip_past(len(self._scratchpad.resume) - 1)

    def drop_unclaimed(self) -> None:
        """Drop an answer that names no interrupt, which the next `interrupt()` would take."""
        self._scratchpad.get_null_resume(True)
