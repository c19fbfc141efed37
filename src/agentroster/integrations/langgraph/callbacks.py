"""LangChain's async callbacks: those of a registered tool, and the way to the adapter's handlers, which never wait.

For each event, and so for each token, LangChain inspects every handler and gathers those that are not inline, even if
there are none. It also reports the end of each step in a task of its own, so that no cancellation cuts a handler short.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from langchain_core.callbacks import AsyncCallbackManager, BaseCallbackHandler
from langchain_core.callbacks.manager import AsyncRunManager
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import ensure_config, patch_config, set_config_context
from langchain_core.tools import BaseTool

from agentroster.integrations.langgraph.private import MessageStreamer, call_handler


class OwnHandler(BaseCallbackHandler):
    """Its methods are sync, and run in the task of the step that they hear of. What they raise stops that step."""

    run_inline = True
    raise_error = True


def dispatched(dispatch: Any, handlers: list[BaseCallbackHandler], /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the function that gives an event to its handlers."""
    for handler in handlers:
        if isinstance(handler, OwnHandler):
            return _in_order(dispatch, handlers, *args, **kwargs)
    return dispatch(handlers, *args, **kwargs)


async def _in_order(
    dispatch: Any, handlers: list[BaseCallbackHandler], event: str, ignore: str | None, /, *args: Any, **kwargs: Any
) -> None:
    """In LangChain's order: each inline handler in turn, and then the rest together."""
    rest = []
    for handler in tuple(handlers):
        if not handler.run_inline:
            rest.append(handler)
        elif not isinstance(handler, OwnHandler):
            await call_handler(handler, event, ignore, *args, **kwargs)
        elif not (ignore and getattr(handler, ignore)):
            getattr(handler, event)(*args, **kwargs)
    if rest:
        await dispatch(rest, event, ignore, *args, **kwargs)


def shielded_if_it_may_wait(shielded: Any, manager: AsyncRunManager, /, *args: Any, **kwargs: Any) -> Awaitable[None]:
    """Stands in for a method that reports the end of a step. What never waits cannot be cancelled halfway."""
    others = [type(each) for each in manager.handlers if not isinstance(each, OwnHandler)]
    never_waits = len(others) < len(manager.handlers) and others in ([], [MessageStreamer])
    report = shielded.__wrapped__ if never_waits else shielded
    return report(manager, *args, **kwargs)  # type: ignore[no-any-return]


async def as_tool_run(
    tool: BaseTool,
    arguments: Any,
    call_id: str | None,
    config: RunnableConfig | None,
    call: Callable[[], Coroutine[Any, Any, Any]],
    /,
    **details: Any,
) -> Any:
    """Await `call` so that callbacks and tracers hear of it as of a LangChain tool, and of what it calls in turn."""
    config = ensure_config(config)
    manager = AsyncCallbackManager.configure(
        config.get("callbacks"), None, tool.verbose, config.get("tags"), None, config.get("metadata")
    )
    run = await manager.on_tool_start(
        {"name": tool.name, "description": tool.description},
        str(arguments),
        name=config.get("run_name"),
        run_id=config.pop("run_id", None),
        inputs=dict(arguments) if isinstance(arguments, dict) else None,
        tool_call_id=call_id,
        **details,
    )
    try:
        with set_config_context(patch_config(config, callbacks=run.get_child())) as context:
            output = await asyncio.create_task(call(), context=context)
    except BaseException as error:
        await run.on_tool_error(error, tool_call_id=call_id)
        raise
    await run.on_tool_end(output, name=tool.name, **details)
    return output
