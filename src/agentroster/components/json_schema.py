"""Checking values against a JSON Schema that was given by hand. It never fetches a `$ref`.

`jsonschema` is imported inside the functions, since most apps have no such schema.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import SecretStr, ValidationError
from pydantic_core import InitErrorDetails, PydanticCustomError

from agentroster.components.faults import word_faults
from agentroster.components.frozen import thaw
from agentroster.errors import InvalidDefinition, InvalidSchema


def schema_faults(schema: Any) -> list[str]:
    from jsonschema import Draft202012Validator
    from jsonschema.validators import validator_for

    cls = validator_for(schema, default=Draft202012Validator) if isinstance(schema, dict) else Draft202012Validator
    errors = cls(cls.META_SCHEMA, format_checker=cls.FORMAT_CHECKER).iter_errors(schema)
    faults = {f"#/{'/'.join(map(str, error.path))}: {error.message}" for error in errors}
    return sorted(faults | {f"{ref} is outside the schema, and is never fetched" for ref in _outside_refs(schema)})


def _outside_refs(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(ref := value.get("$ref"), str) and not ref.startswith("#"):
        yield ref
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _outside_refs(item)


class SchemaCheck:
    def __init__(self, name: str, schema: Mapping[str, Any]) -> None:
        from jsonschema import Draft202012Validator
        from jsonschema.validators import validator_for
        from referencing import Registry

        self._name, schema = name, thaw(schema)
        if faults := schema_faults(schema):
            raise InvalidSchema(f"{name} has an invalid schema: {faults[0]}")
        self._validator = validator_for(schema, default=Draft202012Validator)(schema, registry=Registry())

    def __call__(self, value: Any) -> None:
        """Raise pydantic's `ValidationError`, as a signature does. It names fields, and never shows a value."""
        from referencing.exceptions import Unresolvable

        try:
            errors = [cause for error in self._validator.iter_errors(_revealed(value)) for cause in _causes(error)]
        except Unresolvable as error:
            raise InvalidSchema(f"{self._name} has a schema whose $ref {error.ref} leads nowhere") from None
        if details := [_detail(error) for error in errors[:20]]:
            raise ValidationError.from_exception_data(self._name, details, hide_input=True)

    def check_credential(self, value: Any, where: str) -> None:
        """The same for a credential, where a misfit is a fault of the set-up and not of the caller."""
        try:
            self(value)
        except ValidationError as error:
            faults = word_faults(error.errors())
            raise InvalidDefinition(f"{self._name} does not fit its schema {where}: {faults}") from None


def _revealed(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _revealed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_revealed(item) for item in value]
    return value.get_secret_value() if isinstance(value, SecretStr) else value


def _causes(error: Any) -> list[Any]:
    """For a union, the faults of the one variant whose constants match, if there is one."""
    variants: dict[int, list[Any]] = {}
    for inner in error.context:
        variants.setdefault(inner.relative_schema_path[0], []).append(inner)
    meant = [faults for faults in variants.values() if not any(fault.validator == "const" for fault in faults)]
    return [cause for fault in meant[0] for cause in _causes(fault)] if len(meant) == 1 else [error]


def _detail(error: Any) -> InitErrorDetails:
    if error.validator in ("required", "additionalProperties", "unevaluatedProperties"):
        message = error.message  # these name keys only
    elif error.validator in ("anyOf", "oneOf"):
        message = "it matches none of the variants"
    else:
        message = f"it must meet {error.validator}: {json.dumps(error.validator_value, default=str)[:200]}"
    kind = PydanticCustomError("schema", "{message}", {"message": message})
    return InitErrorDetails(type=kind, loc=tuple(error.absolute_path), input=None)
