"""`RegistryEvent`: the one envelope that every event travels and is stored in."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidatorFunctionWrapHandler, WrapValidator

from agentroster.components.frozen import FrozenDict, freeze
from agentroster.components.ids import ComponentId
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
    """One thing that happened. It is frozen throughout, since all receivers share it."""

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


_M = TypeVar("_M", RunInfo, RegistryEvent)
_set = object.__setattr__


def trusted(model: type[_M], fields: dict[str, Any]) -> _M:
    """A model from all of its fields, in their final form. It skips the work of `model_construct`."""
    made = object.__new__(model)
    _set(made, "__dict__", fields)
    _set(made, "__pydantic_fields_set__", set(fields))
    _set(made, "__pydantic_extra__", None)
    _set(made, "__pydantic_private__", None)
    return made
