"""All that the adapter uses of Pydantic AI's private API. A test checks that each is still there, and still used.

Beside these, `InRun` overrides the property `_has_prepare_model_request`.
"""

from __future__ import annotations

from typing import Any

from pydantic_ai import Agent, RunContext
from pydantic_ai import _utils as utils
from pydantic_ai._utils import strip_markdown_fences
from pydantic_ai.agent import _RunModelResources as RunModels
from pydantic_ai.models import Model
from pydantic_ai.providers import Provider

EVENT_ITERATOR = "_get_event_iterator"
"""The method of a `StreamedResponse` that each model implements, and that gives the stream's events."""

RAW_TEXT = "_raw_text_deltas"
"""The list in which a stream of OpenAI's chat API keeps its text a second time. It only ever reads it joined."""

PREPARE_MODEL, RUN_BATCHES = "_prepare_model", "_run_batches"
"""The functions of `pydantic_ai.direct` that its single requests and its batches go through."""

REWRITE_TOOL = "_customize_tool_def"
"""The function of `pydantic_ai.models` that puts a tool's schema into a provider's dialect."""

RESOLVE_LAYERS = "_resolve_capability_layers"
"""The method by which an `Agent` calls `for_run` on its own capability and the run's, each in a task if several."""

RUN_SYNC = "run_sync"
"""The name in `utils` by which sync code reaches AnyIO's threads."""


def approver_of(ctx: RunContext[Any]) -> str | None:
    """What `DeferredToolResults.answered_by` has for the tool call."""
    return ctx._answered_by


def has_model_override(agent: Agent[Any, Any]) -> bool:
    """Whether this code is inside the agent's `override(model=...)`."""
    return agent._override_model.get() is not None


def provider_of(model: Model) -> Provider[Any] | None:
    """The provider that owns the model's client. Cloudflare's models put one of their own in front of it."""
    provider = model.provider
    while isinstance(inner := getattr(provider, "_provider", None), Provider):
        provider = inner
    return provider


def keep_open_for_run(run: RunModels, model: Model) -> None:
    """Until the run has left each model that it enters from now on."""
    assert run._stack is not None
    run._stack.enter_context(keeping_open(model))


class keeping_open:
    """For a request, so that no other run that ends meanwhile closes the client of the model's provider.

    A provider closes it when the last who has entered leaves, as the run that made it does. This counts as having
    entered, and replaces a closed client as that would. But it never closes one, since the provider may be shared.
    """

    __slots__ = ("_provider",)

    def __init__(self, model: Model) -> None:
        self._provider = provider_of(model)

    def __enter__(self) -> None:
        if self._provider is not None:
            self._provider._refresh_http_client()
            self._provider._entered_count += 1

    def __exit__(self, *details: object) -> None:
        if self._provider is not None:
            self._provider._entered_count -= 1


__all__ = [
    "EVENT_ITERATOR",
    "PREPARE_MODEL",
    "RAW_TEXT",
    "RESOLVE_LAYERS",
    "REWRITE_TOOL",
    "RUN_BATCHES",
    "RUN_SYNC",
    "RunModels",
    "approver_of",
    "has_model_override",
    "keep_open_for_run",
    "keeping_open",
    "provider_of",
    "strip_markdown_fences",
    "utils",
]
