"""Running Pydantic AI's sync code, such as an agent's own tools, in the current tenant's threads.

Pydantic AI sends it to AnyIO's default pool, which all tenants and the app's sync endpoints share. Its option of an
executor would override the app's own choice of one, so the function by which it reaches that pool is replaced instead.
Outside a run, the code still goes to that pool.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from agentroster.adapters import in_thread
from agentroster.integrations.pydantic_ai.private import RUN_SYNC, utils


def use_tenants_threads() -> None:
    setattr(utils, RUN_SYNC, _run_sync)


async def _run_sync(function: Callable[[], Any], *, abandon_on_cancel: bool = False) -> Any:
    if not abandon_on_cancel:
        return await in_thread(function)
    task = asyncio.create_task(in_thread(function))  # it waits for the thread, so that a timeout need not
    try:
        return await asyncio.shield(task)
    finally:
        task.cancel()
