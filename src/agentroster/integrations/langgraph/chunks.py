"""Adding a streamed answer's chunks up as they come. LangChain would keep each, at 2.4 kB, until the answer ends.

It adds them from left to right, so putting the sum of the first ones in their place gives the same answer. No chunk is
changed, since a callback or the stream's reader may still hold it.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any
from uuid import UUID

from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk

from agentroster.integrations.langgraph.private import chunks_so_far

_CHUNKS_AT_ONCE = 32
_CHARACTERS_FOR_A_CHUNK = 128
"""Each sum parses its tool calls' arguments again, so the next waits one more chunk for each so many characters."""


class ChunkAdder:
    """For one request, which has an answer for each prompt of a batch."""

    def __init__(self) -> None:
        self._waits: dict[UUID | None, int] = {}

    def hear(self, answer: UUID | None) -> None:
        """Call it for each chunk, from an inline callback."""
        wait = self._waits.get(answer, _CHUNKS_AT_ONCE) - 1
        if wait == 0:
            wait = _CHUNKS_AT_ONCE + _add_up(chunks_so_far()) // _CHARACTERS_FOR_A_CHUNK
        self._waits[answer] = wait


def _add_up(chunks: list[Any]) -> int:
    """Leaves their sum in the list, and gives the length of the arguments in it."""
    if len(chunks) > 1 and all(map(_can_be_added_early, chunks)):
        with suppress(TypeError, ValueError):  # LangChain raises it again at the end, after the reader has had the rest
            chunks[:] = [chunks[0] + chunks[1:]]
            return sum(len(call["args"] or "") for call in chunks[0].message.tool_call_chunks)
    return 0


def _can_be_added_early(chunk: Any) -> bool:
    """A subclass may add in a way of its own, and a sum with a last chunk takes its tool calls for complete."""
    if type(chunk) is not ChatGenerationChunk or type(chunk.message) is not AIMessageChunk:
        return False
    return chunk.message.chunk_position is None
