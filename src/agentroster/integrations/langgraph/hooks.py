"""The methods of LangChain and LangGraph that the adapter wraps, once, when it is imported.

A node may call any model or tool, so there is no instance to wrap. Callbacks would reach them all, but are told neither
which model object is asked nor allowed to change a tool's call, and they cannot wait for middleware in sync code.
Outside an adapted graph, each wrapper calls the original and changes nothing, but for the registry's own approvals.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any
from weakref import WeakSet

from langchain_core.caches import BaseCache
from langchain_core.callbacks import AsyncCallbackManager, CallbackManager, manager
from langchain_core.embeddings import Embeddings
from langchain_core.language_models import BaseChatModel, BaseLLM
from langchain_core.tools import BaseTool
from langchain_core.utils import function_calling
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt import ToolNode, tool_node

from agentroster.adapters import declare_pauses, read_pauses_with
from agentroster.adapters.pools import carry_runs_into_pools
from agentroster.integrations.langgraph import (
    answers,
    approvals,
    callbacks,
    config,
    embeddings,
    models,
    native,
    private,
    requests,
    streams,
    threads,
    tools,
)

_MODEL_METHODS: dict[str, Callable[..., Any]] = {
    "generate": requests.gated_generate,
    "agenerate": requests.gated_agenerate,
    "stream": requests.gated_stream,
    "astream": requests.gated_astream,
}

HOOKS: dict[Any, dict[str, Callable[..., Any]]] = {
    BaseLLM: _MODEL_METHODS,
    BaseChatModel: {
        **_MODEL_METHODS,
        private.EVENT_STREAM: requests.gated_events,
        private.ASYNC_EVENT_STREAM: requests.gated_events,
    },
    BaseTool: {"run": native.gated_run, "arun": native.gated_arun},
    ToolNode: {
        "invoke": tools.gated_node_invoke,
        "ainvoke": tools.gated_node_ainvoke,
        private.RUN_ONE_CALL: approvals.one_call,
        private.REFUSE_UNKNOWN: tools.reporting_unknown,
        "tools_by_name": tools.offered_by_name,
    },
    private.GraphLoop: {private.TAKE_INPUT: approvals.taking_input},
    private.FunctionStep: {"ainvoke": threads.with_tenants_threads},
    private.MessageStreamer: {"__init__": streams.without_waking_the_loop},
    function_calling: {private.FORMAT_TOOL: tools.formatted_once},
    tool_node: {private.FIND_INJECTED: tools.injected_once},
    CallbackManager: {"configure": config.configure_without_secrets},
    AsyncCallbackManager: {"configure": config.configure_without_secrets},
    manager: {"ahandle_event": callbacks.dispatched},
    manager.AsyncCallbackManagerForChainRun: {"on_chain_end": callbacks.shielded_if_it_may_wait},
    manager.AsyncCallbackManagerForLLMRun: {"on_llm_end": callbacks.shielded_if_it_may_wait},
}
"""Each hook is called with the original function, and then with that function's arguments."""

FAMILY_HOOKS: dict[type, dict[str, Callable[..., Any]]] = {
    BaseCache: dict.fromkeys(("lookup", "alookup", "update", "aupdate"), answers.for_the_caller),
    Embeddings: {
        **dict.fromkeys(("embed_documents", "embed_query"), embeddings.gated_embed),
        **dict.fromkeys(("aembed_documents", "aembed_query"), embeddings.gated_aembed),
    },
    BaseChatModel: {private.OPEN_RESPONSE: requests.closed_with_the_request},
}
"""For methods that each subclass writes itself. They are wrapped in every subclass, also in those defined later."""

MODULE_HOOKS: dict[str, dict[str, Callable[..., Any]]] = {
    BaseChatModel.__module__: {private.READ_SIGNATURE: models.signature_once},
    private.OPENAI_MODULE: {"run_in_executor": threads.converting_on_the_loop},
}
"""For a module that defines a class of those families, if it is ever imported and has the name. They only save time."""

_WRAPPERS: WeakSet[Callable[..., Any]] = WeakSet()


def install() -> None:
    declare_pauses(GraphInterrupt)
    read_pauses_with(approvals.read_pause)
    carry_runs_into_pools()
    for holder, hooks in HOOKS.items():
        for name, hook in hooks.items():
            wrap(holder, name, hook)
    for base, hooks in FAMILY_HOOKS.items():
        _wrap_family(base, hooks)
        _wrap_later_subclasses(base, hooks)


def wrap(holder: Any, name: str, hook: Callable[..., Any]) -> None:
    setattr(holder, name, _wrapped(inspect.getattr_static(holder, name), hook))


def _wrap_family(cls: Any, hooks: dict[str, Callable[..., Any]]) -> None:
    _wrap_once(cls, hooks)
    _wrap_once(sys.modules.get(cls.__module__), MODULE_HOOKS.get(cls.__module__, {}))
    for subclass in cls.__subclasses__():
        _wrap_family(subclass, hooks)


def _wrap_once(holder: Any, hooks: dict[str, Callable[..., Any]]) -> None:
    for name, hook in hooks.items():
        function = inspect.getattr_static(holder, name, None)
        if inspect.isfunction(function) and function not in _WRAPPERS:  # its own, or that of a mixin
            setattr(holder, name, wrapper := _wrapped(function, hook))
            _WRAPPERS.add(wrapper)


def _wrap_later_subclasses(base: Any, hooks: dict[str, Callable[..., Any]]) -> None:
    own = vars(base).get("__init_subclass__")

    def init_subclass(cls: type, /, **options: Any) -> None:
        original = own.__get__(None, cls) if own else super(base, cls).__init_subclass__
        original(**options)
        _wrap_family(cls, hooks)

    base.__init_subclass__ = classmethod(init_subclass)


def _wrapped(original: Any, hook: Callable[..., Any]) -> Any:
    if isinstance(original, property):
        return property(partial(hook, original.fget), doc=original.__doc__)
    if isinstance(original, classmethod):
        return classmethod(_wrapped(original.__func__, hook))

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        return await hook(original, *args, **kwargs)

    def calling(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return wraps(original)(awaiting if inspect.iscoroutinefunction(original) else calling)
