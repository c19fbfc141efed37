"""Taking the run along into a `ThreadPoolExecutor`, whose jobs would otherwise call models and tools past the gate.

In the worker, nothing tells such a call from one that belongs to no run. Only the moment of `submit` does.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import cache, partial, wraps
from typing import Any

from agentroster.adapters.models import in_gated_agent


@cache
def carry_runs_into_pools() -> None:
    """From now on, a job that a gated agent submits is in the agent's run, as a task that it starts would be.

    The job gets only the registry's own context variables, so a framework's callbacks hear no more than before. Jobs
    that other code submits are left alone.
    """
    original: Callable[..., Future[Any]] = ThreadPoolExecutor.submit

    @wraps(original)
    def submit(pool: ThreadPoolExecutor, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        # An `InterpreterPoolExecutor` pickles its jobs, and shares no object with them.
        if not in_gated_agent() or type(pool).__module__ == "concurrent.futures.interpreter":
            return original(pool, fn, *args, **kwargs)
        carried = {variable: value for variable, value in copy_context().items() if _is_own(variable)}
        return original(pool, _run_with, carried, partial(fn, *args, **kwargs))

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign,assignment]


def _is_own(variable: ContextVar[Any]) -> bool:
    return variable.name.startswith("agentroster.")


def _run_with(carried: dict[ContextVar[Any], Any], job: Callable[[], Any]) -> Any:
    context = copy_context()  # so that the worker keeps nothing for its next job
    for variable, value in carried.items():
        context.run(variable.set, value)
    return context.run(job)
