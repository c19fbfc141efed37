"""`RunConfig` to and from LangChain's `RunnableConfig`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextvars import ContextVar
from typing import Any

from langchain_core.runnables import RunnableConfig

from agentroster import RunConfig
from agentroster.adapters import check_type
from agentroster.errors import ScopeError
from agentroster.integrations.langgraph.keys import plain_thread, unadapted_thread_key

_RUN = "__agentroster_run"
_RESERVED = ("__", "checkpoint_", "langgraph_")
_MASK = "[redacted]"

HIDDEN: ContextVar[Mapping[str, Any] | None] = ContextVar("agentroster.langgraph.hidden", default=None)
"""The run's `configurable`, while an adapted graph is in use."""


def to_runnable_config(config: RunConfig, *, plain_thread_id: bool = False) -> RunnableConfig:
    """A `RunnableConfig` with the run's thread, tags and `max_concurrency`, for a graph that is not adapted.

    Its `thread_id` is a key made of the run's tenant, user and thread, so that nobody else finds the checkpoints. A run
    with neither a tenant nor a user keeps its id. The graph's store and cache are isolated only by `adapt`.

    With `plain_thread_id` it is the run's id as it is, which all tenants and users share. That opens checkpoints that
    were saved under the plain id, and suits a server that takes only UUIDs. Check first whose thread it is.

    The run's ids and metadata are under `metadata["agentroster"]`, which a checkpointer does not save.
    `recursion_limit` is not converted, since LangGraph's counts steps.
    """
    check_type("config", config, RunConfig)
    check_type("plain_thread_id", plain_thread_id, bool)
    identity = {name: getattr(config, name) for name in ("run_id", "root_run_id", "tenant", "user")}
    thread_id = config.thread_id
    if thread_id is not None and not plain_thread_id:
        thread_id = unadapted_thread_key(thread_id, config.tenant, config.user)
    thread = {} if thread_id is None else {"thread_id": thread_id}
    runnable: RunnableConfig = {
        "tags": [*config.tags, *config.local_tags],
        "metadata": {"agentroster": {**identity, "metadata": {**config.metadata, **config.local_metadata}}},
        "configurable": {_RUN: config, **thread},
    }
    if config.max_concurrency:
        runnable["max_concurrency"] = config.max_concurrency
    return runnable


def from_runnable_config(config: RunnableConfig, *, tenant: str | None = None, user: str | None = None) -> RunConfig:
    """The `RunConfig` that it was made from, or else a new one with its settings, for `tenant` and `user`.

    It never reads a tenant from `configurable`.
    """
    check_type("config", config, Mapping)
    configurable, metadata = config.get("configurable") or {}, config.get("metadata") or {}
    check_type("configurable", configurable, Mapping)
    check_type("metadata", metadata, Mapping)
    if isinstance(run := configurable.get(_RUN), RunConfig):
        if tenant not in (None, run.tenant) or user not in (None, run.user):
            raise ScopeError("the RunnableConfig was made from a run of another tenant or user")
        return run
    thread_id = configurable.get("thread_id")
    return RunConfig(
        tenant=tenant,
        user=user,
        thread_id=None if thread_id is None else plain_thread(str(thread_id), tenant, user),
        tags=tuple(config.get("tags") or ()),
        metadata=unreserved(metadata),
        configurable=unreserved(configurable),
        max_concurrency=config.get("max_concurrency"),
    )


def with_configurable(config: RunnableConfig, values: Mapping[str, Any], labels: Collection[str]) -> RunnableConfig:
    """Give `values` to the nodes, and keep them from tracers.

    LangChain copies each string and number of `configurable` into a trace's metadata, unless that has the key already.
    So each key is put there first. `labels` are the keys that the graph's own metadata has.
    """
    masks = {key: _MASK for key in values if key not in labels}
    return {**config, "configurable": {**values, **config["configurable"]}, "metadata": masks | config["metadata"]}


def configure_without_secrets(configure: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a callback manager's `configure`. A node that passes metadata of its own has dropped the masks."""
    if not (hidden := HIDDEN.get()):
        return configure(*args, **kwargs)
    if copied := kwargs.get("langsmith_inheritable_metadata"):
        kwargs["langsmith_inheritable_metadata"] = {key: copied[key] for key in copied if key not in hidden}
    manager = configure(*args, **kwargs)
    if "model" in hidden and manager.metadata.get("model") == hidden["model"]:  # that one is copied for every handler
        manager.add_metadata({"model": _MASK})
    return manager


def unreserved(values: Mapping[str, Any]) -> dict[str, Any]:
    """Without the keys by which LangGraph finds its checkpoints and its own machinery."""
    return {key: value for key, value in values.items() if key != "thread_id" and not key.startswith(_RESERVED)}
