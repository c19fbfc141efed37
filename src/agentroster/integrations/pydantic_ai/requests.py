"""Each request that a Pydantic AI model sends, through the gate."""

from __future__ import annotations

import copy
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.embeddings import EmbeddingResult
from pydantic_ai.messages import ModelMessage, ModelResponse, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings, merge_model_settings

from agentroster.adapters import ModelCall, ModelChoice, ModelGate, current_model_call
from agentroster.adapters.variables import setting
from agentroster.integrations.pydantic_ai.models import can_stream
from agentroster.integrations.pydantic_ai.private import EVENT_ITERATOR, RAW_TEXT, keeping_open

_PIECES_AT_ONCE = 128

_OPENING: ContextVar[ModelCall | None] = ContextVar("agentroster.pydantic_ai.opening", default=None)
"""The streamed request that its model is opening. `current_model_call` knows only those that are not streamed."""


class GatedModel(WrapperModel):
    """A `FallbackModel` sends a request for each member that it tries, so there it is the members that are gated."""

    def __init__(self, model: Model, gate: ModelGate, choice: ModelChoice) -> None:
        super().__init__(model)
        self._gate, self._choice = gate, choice
        self._with_gated_members = self._gate_members(model) if _has_members(model) else None

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        request = messages, model_settings, model_request_parameters
        if self._with_gated_members:
            return await self._with_gated_members.request(*request)
        async with self._call(*request) as call:
            with keeping_open(self.wrapped):
                _report(call, response := await self.wrapped.request(*request))
        return response

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        asked = request_context
        async with self._call(asked.messages, asked.model_settings, asked.model_request_parameters) as call:
            with keeping_open(self.wrapped):
                _report(call, response := await self.wrapped.compact_messages(asked, instructions=instructions))
        return response

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        request = messages, model_settings, model_request_parameters
        if self._with_gated_members:
            async with self._with_gated_members.request_stream(*request, run_context) as stream:
                yield stream
        elif not can_stream(self.wrapped):
            response = await self.request(*request)
            yield CompletedStreamedResponse(
                response, model_request_parameters=model_request_parameters, replay_events=True
            )
        else:
            # Not `async with call`: Pydantic AI opens a stream inside one cancel scope, and closes it inside another.
            call, opened, error = self._call(*request, streamed=True), None, None
            await call.start()
            try:
                async with AsyncExitStack() as stack:
                    stack.enter_context(keeping_open(self.wrapped))
                    with call.current(), setting(_OPENING, call):
                        opened = await stack.enter_async_context(self.wrapped.request_stream(*request, run_context))
                    # The hook that models implement. A proxy would miss what Pydantic AI sets on the stream itself.
                    vars(opened)[EVENT_ITERATOR] = partial(_tapped, call, opened, getattr(opened, EVENT_ITERATOR))
                    yield opened
            except BaseException as raised:
                error = raised
                raise
            finally:
                if opened is not None:
                    del vars(opened)[EVENT_ITERATOR]
                    _report(call, opened.get())
                await call.end(error)

    def _call(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
        *,
        streamed: bool = False,
    ) -> ModelCall:
        request = ModelRequestContext(
            model=self.wrapped, messages=messages, model_settings=settings, model_request_parameters=parameters
        )
        cap = (merge_model_settings(self.wrapped.settings, settings) or {}).get("max_tokens")
        tools = parameters.function_tools, parameters.output_tools, parameters.output_object
        return self._gate.request(
            self._choice, request, prompt=messages, tools=tools, max_output_tokens=cap, streamed=streamed
        )

    def _gate_members(self, model: Model) -> Model:
        if not _has_members(model):
            choice = self._choice
            if model.model_name != choice.model_id:
                choice = choice._replace(provider=model.system, model_id=model.model_name)
            return GatedModel(model, self._gate, choice)
        own: Any = copy.copy(model)
        if isinstance(model, FallbackModel):
            own.models = [self._gate_members(member) for member in model.models]
        else:
            own.wrapped = self._gate_members(own.wrapped)
        return own  # type: ignore[no-any-return]


def _has_members(model: Model) -> bool:
    if isinstance(model, WrapperModel):
        return _has_members(model.wrapped)
    return isinstance(model, FallbackModel)


def is_gated(parts: Iterable[Model]) -> bool:
    return GatedModel in map(type, parts)


def is_sending() -> bool:
    """Whether this code is a model's own, at work on a request that has passed the gate."""
    opening = _OPENING.get()
    return current_model_call() is not None or (opening is not None and not opening.has_ended)


async def _tapped(call: ModelCall, stream: StreamedResponse, source: Callable[[], Any]) -> AsyncIterator[Any]:
    events, numbers = source(), itertools.count(1)
    try:
        while (event := await call.wait_for(anext(events, None))) is not None:
            if text := text_of(event):
                await call.adelta(text)
            yield event
            if next(numbers) % _PIECES_AT_ONCE == 0:
                _join_pieces(stream)
    finally:
        if hasattr(events, "aclose"):
            await events.aclose()


def _join_pieces(stream: StreamedResponse) -> None:
    """The stream would keep each as a string of its own until it ends, at many times the size of its text."""
    stream.get()
    if pieces := getattr(stream, RAW_TEXT, None):
        pieces[:] = ["".join(pieces)]


def counts_of(response: ModelResponse | EmbeddingResult) -> dict[str, Any]:
    counts = {unit: count for unit, count in vars(response.usage).items() if count and type(count) in (int, float)}
    counts.pop("unmeasured_requests", None)
    return counts


def _report(call: ModelCall, response: ModelResponse) -> None:
    usage = counts_of(response)
    is_cut_off = response.state in ("incomplete", "interrupted")
    if is_cut_off or not usage:
        for part in response.parts:  # thoughts and arguments are output too
            if not isinstance(part, TextPart):
                call.count(str(getattr(part, "args", None) or getattr(part, "content", "")))
    call.report(
        {"input_tokens": 0, "output_tokens": 0, **usage},
        response=response,
        output=response.text,
        model_id=response.model_name,
        price_context=response.provider_details,
        cost=response.usage.cost,
        partial=is_cut_off,
        finish_reason=response.finish_reason,
        response_id=response.provider_response_id,
    )


def text_of(event: object) -> str | None:
    if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
        return event.delta.content_delta
    if isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
        return event.part.content
    return None
