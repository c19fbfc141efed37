"""What a tenant or a run may declare, and the check that turns it into frozen values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from typing import Any, TypedDict

from agentroster._values.access import Patterns, parse_patterns
from agentroster._values.frozen import freeze_mapping, freeze_strings
from agentroster._values.ids import KINDS, ComponentId, HasId
from agentroster._values.limits import Limit, check_limits, check_own_limits
from agentroster._values.policies import ModelResolverPolicy
from agentroster._values.signatures import is_async
from agentroster.errors import DuplicateComponent, InvalidDefinition

APPROVABLE = ("agents", "graphs", "tools")

Sources = dict[ComponentId, Any]

ByName = Mapping[Any, Any]
"""Sources by name or by `Key`. The type of a mapping's keys is invariant, so a union would refuse `dict[str, ...]`."""


class _LayerOptions(TypedDict, total=False):
    """What every layer may be given, but for `credentials`, which `Registry.run` names in its signature."""

    agents: ByName
    graphs: ByName
    models: ByName
    tools: ByName
    prompts: ByName
    stores: ByName
    middleware: ByName
    listeners: ByName
    model_policy: ModelResolverPolicy | None


class OverrideOptions(_LayerOptions, total=False):
    """The keywords of `Registry.override`, beside `everywhere` and `create`."""

    credentials: ByName


class _ScopeOptions(_LayerOptions, total=False):
    tags: Iterable[str] | None
    metadata: Mapping[str, Any] | None
    configurable: Mapping[str, Any] | None
    allow: Mapping[str, Iterable[str | HasId]] | None
    deny: Mapping[str, Iterable[str | HasId]] | None
    approve: Mapping[str, Iterable[str | HasId]] | None
    limits: Iterable[Limit] | None
    resolver: Callable[[ComponentId], Any] | None
    max_concurrency: int | None
    recursion_limit: int | None


class TenantOptions(_ScopeOptions, total=False):
    """The keywords of `Tenant`."""

    credentials: ByName
    catalog: Iterable[Any] | None


class FurtherRunOptions(_ScopeOptions, total=False):
    """The keywords that `Registry.run` does not name in its signature."""

    local_tags: Iterable[str] | None
    local_metadata: Mapping[str, Any] | None


class RunOptions(FurtherRunOptions, total=False):
    """The keywords of `Registry.run`, beside `tenant` and `parent`."""

    credentials: ByName
    user: str | None
    thread_id: str | None


def _text(name: str, value: object) -> object:
    if value is not None and not isinstance(value, str):
        raise InvalidDefinition(f"{name} must be a string, not {type(value).__name__}")
    return value


def _limit(name: str, value: object) -> object:
    if value is not None and (type(value) is not int or value < 1):
        raise InvalidDefinition(f"{name} must be a whole number of at least 1, not {value!r}")
    return value


def check_policy(name: str, value: Any) -> Any:
    if not isinstance(value, ModelResolverPolicy | None):
        raise InvalidDefinition(f"{name} must be a ModelResolverPolicy here, not a {type(value).__name__}")
    return value


def check_approve(name: str, lists: Any) -> Patterns:
    """Only what is invoked can wait for a person. A list for anything else would protect nothing."""
    for view in lists if isinstance(lists, Mapping) else ():
        if view not in APPROVABLE:
            raise InvalidDefinition(f"{name} cannot cover {view!r}. It takes: {', '.join(APPROVABLE)}")
    return parse_patterns(name, lists)


def settings_of_app(limits: Iterable[Limit] | None, approve: Any) -> Mapping[str, Any]:
    """The registry's own `limits` and `approve`, as a tenant's settings have them. Empty if it has neither."""
    settings = {"limits": check_limits("limits", limits), "approve": check_approve("approve", approve)}
    return {name: value for name, value in settings.items() if value}


CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "user": _text,
    "thread_id": _text,
    "tags": freeze_strings,
    "local_tags": freeze_strings,
    "metadata": freeze_mapping,
    "local_metadata": freeze_mapping,
    "configurable": freeze_mapping,
    "allow": parse_patterns,
    "deny": parse_patterns,
    "approve": check_approve,
    "limits": check_own_limits,
    "model_policy": check_policy,
    "max_concurrency": _limit,
    "recursion_limit": _limit,
}


def split_options(caller: str, options: Mapping[str, Any], accepted: type) -> tuple[dict[str, Any], Sources]:
    """Check keywords against the `accepted` TypedDict. Returns the frozen settings and the sources."""
    settings: dict[str, Any] = {}
    sources: Sources = {}
    for name, value in options.items():
        if name not in accepted.__annotations__:
            raise TypeError(f"{caller} takes no {name!r}.{did_you_mean(name, accepted.__annotations__)}")
        if value is None:
            continue
        if name in KINDS:
            sources.update(parse_sources(KINDS[name], value))
        elif name == "catalog":
            settings[name] = tuple(value)
        elif name == "resolver":
            if not callable(value) or is_async(value):
                raise InvalidDefinition("resolver must be a sync function from an id to a source or None")
            settings[name] = value
        else:
            settings[name] = CHECKS[name](name, value)
    return settings, sources


def parse_sources(kind: str, named: ByName) -> Sources:
    if not isinstance(named, Mapping):
        raise InvalidDefinition(f"{kind} components are a mapping by name, not a {type(named).__name__}")
    sources: Sources = {}
    for name, source in named.items():
        if (id := ComponentId(name, kind)) in sources:
            raise DuplicateComponent(f"{id.label} is given twice: {name!r} is another spelling of it", id=id)
        sources[id] = source
    return sources


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no known word is close."""
    close = get_close_matches(word, list(known), n=1)
    return f' Did you mean "{close[0]}"?' if close else ""
