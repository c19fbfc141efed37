"""The agent manifest: its fields, and reading one."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from agentroster._values.ids import ComponentId
from agentroster._values.settings import did_you_mean
from agentroster.sources.problems import BadFile, Lines, Problem

MAX_BYTES = 2**20
DEFAULT_TOOLS = ("rag", "file_search")
_ID_PATTERN = r"^[a-z0-9](?:[a-z0-9-]{0,50}[a-z0-9])?$"
_ID_RULE = "an id has lower-case letters, digits and inner hyphens, 52 at most"


def check_id(id: str) -> str:
    if not re.fullmatch(_ID_PATTERN, id):
        raise ValueError(_ID_RULE)
    return id


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else [] if value is None else value


def _names_a(kind: str) -> AfterValidator:
    def check(name: str) -> str:
        if "," in name:
            raise ValueError(f"write several {kind}s as a list, such as [a, b]")
        ComponentId(name, kind)
        return name

    return AfterValidator(check)


_ONE_OR_MORE = BeforeValidator(_listed, json_schema_input_type=list[str] | str | None)
_Text = Annotated[str, BeforeValidator(lambda value: "" if value is None else value, json_schema_input_type=str | None)]


class AgentManifest(BaseModel):
    """An agent, as `manifest.yaml` describes it."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    manifest_version: int = Field(default=1, ge=1, le=1)
    id: Annotated[str, AfterValidator(check_id)] = Field(
        json_schema_extra={"pattern": _ID_PATTERN}, description=_ID_RULE
    )
    name: str = Field(min_length=1, description="For display.")
    description: _Text = ""
    instructions: _Text = Field(default="", description="The system prompt.")
    tools: Annotated[list[Annotated[str, _names_a("tool")]], _ONE_OR_MORE] = Field(
        default=list(DEFAULT_TOOLS), description="If left out, whichever of rag and file_search the app offers."
    )
    mcp_servers: Annotated[
        dict[str, dict[str, Any]],
        BeforeValidator(lambda value: value or {}, json_schema_input_type=dict[str, dict[str, Any]] | None),
    ] = Field(default={}, description="By name. They need a trusted folder.")
    models: Annotated[list[Annotated[str, _names_a("model")]], _ONE_OR_MORE] = Field(
        default=[], description="In order of preference."
    )
    conversation_starters: Annotated[list[str], _ONE_OR_MORE] = []
    hidden: bool = Field(default=False, description="Leaves it out of lists.")


def read_manifest(data: bytes, file: Path) -> tuple[AgentManifest, Lines]:
    from agentroster.sources import plain_yaml  # it needs an extra, and plugins do not

    fields, lines = plain_yaml.parse(data, file)
    if not isinstance(fields, dict):
        raise BadFile.at(file, 1, "a manifest is `key: value` lines, with at least id and name")
    try:
        return AgentManifest.model_validate(fields), lines
    except ValidationError as error:
        problems = [Problem(file, line_of(lines, fault["loc"]), _explain(fault)) for fault in error.errors()]
        raise BadFile(sorted(problems)) from None


def line_of(lines: Lines, path: tuple[str | int, ...]) -> int:
    return next((lines[path[:size]] for size in range(len(path), 0, -1) if path[:size] in lines), 1)


def _explain(fault: Any) -> str:
    key = fault["loc"][0]
    if fault["type"] == "extra_forbidden":
        return f'"{key}" is not a key of a manifest.{did_you_mean(key.lower(), AgentManifest.model_fields)}'
    if fault["type"] == "missing" or fault["input"] is None:
        return f"{key}: a value is missing"
    if key == "manifest_version":
        return "manifest_version: this release reads version 1"
    if fault["type"] == "string_type":
        return f"{key}: this must be text. If it has a colon or brackets in it, put it in quotes"
    return f"{key}: {fault['msg'].removeprefix('Value error, ')}"
