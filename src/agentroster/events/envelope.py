"""`RegistryEvent`: the one envelope that every event travels and is stored in."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidatorFunctionWrapHandler, WrapValidator

from agentroster._values.frozen import FrozenDict, freeze
from agentroster._values.ids import ComponentId
from agentroster.events.kinds import Level


def _frozen(value: Any, check: ValidatorFunctionWrapHandler) -> Any:
    return value if type(value) is FrozenDict else freeze(check(value))


_Frozen = Annotated[Mapping[str, Any], WrapValidator(_frozen)]


class RunInfo(BaseModel):
    """Where in the run tree an event belongs."""

    model_config = ConfigDict(frozen=True)

    run_id: str
    parent_run_id: str | None = None
    root_run_id: str
    thread_id: str | None = None
    span_id: str
    """The id of the `started` event of its run or span. For that event itself, its own id."""


class RegistryEvent(BaseModel):
    """One thing that happened. It is frozen throughout, since all receivers share it.

    `level` is `trace`, `debug`, `info`, `warn` or `error`, and `time` is in UTC. `tags` and `metadata` are the run's,
    with its local ones. `run` is `None` outside a run. The id of a run's `started` event is its `run_id`.

    `payload` is JSON, made without a call to `repr`: pydantic models and dataclasses show their fields, and unknown
    objects their type and size. Anything beyond 32 levels, 5,000 values or 200,000 characters is `[truncated]`.
    """

    model_config = ConfigDict(frozen=True)

    version: Literal[1] = 1
    id: str
    time: AwareDatetime
    kind: str
    level: Level
    component: ComponentId | None = None
    tenant: str | None = None
    user: str | None = None
    run: RunInfo | None = None
    parent: str | None = None
    """The id of the event that opened the enclosing span or run."""
    tags: tuple[str, ...] = ()
    metadata: _Frozen = Field(default_factory=FrozenDict)
    payload: _Frozen = Field(default_factory=FrozenDict)


_NO_RUN = RunInfo(run_id="", root_run_id="", span_id="")
_NO_EVENT = RegistryEvent(id="", time=datetime.min.replace(tzinfo=UTC), kind="", level="info")


def trusted_run(fields: Mapping[str, Any]) -> RunInfo:
    """From all of its fields, in their final form. A copy is pydantic's quickest way to skip validation."""
    return _NO_RUN.model_copy(update=fields)


def trusted_event(fields: Mapping[str, Any]) -> RegistryEvent:
    """The same for an event."""
    return _NO_EVENT.model_copy(update=fields)
