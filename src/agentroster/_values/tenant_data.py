"""A tenant as data: the stored format, and how it becomes the keywords of `Tenant`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import takewhile
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    StrictInt,
    StrictStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from agentroster._values.frozen import freeze
from agentroster._values.ids import KINDS, ComponentId
from agentroster._values.limit_data import WHOLE, LimitData
from agentroster._values.policies import ModelResolverPolicy
from agentroster._values.releases import Release
from agentroster._values.settings import CHECKS, did_you_mean
from agentroster.errors import InvalidName, InvalidTenant

VERSION = 1

_Filtered = Literal["agents", "graphs", "models", "tools", "prompts", "stores", "credentials"]
_Approved = Literal["agents", "graphs", "tools"]
_Names = list[StrictStr]
_Count = Annotated[StrictInt, Field(ge=1), WHOLE]
_FormatVersion = Annotated[StrictInt, Field(ge=VERSION, le=VERSION), WHOLE]

_OPAQUE = ("credentials", "configurable", "metadata")
"""Fields that may be secret, down to the keys inside them. An error names at most one plain key."""
_PLAIN_KEY = re.compile(r"[\w./@-]{1,32}")


def _settled(value: Any) -> Any:
    """With sorted keys, since a database may give the same row back in another order."""
    if isinstance(value, dict):
        return {key: _settled(value[key]) for key in sorted(value)}
    return [_settled(item) for item in value] if isinstance(value, list) else value


def _check_version(version: str) -> str:
    return Release(version).version


def _check_present(value: Any) -> Any:
    if value is None:
        raise ValueError("a credential cannot be null. Leave it out")
    return value


_Json = Annotated[JsonValue, AfterValidator(lambda value: freeze(_settled(value)))]
_Credential = Annotated[_Json, AfterValidator(_check_present), Field(json_schema_extra={"not": {"type": "null"}})]
_Version = Annotated[StrictStr, AfterValidator(_check_version)]


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True, protected_namespaces=())


class ModelPolicyData(_Record):
    """Which models the tenant may use, and which it prefers."""

    allowed_models: _Names | None = None
    denied_models: _Names = []
    default_model: StrictStr | None = None
    fallback_order: _Names = []
    labels: dict[StrictStr, _Names] = {}

    def policy(self) -> ModelResolverPolicy:
        return ModelResolverPolicy(**dict(self))

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.policy()
        return self


class TenantData(_Record):
    """What `Tenant.from_data` reads. A field that is null counts as left out."""

    version: _FormatVersion | None = Field(VERSION, description="Of this format.")
    plan: StrictStr | None = Field(None, description="The name of the plan that it extends, and can only narrow.")
    allow: dict[_Filtered, _Names] | None = Field(None, description="All that it may see, of each kind that is given.")
    deny: dict[_Filtered, _Names] | None = Field(None, description="What it may not see.")
    approve: dict[_Approved, _Names] | None = Field(None, description="What a person must approve.")
    limits: list[LimitData] | None = None
    model_policy: ModelPolicyData | None = None
    pins: dict[_Filtered, dict[StrictStr, _Version]] | None = Field(None, description="A version for each name.")
    prompts: dict[StrictStr, StrictStr] | None = Field(None, description="Its own texts, by name.")
    credentials: dict[StrictStr, _Credential] | None = Field(None, description="Its own secrets, by name.")
    tags: _Names | None = None
    metadata: dict[StrictStr, _Json] | None = Field(None, description="Goes into events.")
    configurable: dict[StrictStr, _Json] | None = Field(None, description="Settings, which no event shows.")
    max_concurrency: _Count | None = None
    recursion_limit: _Count | None = None

    @field_validator("allow", "deny", "approve")
    @classmethod
    def _check_lists(cls, lists: Any, info: ValidationInfo) -> Any:
        name = info.field_name or ""
        return None if lists is None else CHECKS[name](name, _settled(lists))

    @field_validator("plan")
    @classmethod
    def _check_plan(cls, name: str | None, info: ValidationInfo) -> str | None:
        plans: Any = info.context
        if name is not None and name not in plans:
            raise ValueError(f"the app has no such plan.{did_you_mean(name, plans)}")
        return name


def options_of(data: object, plans: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for `Tenant`. Raises `InvalidTenant`, with no cause, since pydantic's error holds the data."""
    if not isinstance(data, Mapping):
        raise InvalidTenant({"": f"it is a mapping, such as json.loads gives, and not a {type(data).__name__}"})
    try:
        row = TenantData.model_validate(dict(data), context=plans)
    except ValidationError as error:
        faults = dict(map(_explain, error.errors()))
    else:
        sources, faults = _sources(row)
        if not faults:
            return _settings(row, plans) | sources
    raise InvalidTenant({"version": faults["version"]} if "version" in faults else faults)


def _settings(row: TenantData, plans: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "plan": None if row.plan is None else plans[row.plan],
        "allow": row.allow,
        "deny": row.deny,
        "approve": row.approve,
        "limits": row.limits and [each.limit() for each in row.limits],
        "model_policy": row.model_policy and row.model_policy.policy(),
        "tags": row.tags,
        "metadata": _settled(row.metadata),
        "configurable": _settled(row.configurable),
        "max_concurrency": row.max_concurrency,
        "recursion_limit": row.recursion_limit,
    }


def _sources(row: TenantData) -> tuple[dict[str, Any], dict[str, str]]:
    """The sources by view, and what is wrong with their names."""
    fields: list[tuple[str, str, Mapping[str, Any]]] = [
        ("prompts", "prompts", row.prompts or {}),
        ("credentials", "credentials", row.credentials or {}),
    ]
    for pinned, versions in sorted((row.pins or {}).items()):
        fields.append((f"pins.{pinned}", pinned, {name: Release(version) for name, version in versions.items()}))
    sources: dict[str, dict[ComponentId, Any]] = {}
    faults = {}
    for field, view, named in fields:
        for name in sorted(named):
            try:
                id = ComponentId(name, KINDS[view])
            except InvalidName as error:  # where a name and a secret were swapped, the name must not be shown
                faults[field] = "one of its names is not valid" if field in _OPAQUE else str(error)
                continue
            if id in sources.setdefault(view, {}):
                faults[f"{field}.{name}"] = f"{id.label} is given twice"
            elif id.version and isinstance(named[name], Release):
                faults[f"{field}.{name}"] = "a pin is for a name without a version"
            sources[view][id] = named[name]
    return sources, faults


def _explain(fault: Any) -> tuple[str, str]:
    """The field that one of pydantic's faults is about, and what is wrong with it."""
    path = [str(step)[:128] for step in fault["loc"] if step != "[key]"]
    message = fault["msg"].removeprefix("Value error, ")
    if path[0] == "version":
        message = f"this release reads version {VERSION}, written as a number"
    elif path[0] in _OPAQUE:
        path = list(takewhile(_PLAIN_KEY.fullmatch, path[:2]))
    elif path[0] == "limits":
        del path[2:3]  # the limit's kind, which pydantic puts in
    if fault["type"] == "extra_forbidden":
        known = ModelPolicyData.model_fields if path[0] == "model_policy" else TenantData.model_fields
        message = f"there is no such field.{did_you_mean(path[-1].lower(), () if path[0] == 'limits' else known)}"
    return ".".join(path), message


def schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **TenantData.model_json_schema()}
