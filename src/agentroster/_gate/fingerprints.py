"""A digest of a call, which is the same in every process and differs for any other arguments."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections import deque
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from enum import Enum
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from agentroster._values.config import RunConfig
from agentroster._values.ids import ComponentId
from agentroster.errors import TypeMismatch


class Validations(NamedTuple):
    """A tool's arguments as they were given, and what became of them in two validations."""

    given: Mapping[str, Any]
    first: Mapping[str, Any]
    second: Mapping[str, Any]


def digest_of(id: ComponentId, input: Any, config: RunConfig) -> str:
    """Raises `TypeMismatch` if the input holds something whose value cannot be read.

    Apps and checkpoints store digests while a person decides. If the formula changed, they would be asked again.
    """
    with _reading(id):
        return _hashed([config.tenant, config.user, id, _plain(input)])


def steady_digest_of(id: ComponentId, input: Any, config: RunConfig, validations: Validations) -> str | None:
    """A digest that leaves out what is new each time that the arguments are validated, as a random default is.

    It has the arguments as they were given instead. It is `None` if nothing is new each time.
    """
    with _reading(id):
        first, second = ({name: _plain(value) for name, value in each.items()} for each in validations[1:])
        if first == second or not isinstance(input, Mapping):
            return None
        steady = {name: _steady(_plain(value), first.get(name), second.get(name)) for name, value in input.items()}
        return _hashed([config.tenant, config.user, id, _plain(steady), _plain(validations.given)])


def _steady(value: Any, first: Any, second: Any) -> Any:
    """`value` without the parts that it has from the first validation, and that are different in the second."""
    if first == second:
        return value
    if all(isinstance(each, list) for each in (value, first, second)) and len(value) == len(first) == len(second):
        return list(map(_steady, value, first, second))
    return ["new each time"] if value == first else value


def _hashed(call: list[Any]) -> str:
    return hashlib.sha256(json.dumps(call).encode()).hexdigest()


@contextmanager
def _reading(id: ComponentId) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise TypeMismatch(f"{id.label} cannot be approved: its input contains itself, or nests too deep") from None
    except _Opaque as opaque:
        raise TypeMismatch(f"{id.label} cannot be approved: its input holds a {opaque}, which is not data") from None


class _Opaque(Exception):
    """Has the name of a class whose instances cannot be told apart."""


def _plain(value: Any) -> Any:
    """JSON that says what each value is. A model's own JSON would not do, since it may mask or leave out fields."""
    cls = type(value).__qualname__
    if isinstance(value, Enum):
        return ["enum", cls, _plain(value.value)]
    if value is None or isinstance(value, str | bool | float):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]
    if isinstance(value, Mapping):
        return ["mapping", sorted(([_plain(key), _plain(item)] for key, item in value.items()), key=_first_as_text)]
    if isinstance(value, Set):
        return ["set", sorted(map(_plain, value), key=json.dumps)]
    if isinstance(value, list | tuple | deque):
        return ["list", [_plain(item) for item in value]]
    if isinstance(value, BaseModel):  # which fields were set matters to a tool that applies only those
        return ["model", cls, _plain(vars(value)), _plain(value.model_extra), sorted(value.model_fields_set)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ["dataclass", cls, _plain({each.name: getattr(value, each.name) for each in dataclasses.fields(value)})]
    if hasattr(type(value), "get_secret_value"):
        return ["secret", _plain(value.get_secret_value())]
    if isinstance(value, Iterator):  # reading it would leave nothing for the call
        raise _Opaque(cls)
    try:
        return ["value", cls, to_jsonable_python(value)]
    except ValueError:
        raise _Opaque(cls) from None


def _first_as_text(pair: list[Any]) -> str:
    return json.dumps(pair[0])
