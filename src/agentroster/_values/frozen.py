"""Read-only copies of nested containers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import Any, NoReturn

from agentroster.errors import InvalidDefinition

MAX_DEPTH = 100


def _refuse(self: object, *args: object, **kwargs: object) -> NoReturn:
    raise TypeError("this value is frozen; change a copy of it")


class FrozenDict(dict[Any, Any]):
    """A dict that refuses changes. Being a dict, it compares and serialises like one."""

    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


class FrozenList(list[Any]):
    """The same for a list."""

    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)


EMPTY: Mapping[str, Any] = FrozenDict()


def freeze(value: Any, depth: int = 0) -> Any:
    """Copy dicts, lists and sets, at any depth, into read-only ones. Other objects stay as they are."""
    if type(value) is str:
        return value
    if depth > MAX_DEPTH:
        raise InvalidDefinition(f"a value contains itself, or nests deeper than {MAX_DEPTH} levels")
    if isinstance(value, dict):
        return FrozenDict({key: freeze(item, depth + 1) for key, item in value.items()})
    if isinstance(value, list) or type(value) is tuple:
        return (FrozenList if isinstance(value, list) else tuple)(freeze(item, depth + 1) for item in value)
    return frozenset(value) if isinstance(value, set) else value


def freeze_mapping(name: str, value: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if value is None or value is EMPTY:
        return EMPTY
    if not isinstance(value, Mapping):
        raise InvalidDefinition(f"{name} must be a mapping, not {type(value).__name__}")
    frozen: Mapping[str, Any] = freeze(dict(value))
    return frozen


def freeze_strings(name: str, value: Iterable[str] | None) -> tuple[str, ...]:
    """Distinct strings, in order. A lone string stands for a list of one."""
    if isinstance(value, str):
        return (value,)
    if value is None:
        return ()
    is_in_order = isinstance(value, (tuple, list))
    items = tuple(value) if is_in_order or isinstance(value, Iterable) else (value,)
    for item in items:
        if not isinstance(item, str):
            raise InvalidDefinition(f"{name} must be a list of strings")
    return tuple(dict.fromkeys(items) if is_in_order or not isinstance(value, Set) else sorted(items))


def thaw(value: Any) -> Any:
    """A frozen value as fresh dicts and lists."""
    if type(value) is str:
        return value
    if isinstance(value, dict):
        return {key: thaw(item) for key, item in value.items()}
    return [thaw(item) for item in value] if isinstance(value, list | tuple) else value
