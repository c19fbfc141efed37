"""The estimate for a stream that breaks off counts the thoughts that had arrived, wherever a provider puts them."""

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk

from agentroster.integrations.langgraph import adapt
from tests.integrations.lang import graph_of, listen

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

THOUGHT = "hmm " * 100
SUMMARY = {"type": "reasoning", "summary": [{"type": "summary_text", "text": THOUGHT}]}


class BreakingOff(BaseChatModel):
    chunk: AIMessageChunk

    @property
    def _llm_type(self):
        return "breaking-off"

    def _generate(self, *args, **kwargs):
        raise NotImplementedError

    async def _astream(self, *args, **kwargs):
        yield ChatGenerationChunk(message=self.chunk)
        raise ConnectionError


@pytest.mark.parametrize(
    "chunk",
    [
        AIMessageChunk([{"type": "thinking", "thinking": THOUGHT}]),
        AIMessageChunk([{"type": "reasoning", "reasoning": THOUGHT}]),
        AIMessageChunk([SUMMARY]),
        AIMessageChunk([], additional_kwargs={"reasoning": SUMMARY}),
        AIMessageChunk("", additional_kwargs={"reasoning_content": THOUGHT}),
    ],
)
async def test_they_are_output_tokens(registry, chunk):
    async def node(state):
        async for _ in BreakingOff(chunk=chunk).astream("hi"):
            pass

    failures = listen(registry, "model.failed")
    registry.graphs.register("flow", adapt(graph_of(node)))
    with pytest.raises(ConnectionError):
        await registry.graphs.invoke("flow", {"messages": []})
    assert [event.payload["usage"].get("output_tokens") for event in failures] == [100]
