"""Registered models as Pydantic AI models, and the models inside one."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart, UserPromptPart
from pydantic_ai.models import Model, infer_model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, FunctionModel
from pydantic_ai.models.wrapper import WrapperModel

from agentroster.adapters import ModelChoice
from agentroster.errors import TypeMismatch
from agentroster.testing.fakes import FakeCall, FakeModel, words_of


def as_model(choice: ModelChoice) -> Model:
    if isinstance(choice.model, Model | str):
        return infer_model(choice.model)
    if isinstance(choice.model, FakeModel):
        return _scripted(choice.model)
    found = type(choice.model).__name__
    raise TypeMismatch(f"{choice.id.label} is a {found}, not a Pydantic AI model or the name of one")


def parts_of(model: Model) -> Iterator[Model]:
    """The model, and all that it wraps or falls back on."""
    yield model
    if isinstance(model, WrapperModel):
        yield from parts_of(model.wrapped)
    elif isinstance(model, FallbackModel):
        for member in model.models:
            yield from parts_of(member)


def can_stream(model: Model) -> bool:
    if isinstance(model, WrapperModel):
        return can_stream(model.wrapped)
    if isinstance(model, FunctionModel):
        return model.stream_function is not None
    return type(model).request_stream is not Model.request_stream


def _scripted(fake: FakeModel) -> Model:
    async def reply(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
        prompts = [part.content for message in messages for part in message.parts if isinstance(part, UserPromptPart)]
        answer = await fake.ainvoke(prompts[-1] if prompts else None)
        return ModelResponse([_as_part(each) for each in (answer if isinstance(answer, list) else [answer])])

    async def stream(messages: list[ModelMessage], info: AgentInfo) -> AsyncIterator[Any]:
        for index, part in enumerate((await reply(messages, info)).parts):
            if isinstance(part, ToolCallPart):
                yield {index: DeltaToolCall(part.tool_name, part.args_as_json_str(), tool_call_id=part.tool_call_id)}
            elif isinstance(part, TextPart):
                for word in words_of(part.content) or [""]:
                    yield word

    return FunctionModel(reply, stream_function=stream, model_name="fake")


def _as_part(answer: Any) -> Any:
    if isinstance(answer, FakeCall):
        return ToolCallPart(answer.name, dict(answer.arguments))
    return TextPart(answer) if isinstance(answer, str) else answer
