"""A plugin's parameters, as JSON Schema 2020-12. They are a list of properties, or a map of them by name."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from difflib import get_close_matches
from functools import lru_cache
from types import NoneType
from typing import Any

from agentroster._values.frozen import thaw
from agentroster._values.settings import did_you_mean
from agentroster.sources.conditions import shown

Schema = dict[str, Any]

MAX_PROPERTIES = 2000
"""In one feature. The time and memory that compiling a schema takes grow faster than the schema does."""

_KEYWORDS = {
    "constant": "const",
    "min_length": "minLength",
    "max_length": "maxLength",
    "min_items": "minItems",
    "max_items": "maxItems",
}
_KEYWORDS |= {
    name: name for name in (*_KEYWORDS.values(), "default", "enum", "minimum", "maximum", "pattern", "format")
}
_TEXT_OR_NULL = {"type": ["string", "null"]}
_TYPES = (
    "array", "boolean", "credential_id", "discriminated_union", "encrypted_string", "file_ref", "integer", "number",
    "object", "resource_locator", "resource_mapper", "string",
)  # fmt: skip


_CHECKED = (*_KEYWORDS, "required", "properties")


def misspelt(fields: Mapping[str, Any], known: tuple[str, ...]) -> str | None:
    """Unknown keys are kept, but one that is a letter away from a missing one would silently switch a rule off."""
    for key in fields:
        for meant in _resembled(key[:64], known):
            if meant not in fields:
                return f'the unknown key "{key}". Did you mean "{meant}"?'
    return None


@lru_cache(maxsize=1024)
def _resembled(key: str, known: tuple[str, ...]) -> tuple[str, ...]:
    """The closest first. A file repeats the same few keys, and comparing words is slow."""
    letters = set(key)
    near = [name for name in known if abs(len(name) - len(key)) <= 3 and len(letters.difference(name)) <= 3]
    return tuple(get_close_matches(key, near, len(near), 0.85)) if near and key not in known else ()


def text_of(value: Any) -> str | None:
    """A plain string, or the English or else the first of a map by locale."""
    if value is None:
        return None
    if isinstance(value, (dict, Mapping)):
        value = value.get("en_US") or next(iter(value.values()), None)
    return value if isinstance(value, str) else None


class Parameters:
    def __init__(self, parameters: Any) -> None:
        """Raises `ValueError`, with the path to the property, if they are malformed."""
        self.credentials: dict[str, bool] = {}
        """The credentials that `credential_id` properties name, and whether each is required."""
        self._properties = -1  # the outermost object is none
        is_schema = isinstance(parameters, Mapping) and parameters.get("type") == "object"
        root = parameters if is_schema else {"type": "object", "properties": parameters}
        self.schema = self._convert(root, "parameters")
        self.schema.setdefault("unevaluatedProperties" if "allOf" in self.schema else "additionalProperties", False)

    def _convert(self, prop: Any, path: str, *, closed: bool = True) -> Schema:
        self._properties += 1
        if self._properties > MAX_PROPERTIES:
            raise ValueError(f"it has more than {MAX_PROPERTIES:,} properties")
        if not isinstance(prop, (dict, Mapping)):
            raise ValueError(f"{path} must be an object with a type")
        if (kind := prop.get("type")) not in _TYPES:
            raise ValueError(f"{path} has the unknown type {kind!r}.{did_you_mean(str(kind), _TYPES)}")
        if typo := misspelt(prop, _CHECKED):
            raise ValueError(f"{path} has {typo}")
        if not isinstance(prop.get("required"), (bool, list, NoneType)):
            raise ValueError(f"{path} has required: {prop['required']!r}, which must be true or false, without quotes")
        default, low, high = (prop.get(key) for key in ("default", "minimum", "maximum"))
        numbers = [each for each in (low, default, high) if isinstance(each, (int, float))]
        if numbers != sorted(numbers):
            raise ValueError(f"{path} has a minimum, default and maximum that contradict each other")
        try:
            schema = self._of_type(kind, prop, path, closed)
            about = {"title": text_of(prop.get("display_name")), "description": _description(prop)}
        except (TypeError, AttributeError, LookupError) as error:
            raise ValueError(f"{path} is not a well-formed {kind} ({type(error).__name__}: {error})") from None
        given = {keyword: prop[name] for name, keyword in _KEYWORDS.items() if name in prop and prop[name] is not None}
        return schema | {key: thaw(value) for key, value in (about | given).items() if value is not None}

    def _of_type(self, kind: str, prop: Mapping[str, Any], path: str, closed: bool) -> Schema:
        match kind:
            case "object":
                return self._object(prop, path, closed)
            case "array":
                return {"type": kind} | (
                    {"items": self._convert(prop["items"], f"{path}[]")} if prop.get("items") else {}
                )
            case "discriminated_union":
                variants = [self._convert(v, f"{path}|{v.get('name', '')}", closed=closed) for v in prop["any_of"]]
                for variant in variants:
                    variant["required"] = list(dict.fromkeys([prop["discriminator"], *variant.get("required", ())]))
                return {"anyOf": variants}
            case "encrypted_string":
                if prop.get("default") or prop.get("constant"):
                    raise ValueError(f"{path} is secret, so its value must not be in the definition")
                return {"type": "string", "writeOnly": True}
            case "resource_locator":
                modes = {"enum": [mode["type"] for mode in prop.get("modes") or ()] or ["id", "url", "list"]}
                cached = dict.fromkeys(["cached_result_label", "cached_result_url"], _TEXT_OR_NULL)
                return _value(kind, {"mode_name": modes, "value": {"type": "string"}}, cached)
            case "resource_mapper":
                value = {"type": ["object", "string", "null"]}
                return _value(kind, {"mapping_mode": {"enum": ["manual", "auto"]}, "value": value}, {})
            case "file_ref":
                texts = ["filename", "extension", "mime_type", "res_key", "remote_url", "content"]
                rest = {**dict.fromkeys(texts, _TEXT_OR_NULL), "size": {"type": ["number", "null"]}}
                return _value(kind, {"source": {"enum": ["mem", "oss"]}}, rest)
            case "credential_id":
                raise ValueError(f"{path} is a credential_id, which can only be a property of an object")
        return {"type": kind}

    def _object(self, prop: Mapping[str, Any], path: str, closed: bool) -> Schema:
        declared = prop.get("properties") or []
        members = list(declared.items()) if isinstance(declared, Mapping) else [(p.get("name"), p) for p in declared]
        listed = set(map(str, prop["required"])) if isinstance(prop.get("required"), list) else set()
        properties: Schema = {}
        required, unions, conditional = [], [], []
        for name, member in members:
            kind = member.get("type") if isinstance(member, (dict, Mapping)) else None
            if kind == "credential_id":  # the current tenant's is supplied at the call, and no model may choose it
                is_required = bool(member.get("required")) and not member.get("display")
                self.credentials[member["credential_name"]] = is_required
            elif kind == "discriminated_union" and name is None:  # its variants add to this object's properties
                unions.append(self._convert(member, path, closed=False))
            elif not isinstance(name, str):
                raise ValueError(f"{path} has a property without a name of its own: {name!r}")
            elif name in properties:
                raise ValueError(f'{path} has the property "{name}" twice')
            else:
                properties[name] = self._convert(member, f"{path}.{name}")
                if (member.get("required") is True or name in listed) and member.get("display"):
                    conditional.append((name, member["display"]))
                elif member.get("required") is True or name in listed:
                    required.append(name)
        rules = [{"if": shown(display, properties), "then": {"required": [name]}} for name, display in conditional]
        schema: Schema = {"type": "object", "properties": properties}
        schema |= {key: value for key, value in (("required", required), ("allOf", unions + rules)) if value}
        more = prop.get("additional_properties", prop.get("additionalProperties"))
        others = "unevaluatedProperties" if unions else "additionalProperties"
        if more is not None:
            schema[others] = more if isinstance(more, bool) else self._convert(more, f"{path}.*")
        elif members and closed:  # with no properties at all, it is free-form JSON
            schema[others] = False
        return schema


def _description(prop: Mapping[str, Any]) -> str | None:
    texts = (prop.get("ai") or {}).get("llm_description"), prop.get("description"), (prop.get("ui") or {}).get("hint")
    return next(filter(None, map(text_of, texts)), None)


def _value(kind: str, required: Schema, optional: Schema) -> Schema:
    properties = {"__type__": {"const": kind}, **required, **thaw(optional)}
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def with_defaults(value: Any, schema: Any) -> Any:
    """A copy of valid arguments, in which each object has the defaults and constants that it left out."""
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list | tuple):
        return [with_defaults(item, schema.get("items")) for item in value]
    if not isinstance(value, Mapping):
        return value
    properties = schema.get("properties", {})
    filled = {name: copy.deepcopy(p[key]) for name, p in properties.items() for key in ("default", "const") if key in p}
    filled |= {name: with_defaults(item, properties.get(name)) for name, item in value.items()}
    for variant in (variant for union in (schema, *schema.get("allOf", ())) for variant in union.get("anyOf", ())):
        tag = variant["required"][0]
        if variant["properties"].get(tag, {}).get("const") == value.get(tag):
            filled = with_defaults(filled, variant)
    return filled
