"""Requests for embeddings. LangChain reports no usage for them, so each is a model's span that has no cost."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langchain_core.embeddings import Embeddings

from agentroster.integrations.langgraph.invocation import current_invocation, setting

_IS_REPORTED: ContextVar[bool] = ContextVar("agentroster.langgraph.embedding", default=False)
"""One method may call another, and one `Embeddings` may wrap another."""


def reported_embed(embed: Any, model: Embeddings, /, *args: Any, **kwargs: Any) -> Any:
    with _reported():
        return embed(model, *args, **kwargs)


async def reported_aembed(embed: Any, model: Embeddings, /, *args: Any, **kwargs: Any) -> Any:
    with _reported():
        return await embed(model, *args, **kwargs)


@contextmanager
def _reported() -> Iterator[None]:
    if _IS_REPORTED.get() or (invocation := current_invocation()) is None:
        yield
        return
    with invocation.registry.span("model:embeddings"), setting(_IS_REPORTED, True):
        yield
