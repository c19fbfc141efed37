"""A `FakeModel` as a LangChain chat model."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any
from uuid import uuid4

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, HumanMessage
from langchain_core.messages.tool import tool_call, tool_call_chunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable

from agentroster.testing import FakeCall, FakeModel
from agentroster.testing.fakes import words_of


class FakeChatModel(BaseChatModel):
    """The fake is given the user's last message. Beside its usual replies, it may give an `AIMessage`."""

    fake: FakeModel

    @property
    def _llm_type(self) -> str:
        return "fake"

    def bind_tools(self, tools: Sequence[Any], **options: Any) -> Runnable[Any, AIMessage]:
        return self

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=_message(self.fake.invoke(_prompt(messages))))])

    async def _agenerate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=_message(await self.fake.ainvoke(_prompt(messages))))])

    def _stream(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> Iterator[ChatGenerationChunk]:
        yield from _chunks(_message(self.fake.invoke(_prompt(messages))))

    async def _astream(
        self, messages: list[BaseMessage], *args: Any, **kwargs: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        for chunk in _chunks(_message(await self.fake.ainvoke(_prompt(messages)))):
            yield chunk


def _prompt(messages: list[BaseMessage]) -> Any:
    return next((message.content for message in reversed(messages) if isinstance(message, HumanMessage)), None)


def _message(reply: Any) -> AIMessage:
    if isinstance(reply, AIMessage):
        return reply.model_copy(deep=True)  # LangChain gives it an id, and the fake may reply with it again
    parts = reply if isinstance(reply, list | tuple) else [reply]
    calls = [part for part in parts if isinstance(part, FakeCall)]
    return AIMessage(
        "".join(str(part) for part in parts if not isinstance(part, FakeCall)),
        tool_calls=[tool_call(name=call.name, args=dict(call.arguments), id=uuid4().hex) for call in calls],
    )


def _chunks(message: AIMessage) -> Iterator[ChatGenerationChunk]:
    for word in words_of(message.text):
        yield ChatGenerationChunk(message=AIMessageChunk(content=word))
    calls = [
        tool_call_chunk(name=call["name"], args=json.dumps(call["args"]), id=call["id"], index=index)
        for index, call in enumerate(message.tool_calls)
    ]
    last = AIMessageChunk(
        content="", tool_call_chunks=calls, usage_metadata=message.usage_metadata, chunk_position="last"
    )
    yield ChatGenerationChunk(message=last)
