"""Sync nodes, routers and tasks, in the tenant's threads. LangGraph would use the one pool of the event loop."""

from __future__ import annotations

import asyncio
from functools import partial, update_wrapper
from typing import Any

from langchain_core.runnables.config import run_in_executor
from langgraph.prebuilt import tools_condition

from agentroster.adapters import in_thread
from agentroster.integrations.langgraph.invocation import in_invocation
from agentroster.integrations.langgraph.private import OPENAI_CONVERSION


async def in_tenants_thread(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As in LangChain's own pool, a caller who is cancelled does not wait for the thread."""
    call = asyncio.create_task(in_thread(function, *args, **kwargs))
    try:
        return await asyncio.shield(call)
    finally:
        call.cancel()


class _InTenantsThread(partial[Any]):
    """Still a partial of `run_in_executor`, since that is how LangGraph knows a sync function."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not in_invocation():
            return super().__call__(*args, **kwargs)
        _, function = self.args
        if function is tools_condition:  # LangGraph's own router never blocks
            return _at_once(function, *args, **kwargs)
        return in_tenants_thread(function, *args, **kwargs)


async def _at_once(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def converting_on_the_loop(run: Any, executor: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `ChatOpenAI`'s way to the pool. An answer need not queue there, as converting it never blocks."""
    if in_invocation() and getattr(function, "__qualname__", None) == OPENAI_CONVERSION:
        return _at_once(function, *args, **kwargs)
    return run(executor, function, *args, **kwargs)


def with_tenants_threads(run: Any, step: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `ainvoke` of what LangGraph makes of a function."""
    if type(step.afunc) is partial and step.afunc.func is run_in_executor and in_invocation():
        step.afunc = update_wrapper(_InTenantsThread(run_in_executor, *step.afunc.args), step.afunc)
    return run(step, *args, **kwargs)
