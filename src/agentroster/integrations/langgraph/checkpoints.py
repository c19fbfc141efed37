"""A checkpointer that keeps to its owner's threads, and saves nothing of the run's config."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from functools import lru_cache
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint, CheckpointMetadata, CheckpointTuple
from langgraph.checkpoint.serde.types import ERROR

from agentroster.errors import ScopeError
from agentroster.integrations.langgraph.keys import ON_READ, Whose
from agentroster.integrations.langgraph.versions import with_versions

_Writes = Sequence[tuple[str, Any]]


class ScopedSaver(BaseCheckpointSaver[Any]):
    """What it does not pass on, such as `prune`, raises `NotImplementedError`."""

    def __init__(self, inner: BaseCheckpointSaver[Any], whose: Whose) -> None:
        self.inner: BaseCheckpointSaver[Any] = inner.inner if isinstance(inner, ScopedSaver) else inner
        self._whose = whose
        super().__init__(serde=self.inner.serde)

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> ScopedSaver:
        return ScopedSaver(self.inner.with_allowlist(extra_allowlist), self._whose)

    def get_next_version(self, current: Any, channel: None) -> Any:
        return self.inner.get_next_version(current, channel)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        saved = self.inner.get_tuple(self._keyed(config))
        return saved and self._restored(saved, config)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        saved = await self.inner.aget_tuple(self._keyed(config))
        return saved and self._restored(saved, config)

    def list(self, config: RunnableConfig | None, **options: Any) -> Iterator[CheckpointTuple]:
        for saved in self.inner.list(self._keyed(config), **options):
            yield self._restored(saved, config)

    async def alist(self, config: RunnableConfig | None, **options: Any) -> AsyncIterator[CheckpointTuple]:
        async for saved in self.inner.alist(self._keyed(config), **options):
            yield self._restored(saved, config)

    def put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata, new_versions: Any
    ) -> RunnableConfig:
        stored = self.inner.put(self._keyed(config), checkpoint, self._versioned(metadata), new_versions)
        return self._saved(stored, config, metadata)

    async def aput(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata, new_versions: Any
    ) -> RunnableConfig:
        stored = await self.inner.aput(self._keyed(config), checkpoint, self._versioned(metadata), new_versions)
        return self._saved(stored, config, metadata)

    def put_writes(self, config: RunnableConfig, writes: _Writes, task_id: str, task_path: str = "") -> None:
        path = _path_for(type(self.inner).put_writes, task_path)
        self.inner.put_writes(self._keyed(config), self._cleared(writes), task_id, **path)

    async def aput_writes(self, config: RunnableConfig, writes: _Writes, task_id: str, task_path: str = "") -> None:
        path = _path_for(type(self.inner).aput_writes, task_path)
        await self.inner.aput_writes(self._keyed(config), self._cleared(writes), task_id, **path)

    def delete_thread(self, thread_id: str) -> None:
        self.inner.delete_thread(self._key(thread_id))

    async def adelete_thread(self, thread_id: str) -> None:
        await self.inner.adelete_thread(self._key(thread_id))

    def get_delta_channel_history(self, *, config: RunnableConfig, channels: Sequence[str]) -> Any:
        return self.inner.get_delta_channel_history(config=self._keyed(config), channels=channels)

    async def aget_delta_channel_history(self, *, config: RunnableConfig, channels: Sequence[str]) -> Any:
        return await self.inner.aget_delta_channel_history(config=self._keyed(config), channels=channels)

    def get_transcript(self, *, config: RunnableConfig, ref: Any) -> Any:
        return self.inner.get_transcript(config=self._keyed(config), ref=ref)

    async def aget_transcript(self, *, config: RunnableConfig, ref: Any) -> Any:
        return await self.inner.aget_transcript(config=self._keyed(config), ref=ref)

    def _key(self, thread_id: str) -> str:
        return owner.thread_key(thread_id) if (owner := self._whose()) else thread_id

    def _keyed(self, config: RunnableConfig | None) -> Any:
        if (owner := self._whose()) is None:
            return config
        given = (config or {}).get("configurable", {})
        if given.get("thread_id") is None:
            raise ScopeError(f"{owner.graph.label} reads checkpoints by thread, and was given no thread_id")
        if vouch := ON_READ.get():
            vouch()
        # A checkpointer saves every other string in `configurable` and `metadata`, so it is shown none.
        place = {name: given[name] for name in ("checkpoint_ns", "checkpoint_id") if name in given}
        return {"configurable": {"thread_id": owner.thread_key(given["thread_id"]), **place}}

    def _unkeyed(self, stored: RunnableConfig, asked: RunnableConfig | None) -> RunnableConfig:
        if asked is None or self._whose() is None:
            return stored
        return {**stored, "configurable": {**stored["configurable"], "thread_id": asked["configurable"]["thread_id"]}}

    def _restored(self, saved: CheckpointTuple, asked: RunnableConfig | None) -> CheckpointTuple:
        parent = self._unkeyed(saved.parent_config, asked) if saved.parent_config else None
        return saved._replace(config=self._unkeyed(saved.config, asked), parent_config=parent)

    def _versioned(self, metadata: CheckpointMetadata) -> CheckpointMetadata:
        return with_versions(metadata, owner.versions) if (owner := self._whose()) else metadata

    def _cleared(self, writes: _Writes) -> _Writes:
        """A node's exception is saved as its type alone, since a client's message may quote its key."""
        if self._whose() is None:
            return writes
        return [
            (channel, type(value).__name__ if channel == ERROR and isinstance(value, BaseException) else value)
            for channel, value in writes
        ]

    def _saved(self, stored: RunnableConfig, asked: RunnableConfig, metadata: CheckpointMetadata) -> RunnableConfig:
        if owner := self._whose():
            place = {name: stored["configurable"].get(name) for name in ("checkpoint_id", "checkpoint_ns")}
            owner.registry.emit("graph.checkpoint_saved", owner.graph, {**place, "step": metadata.get("step")})
        return self._unkeyed(stored, asked)


def _path_for(put_writes: Callable[..., Any], task_path: str) -> dict[str, str]:
    """Like LangGraph, pass a `task_path` only to a checkpointer that takes one."""
    return {"task_path": task_path} if _takes_task_path(put_writes) else {}


@lru_cache(maxsize=64)
def _takes_task_path(put_writes: Callable[..., Any]) -> bool:
    return "task_path" in inspect.signature(put_writes).parameters
