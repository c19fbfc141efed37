"""A plugin property's `display` condition, as a JSON Schema over the object that the property is in."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from pydantic import ValidationError

from agentroster._values.json_schema import SchemaCheck, schema_faults
from agentroster.errors import InvalidSchema

MAX_DEFAULT = 10_000
"""Characters of JSON. A default is checked anew for each condition that compares its field."""

_BOUNDS = {"$gt": "exclusiveMinimum", "$gte": "minimum", "$lt": "exclusiveMaximum", "$lte": "maximum"}
_GROUPS = {"$and": "allOf", "$or": "anyOf", "$nor": "anyOf"}


def shown(display: Mapping[str, Any], siblings: Mapping[str, Any]) -> dict[str, Any]:
    """`siblings` has the schemas of the object's properties, for their defaults."""
    parts = [_condition(display["show"], siblings)] if display.get("show") else []
    parts += [{"not": _condition(display["hide"], siblings)}] if display.get("hide") else []
    return _all(parts)


def _all(parts: list[dict[str, Any]]) -> dict[str, Any]:
    return parts[0] if len(parts) == 1 else {"allOf": parts} if parts else {}


def _condition(condition: Mapping[str, Any], siblings: Mapping[str, Any]) -> dict[str, Any]:
    parts = []
    for key, expected in condition.items():
        if key not in _GROUPS:
            parts.append(_field(key.split("."), expected, siblings))
        elif expected:
            group = {_GROUPS[key]: [_condition(inner, siblings) for inner in expected]}
            parts.append({"not": group} if key == "$nor" else group)
    return _all(parts)


def _field(path: list[str], expected: Any, siblings: Mapping[str, Any]) -> dict[str, Any]:
    is_operators = isinstance(expected, dict) and any(key.startswith("$") for key in expected)
    operators = expected if is_operators else {"$eq": expected}
    schema = _all([_operator(name, value, operators) for name, value in operators.items()])
    declared: Any = {"properties": siblings}
    for name in path:
        declared = declared.get("properties", {}).get(name, {})
    # A field that is left out counts as its default or, as in MongoDB's queries, as null.
    default = json.dumps(declared.get("default", declared.get("const")), ensure_ascii=False)
    if len(default) > MAX_DEFAULT:
        raise ValueError(f'a display condition compares "{path[-1]}", whose default is over {MAX_DEFAULT:,} characters')
    holds_if_absent = _fits(json.dumps(schema), default)
    for name in reversed(path):
        schema = {"properties": {name: schema}} | ({} if holds_if_absent else {"required": [name]})
    return schema


@lru_cache(maxsize=256)
def _fits(schema_text: str, value_text: str) -> bool:
    """Takes a schema and a value as JSON. A file repeats its conditions, and compiling one is slow."""
    schema, value = json.loads(schema_text), json.loads(value_text)
    try:
        SchemaCheck("a display condition", schema)(value)
    except InvalidSchema:
        raise ValueError(f"its display condition is not well-formed: {schema_faults(schema)[0]}") from None
    except ValidationError:
        return False
    return True


def _operator(name: str, value: Any, operators: Mapping[str, Any]) -> dict[str, Any]:
    match name:
        case "$eq" | "$ne" | "$in" | "$nin":
            schema = {"enum": list(value or ()) if name.endswith("in") else [value]}
            return {"not": schema} if name in ("$ne", "$nin") else schema
        case "$exists":
            return {"not": {"type": "null"}} if value else {"type": "null"}
        case "$gt" | "$gte" | "$lt" | "$lte" if isinstance(value, int | float):
            return {"type": "number", _BOUNDS[name]: value}
        case "$size" if isinstance(value, int):
            return {"type": "array", "minItems": value, "maxItems": value}
        case "$regex" if not operators.get("$options"):
            return {"type": "string", "pattern": value}
        case "$mod" if value[1] == 0 and value[0] > 0:
            return {"type": "number", "multipleOf": value[0]}
    raise ValueError(f"its display condition uses {name} in a way that JSON Schema cannot express")
