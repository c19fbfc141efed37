"""Checking values against a JSON Schema that was given by hand. Patterns are ECMA-262, and no `$ref` is fetched.

`jsonschema_rs` is imported inside the functions, since most apps have no such schema.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from decimal import Decimal
from enum import Enum
from itertools import islice
from typing import TYPE_CHECKING, Any

from pydantic import SecretStr, ValidationError
from pydantic_core import InitErrorDetails, PydanticCustomError

from agentroster._values.faults import word_faults
from agentroster._values.patterns import respell_patterns
from agentroster.errors import InvalidDefinition, InvalidSchema

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError as Misfit
    from jsonschema_rs import Validator

_MAX_FAULTS = 20
_SMALL_PATTERN = 300_000
"""Bytes, once compiled."""
_TOO_DEEP = "it is nested too deeply"
_MASK = "it"
"""What the library's messages say in place of the value."""

_LATEST = "https://json-schema.org/draft/2020-12/schema"
_DIALECTS = {
    "draft-04": "http://json-schema.org/draft-04/schema#",
    "draft-06": "http://json-schema.org/draft-06/schema#",
    "draft-07": "http://json-schema.org/draft-07/schema#",
    "2019-09": "https://json-schema.org/draft/2019-09/schema",
}

_QUOTED = frozenset({
    "const", "enum", "exclusiveMaximum", "exclusiveMinimum", "maxItems", "maxLength", "maxProperties", "maximum",
    "minItems", "minLength", "minProperties", "minimum", "multipleOf", "pattern", "type",
})  # fmt: skip
"""The keywords whose errors carry the schema's own value, and nothing of what was checked."""


def schema_faults(schema: Any) -> list[str]:
    """Why `schema` cannot be used, one line a fault. The list is empty if it can."""
    import jsonschema_rs

    if not isinstance(schema, Mapping | bool):
        return [f"#/: a schema is an object or a boolean, not a {type(schema).__name__}"]
    originals: dict[str, str] = {}
    try:
        _compile(schema, originals)
    except jsonschema_rs.ValidationError as first:
        if isinstance(first.kind, jsonschema_rs.ValidationErrorKind.Referencing):
            return [f"a reference leads outside the schema, and is never fetched, or to nothing: {first.message}"]
        # Compiling stops at the first fault, and the dialect's own schema finds the others.
        dialect = _dialect(schema)
        others = _compile({"$schema": dialect, "$ref": dialect}, {}).iter_errors(_as_json(schema))
        return sorted({_word_schema_fault(error, originals) for error in (first, *others)})
    except (ValueError, RecursionError):
        return [f"#/: {_TOO_DEEP}"]
    return []


def is_large_pattern(pattern: str) -> bool:
    """Whether it does not compile in a small space. This is quick, where compiling a large one can take 0.1 s."""
    import jsonschema_rs

    try:
        _compile({"pattern": pattern}, {}, pattern_options=jsonschema_rs.FancyRegexOptions(size_limit=_SMALL_PATTERN))
    except ValueError:
        return True
    return False


def _compile(schema: Any, originals: dict[str, str], **options: Any) -> Validator:
    """`originals` gets the patterns as they were written, for messages."""
    import jsonschema_rs

    document = _as_json(schema)
    respell_patterns(document, originals)
    if isinstance(document, dict):
        document["$schema"] = _dialect(schema)
    return jsonschema_rs.validator_for(document, offline=True, validate_formats=False, mask=_MASK, **options)


def _dialect(schema: Any) -> str:
    """A `$schema` that is missing or unknown counts as the latest draft."""
    named = str(schema.get("$schema"))
    return next((uri for draft, uri in _DIALECTS.items() if draft in named), _LATEST)


def _word_schema_fault(error: Misfit, originals: Mapping[str, str]) -> str:
    shown = originals.get(error.instance, error.instance) if isinstance(error.instance, str) else error.instance
    problem = error.message.removeprefix(_MASK).strip()
    if error.kind.name == "type":
        problem = f"is not of type {' or '.join(map(repr, error.kind.value))}"
    return f"#/{'/'.join(map(str, error.instance_path))}: {shown!r:.200} {problem}"


class SchemaCheck:
    """A compiled schema. `name` is what errors call its owner. A schema that is unusable raises `InvalidSchema`."""

    def __init__(self, name: str, schema: Mapping[str, Any]) -> None:
        self._name = name
        self._originals: dict[str, str] = {}
        try:
            if not isinstance(schema, Mapping | bool):
                raise ValueError
            self._validator = _compile(schema, self._originals)
        except (ValueError, RecursionError):
            raise InvalidSchema(f"{name} has an invalid schema: {schema_faults(schema)[0]}") from None

    def __call__(self, value: Any) -> None:
        """Raise pydantic's `ValidationError`, as a signature does. It names fields, and never shows a value."""
        try:
            errors = islice(self._validator.iter_errors(_as_json(value)), _MAX_FAULTS)
            causes = (cause for error in errors for cause in _causes(error))
            details = [_detail(cause.instance_path, _word(cause, self._originals)) for cause in causes]
        except (ValueError, RecursionError):
            details = [_detail([], _TOO_DEEP)]
        if details:
            raise ValidationError.from_exception_data(self._name, details[:_MAX_FAULTS], hide_input=True)

    def check_credential(self, value: Any, where: str) -> None:
        """The same for a credential, where a misfit is a fault of the set-up and not of the caller."""
        try:
            self(value)
        except ValidationError as error:
            faults = word_faults(error.errors())
            raise InvalidDefinition(f"{self._name} does not fit its schema {where}: {faults}") from None


def _as_json(value: Any) -> Any:
    """The value in the exact types that the library takes. Any other object counts as one without properties."""
    match value:
        case str() if type(value) is str and value.isascii():
            return value
        case None | bool() | Decimal():
            return value
        case Enum():
            return _as_json(value.value)
        case SecretStr():
            return _as_json(value.get_secret_value())
        case str():
            return value.encode(errors="replace").decode()  # it may hold half of a surrogate pair
        case int():
            return int(value)
        case float():
            return float(value)
        case list() | tuple():
            return [_as_json(item) for item in value]
        case dict() | Mapping():
            return {_as_json(key if isinstance(key, str) else str(key)): _as_json(item) for key, item in value.items()}
    return {}


def _causes(error: Misfit) -> list[Misfit]:
    """For a union, the faults of the one variant whose constants match, if there is one."""
    import jsonschema_rs

    kinds = jsonschema_rs.ValidationErrorKind
    if isinstance(error.kind, kinds.AnyOf | kinds.OneOfNotValid):
        meant = [faults for faults in error.kind.context if not any(fault.kind.name == "const" for fault in faults)]
        if len(meant) == 1:
            return [cause for fault in meant[0] for cause in _causes(fault)]
    return [error]


def _word(error: Misfit, originals: Mapping[str, str]) -> str:
    keyword = error.kind.name
    if keyword == "required":
        return f"{error.kind.value!r} is a required property"
    if keyword in ("anyOf", "oneOf"):
        return "it must match exactly one of the variants" if keyword == "oneOf" else "it matches none of the variants"
    if keyword not in _QUOTED:
        return error.message
    expected = error.kind.value
    if keyword == "type" and len(expected) == 1:
        expected = expected[0]
    if keyword == "pattern":
        expected = originals.get(expected, expected)
    return f"it must meet {keyword}: {json.dumps(expected, default=str):.200}"


def _detail(path: list[str | int], message: str) -> InitErrorDetails:
    kind = PydanticCustomError("schema", "{message}", {"message": message})
    return InitErrorDetails(type=kind, loc=tuple(path), input=None)
