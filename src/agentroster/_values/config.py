"""`RunConfig`: who a run is for and what limits it, with the JSON that continues it elsewhere."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import pydantic_core
from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError, field_validator, model_validator
from pydantic_core import core_schema

from agentroster._values.access import Patterns, intersect, unite
from agentroster._values.faults import word_faults
from agentroster._values.frozen import EMPTY, FrozenDict
from agentroster._values.ids import ComponentId
from agentroster._values.limit_data import LimitData, as_data
from agentroster._values.limits import Limit
from agentroster._values.policies import ModelResolverPolicy
from agentroster._values.releases import VersionChoice
from agentroster._values.settings import CHECKS
from agentroster.errors import InvalidDefinition

DEFAULT_RECURSION_LIMIT = 25

_UNRESTRICTED = {"allow": EMPTY, "deny": EMPTY, "approve": EMPTY, "limits": ()}
_NOT_READABLE = "not a RunConfig of version 1 or 2."


def new_id() -> str:
    return os.urandom(16).hex()


def _empty() -> Any:
    return EMPTY


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Who a run is for and what limits it, frozen down to its nested containers.

    `registry.run(...)` makes it. Read it as `registry.config`, or annotate a parameter of a factory or a tool with it.

    A child run has its own `run_id`, and inherits all but `local_tags` and `local_metadata`. It can add to `tags`,
    `metadata`, `configurable`, `limits` and `approve`, and can only narrow `allow`, `deny`, `max_concurrency` and
    `recursion_limit`. The lists and `limits` here are those that runs have set: the app's and the tenant's apply too.
    `configurable` may hold secrets, so it appears in no event, `repr`, error or JSON.

    In `metadata` and `configurable`, a child's key beats its parent's, and the tenant's beats both. The tenant's
    `allow` and `deny` apply too, but these fields show only the runs'. `max_concurrency` limits each run's direct
    invocations, not nested ones, and further ones wait. `recursion_limit` limits how deep invocations nest, by default
    to 25.
    """

    run_id: str = field(default_factory=new_id)
    parent_run_id: str | None = None
    root_run_id: str = ""
    thread_id: str | None = None
    tenant: str | None = None
    user: str | None = None
    tags: tuple[str, ...] = ()
    metadata: Mapping[str, Any] = field(default_factory=_empty)
    local_tags: tuple[str, ...] = ()
    local_metadata: Mapping[str, Any] = field(default_factory=_empty)
    configurable: Mapping[str, Any] = field(default_factory=_empty, repr=False)
    allow: Patterns = field(default_factory=_empty)
    deny: Patterns = field(default_factory=_empty)
    approve: Patterns = field(default_factory=_empty)
    limits: tuple[Limit, ...] = ()
    model_policy: ModelResolverPolicy | None = None
    max_concurrency: int | None = None
    recursion_limit: int = DEFAULT_RECURSION_LIMIT
    versions: tuple[VersionChoice, ...] = ()
    """The version that the run has of each name that a `Release` decides, sorted by id."""
    # One collection per enclosing run. They are live, because a run can register more after this is made.
    _brought: tuple[Collection[ComponentId], ...] = field(default=(), repr=False, compare=False)
    # Those of every enclosing run, the outermost first. `model_policy` is the last.
    _policies: tuple[ModelResolverPolicy, ...] = field(default=(), repr=False, compare=False)
    # How many invocations enclose the run.
    _depth: int = field(default=0, repr=False, compare=False)

    def __post_init__(self) -> None:
        values = vars(self)
        values.update({name: check(name, values[name]) for name, check in CHECKS.items()})
        values["root_run_id"] = self.root_run_id or self.run_id
        if self.model_policy and self._policies[-1:] != (self.model_policy,):
            values["_policies"] = (*self._policies, self.model_policy)

    def __hash__(self) -> int:
        return hash(self.run_id)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        # Left to itself, pydantic would dump every field of a dataclass, `configurable` among them.
        dump = core_schema.plain_serializer_function_ser_schema(lambda config: config._stored())
        return core_schema.is_instance_schema(cls, serialization=dump)

    def to_json(self) -> str:
        """The run as text that `from_json` reads in another process. It holds no `configurable`.

        Raises `InvalidDefinition` if the metadata is not JSON.
        """
        stored = self._stored()
        metadata = [stored.metadata, stored.local_metadata]
        try:
            pydantic_core.from_json(pydantic_core.to_json(metadata), allow_inf_nan=False)  # NaN would become null
            return stored.model_dump_json()
        except ValueError as error:
            raise InvalidDefinition(f"the run's metadata is not JSON: {error}") from None

    @classmethod
    def from_json(cls, text: str | bytes) -> RunConfig:
        """Read what `to_json` wrote. Raises `InvalidDefinition` for any other text.

        with registry.run(parent=RunConfig.from_json(text)):
            ...

        That run loads the tenant itself, and cannot name another tenant or user. The text has only the names of the
        first run's own components, which are `Required()` until the new run supplies them. It is not signed, so whoever
        can write it can name any tenant.
        """
        try:
            values = dict(_Stored.model_validate_json(text))
        except ValidationError as error:
            raise InvalidDefinition(f"{_NOT_READABLE} {word_faults(error.errors(), 'text')}") from None
        json.loads(text, object_pairs_hook=_refuse_repeats)
        del values["version"]
        values["versions"] = tuple(values["versions"])
        values["limits"] = [data.limit() for data in values["limits"]]
        if policies := tuple(values.pop("model_policies")):
            values |= {"_policies": policies, "model_policy": policies[-1]}
        return cls(_brought=(values.pop("components"),), _depth=values.pop("depth"), **values)

    def _stored(self) -> _Stored:
        shared = {name: value for name, value in vars(self).items() if name in _Stored.model_fields}
        shared["limits"] = [as_data(limit) for limit in self.limits]
        return _Stored(
            version=2, components=brought(self), depth=self._depth, model_policies=list(self._policies), **shared
        )


class _Stored(BaseModel):
    """The JSON form. Every field is required, so a damaged record cannot lose a restriction."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    version: Literal[2]
    run_id: str
    parent_run_id: str | None
    root_run_id: str
    thread_id: str | None
    tenant: str | None
    user: str | None
    tags: list[str]
    metadata: dict[str, Any]
    local_tags: list[str]
    local_metadata: dict[str, Any]
    allow: dict[str, list[str]]
    deny: dict[str, list[str]]
    approve: dict[str, list[str]]
    limits: list[LimitData]
    model_policies: list[ModelResolverPolicy]
    max_concurrency: int | None
    recursion_limit: int
    components: list[ComponentId]
    depth: NonNegativeInt
    versions: list[VersionChoice]

    @field_validator("versions")
    @classmethod
    def _one_version_each(cls, choices: list[VersionChoice]) -> list[VersionChoice]:
        if len({choice.id.key for choice in choices if choice.id.version}) < len(choices):
            raise ValueError("each name is given once, with its version")
        return choices

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, stored: Any) -> Any:
        """Version 1 lacks what is in `added`, and may have a single `model_policy` in place of the list."""
        added: dict[str, Any] = {"approve": {}, "limits": [], "versions": []}
        if not isinstance(stored, dict) or stored.get("version") != 1 or not added.keys().isdisjoint(stored):
            return stored
        if "model_policy" in stored and "model_policies" not in stored:
            policy = stored.pop("model_policy")
            added["model_policies"] = [] if policy is None else [policy]
        return {**stored, **added, "version": 2}


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    """Of two equal keys the last would win, and could lift a restriction."""
    for key, count in Counter(key for key, _ in pairs).most_common(1):
        if count > 1:
            raise InvalidDefinition(f"{_NOT_READABLE} The key {key[:128]!r} is given twice")


def brought(config: RunConfig) -> list[ComponentId]:
    """The components that the run and the runs around it added."""
    return sorted({id for ids in config._brought for id in tuple(ids)})


def narrowed(settings: Mapping[str, Any], outer: RunConfig) -> dict[str, Any]:
    """A new root's settings, under the restrictions of a run that is not its parent."""
    return {**settings, **_restrictions(vars(outer), settings), "_policies": outer._policies}


def _restrictions(outer: Mapping[str, Any], inner: Mapping[str, Any]) -> dict[str, Any]:
    """The lists and limits under which those of both runs hold."""
    return {
        "allow": intersect(outer.get("allow", EMPTY), inner.get("allow", EMPTY)),
        "deny": unite(outer.get("deny", EMPTY), inner.get("deny", EMPTY)),
        "approve": unite(outer.get("approve", EMPTY), inner.get("approve", EMPTY)),
        "limits": tuple(dict.fromkeys((*outer.get("limits", ()), *inner.get("limits", ())))),
    }


def derive(
    parent: RunConfig | None, of_tenant: Mapping[str, Any], own: Mapping[str, Any], **identity: Any
) -> RunConfig:
    """The config of a run, from its parent's and from settings that `split_options` has checked."""
    inherited = vars(parent) if parent else EMPTY
    config = object.__new__(RunConfig)  # skips `__post_init__`: the values are frozen already
    values = vars(config)
    values.update(inherited or _DEFAULTS, local_tags=(), local_metadata=EMPTY, versions=())
    values.update(identity, parent_run_id=inherited.get("run_id"))
    values["root_run_id"] = inherited.get("root_run_id", identity["run_id"])
    for name in {**own, **of_tenant}:
        if name in ("user", "thread_id", "local_tags", "local_metadata", "model_policy") and name in own:
            values[name] = own[name]
        elif name == "tags":
            values[name] = tuple(dict.fromkeys((*of_tenant.get(name, ()), *values[name], *own.get(name, ()))))
        elif name in ("metadata", "configurable"):
            items = {**values[name], **own.get(name, EMPTY), **of_tenant.get(name, EMPTY)}
            values[name] = FrozenDict(items) if items else EMPTY
        elif name in ("max_concurrency", "recursion_limit"):
            bounds = filter(None, (inherited.get(name), own.get(name), of_tenant.get(name)))
            values[name] = min(bounds, default=values[name])
    if not _UNRESTRICTED.keys().isdisjoint(own):
        values.update(_restrictions(values, own))
    values["_policies"] = inherited.get("_policies", own.get("_policies", ()))
    if policy := own.get("model_policy"):
        values["_policies"] += (policy,)
    return config


_DEFAULTS = vars(RunConfig())
