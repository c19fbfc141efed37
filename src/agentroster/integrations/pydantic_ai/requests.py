"""A span for each request to a model, with its deltas, usage and cost."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from typing import Any, cast

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, ModelResponse, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings, merge_model_settings

from agentroster.integrations.pydantic_ai.models import Choice
from agentroster.registry.redaction import redaction_for
from agentroster.registry.registry import Registry
from agentroster.registry.spans import SpanBlock
from agentroster.scopes.position import whereabouts

_UNITS = ("cache_read_tokens", "cache_write_tokens", "input_audio_tokens", "output_audio_tokens")


class Reported(WrapperModel):
    def __init__(self, registry: Registry, choice: Choice) -> None:
        super().__init__(choice.model)
        self._registry, self._choice = registry, choice

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        request = messages, self._with_defaults(model_settings), model_request_parameters
        async with self._span(messages) as span:
            if self._registry._reporter.bus.heard["model.delta"] and _streams(self.wrapped):
                async with self.wrapped.request_stream(*request) as stream:
                    await self._report_deltas(stream)
                response = stream.get()
            else:
                response = await self.wrapped.request(*request)
            self._account(span, response)
        return response

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        request = messages, self._with_defaults(model_settings), model_request_parameters, run_context
        async with self._span(messages) as span:
            async with self.wrapped.request_stream(*request) as stream:
                yield stream
            self._account(span, stream.get())

    async def _report_deltas(self, stream: StreamedResponse) -> None:
        """Text that may be the start of a credential waits for the next chunk, so that redaction sees it whole."""
        scope, held = whereabouts(self._registry._app, self._registry._bound), ""
        secrets = redaction_for(scope, scope.last_table()).secrets
        async for event in stream:
            held += _text_of(event) or ""
            if held and not any(_ends_inside(held, secret) for secret in secrets):
                await self._registry.aemit("model.delta", self._choice.id, {"delta": held})
                held = ""
        if held:
            await self._registry.aemit("model.delta", self._choice.id, {"delta": held})

    def _with_defaults(self, settings: ModelSettings | None) -> ModelSettings | None:
        return merge_model_settings(cast("ModelSettings | None", self._choice.defaults), settings)

    def _span(self, messages: list[ModelMessage]) -> SpanBlock:
        choice = self._choice
        about = {"provider": choice.provider, "model_id": choice.model_id, "resolved_model": choice.record}
        return self._registry.span(choice.id, {"input": messages, **about})

    def _account(self, span: SpanBlock, response: ModelResponse) -> None:
        choice, counted = self._choice, response.usage
        usage: dict[str, Any] = {"input_tokens": counted.input_tokens, "output_tokens": counted.output_tokens}
        usage |= {unit: count for unit in _UNITS if (count := getattr(counted, unit))}
        # A server that reports no usage has not served for free.
        cost = self._registry.catalog.cost(choice.provider, choice.model_id, **usage) if any(usage.values()) else None
        span.payload.update(output=response.text, usage=usage, cost=cost, resolved_model=choice.record)


def _ends_inside(text: str, secret: str) -> bool:
    return any(text.endswith(secret[:size]) for size in range(1, min(len(secret), len(text) + 1)))


def _streams(model: Model) -> bool:
    if isinstance(model, WrapperModel):
        return _streams(model.wrapped)
    if isinstance(model, FunctionModel):
        return model.stream_function is not None
    return type(model).request_stream is not Model.request_stream


def _text_of(event: object) -> str | None:
    if isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
        return event.part.content
    if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
        return event.delta.content_delta
    return None
