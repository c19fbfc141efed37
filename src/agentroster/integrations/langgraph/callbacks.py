"""LangChain's async callbacks, with less work for the adapter's own handlers, which are sync and never wait.

For each event, and so for each token, LangChain inspects every handler and gathers those that are not inline, even if
there are none. It also reports the end of each step in a task of its own, so that no cancellation cuts a handler short.
"""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.callbacks.manager import AsyncRunManager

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
