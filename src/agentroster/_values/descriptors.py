"""What can be known about a component without building it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, TypedDict, cast, get_args

from agentroster._values.frozen import FrozenDict, freeze_mapping, freeze_strings, thaw
from agentroster._values.ids import VIEWS, ComponentId, HasId, spelt_out
from agentroster._values.policies import AgentModelPolicy
from agentroster._values.settings import did_you_mean
from agentroster._values.signatures import is_async
from agentroster.errors import InvalidDefinition

Lifetime = Literal["call", "run", "thread", "user", "tenant", "app"]


class _CopiedWhenRead:
    """A field that takes a frozen mapping, and makes its plain copy on first use. That may be large."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, metadata: object, value: Mapping[str, Any] | None) -> None:
        vars(metadata)[self._name] = value

    def __get__(self, metadata: object, owner: type | None = None) -> dict[str, Any] | None:
        if metadata is None:
            return None  # the field's default
        if isinstance(vars(metadata)[self._name], FrozenDict):
            vars(metadata)[self._name] = thaw(vars(metadata)[self._name])
        value: dict[str, Any] | None = vars(metadata)[self._name]
        return value


@dataclass(frozen=True, kw_only=True)
class ComponentMetadata:
    """A component's options for discovery and display, as `descriptor.metadata` has them.

    `schema` and `output_schema` are JSON Schemas, and each descriptor has its own copy. A tool that states none gets
    them, and its description, from its signature and docstring. Fields that belong to another kind keep their defaults.

    `invoke` enforces a tool's `schema` as well as its signature. Patterns are ECMA-262, and a `$ref` is never fetched.
    A hidden component can still be used, unless it is denied.

    A model's `provider` and `model_id` identify it in the catalog. Its `capabilities` add to the catalog's, and its
    `context_window` replaces the catalog's.
    """

    id: ComponentId
    display_name: str
    description: str | None = None
    tags: tuple[str, ...] = ()
    schema: dict[str, Any] | None = None
    output_schema: dict[str, Any] | None = None
    capabilities: tuple[str, ...] = ()
    created_by: str | None = None
    provider: str | None = None
    hidden: bool = False
    extra: dict[str, Any] | None = None
    source: Literal["builtin", "custom_python", "custom_manifest"] | None = None
    """For an agent: whether it comes from code, or from a folder."""
    conversation_starters: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    """For an agent: the tools that it asks for. A scope may offer it fewer."""
    graph: dict[str, Any] | None = cast("Any", _CopiedWhenRead())  # noqa: RUF009
    """For a graph: its nodes and edges."""
    agent_dir: Path | None = None
    model_id: str | None = None
    context_window: int | None = None
    request_defaults: dict[str, Any] | None = None
    model_policy: AgentModelPolicy | None = None
    filter: dict[str, Any] | None = None
    """A listener's `EventFilter`, field by field."""


@dataclass(frozen=True, kw_only=True)
class ComponentDescriptor:
    """One component as the current scope sees it. `describe` and `list` give it without building anything.

    `dependencies` are the ids among its factory's arguments, and those that it declares. A factory's parameter that is
    annotated with this class is given the descriptor of the component being built.
    """

    id: ComponentId
    metadata: ComponentMetadata
    dependencies: tuple[ComponentId, ...] = ()
    event_kinds: tuple[str, ...] = ()
    lifetime: Lifetime | None = None
    """`None` for a plain object and for `Required()`, which are never built."""
    layer: Literal["app", "tenant", "run", "override"] = "app"
    """The layer that supplies it."""
    required: bool = False
    """True while it is a `Required()` that no layer has filled."""


class CommonOptions(TypedDict, total=False):
    """The options that a component of any kind takes."""

    lifetime: Lifetime
    ttl: float | timedelta | Callable[[Any], float | timedelta | None]
    dependencies: Iterable[str | HasId]
    event_kinds: Iterable[str]
    hidden: bool
    display_name: str
    description: str
    tags: Iterable[str]
    schema: Mapping[str, Any]
    output_schema: Mapping[str, Any]
    capabilities: Iterable[str]
    created_by: str
    provider: str
    redact: Callable[[Any], Any]
    extra: Mapping[str, Any]


class _OfferingOptions(CommonOptions, total=False):
    offers: Iterable[str]
    is_resume: Callable[[Any], bool]


class AgentOptions(_OfferingOptions, total=False):
    conversation_starters: Iterable[str]
    models: Iterable[str]
    tools: Iterable[str]
    agent_dir: Path
    origin: Literal["builtin", "custom_python", "custom_manifest"]
    model_policy: AgentModelPolicy


class GraphOptions(_OfferingOptions, total=False):
    graph: Mapping[str, Any]


class ModelOptions(CommonOptions, total=False):
    model_id: str
    context_window: int
    request_defaults: Mapping[str, Any]


class ListenerOptions(CommonOptions, total=False):
    filter: Any
    content: bool
    required: bool
    buffer: int
    overflow: Literal["block", "drop_oldest", "drop_newest", "fail"]


class ComponentOptions(AgentOptions, GraphOptions, ModelOptions, ListenerOptions, total=False):
    """The options of all kinds. `Component` takes any of them, since it does not know its kind yet."""


_OPTIONS_OF: dict[str, type] = {
    "agent": AgentOptions,
    "graph": GraphOptions,
    "model": ModelOptions,
    "listener": ListenerOptions,
}


def check_kind_takes(id: ComponentId, names: Iterable[str]) -> None:
    """Refuse options that belong to other kinds."""
    for name in names:
        if name not in _OPTIONS_OF.get(id.kind, CommonOptions).__annotations__:
            views = (VIEWS[kind] for kind, options in _OPTIONS_OF.items() if name in options.__annotations__)
            raise InvalidDefinition(f"only {' and '.join(views)} take {name}=..., and not {id.label}")


def in_seconds(duration: object) -> float | None:
    """A number or a `timedelta` as seconds, and `None` for anything else."""
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if isinstance(duration, int | float) and not isinstance(duration, bool) and not math.isnan(duration):
        return duration
    return None


def check_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """A frozen copy of a component's options."""
    checked = {}
    for name, value in options.items():
        if name not in (known := ComponentOptions.__annotations__):
            raise InvalidDefinition(f"a component has no option {name!r}.{did_you_mean(name, known)}")
        if value is None:
            continue
        if name == "lifetime" and value not in get_args(Lifetime):
            raise InvalidDefinition(f'lifetime is "call", "run", "thread", "user", "tenant" or "app", not {value!r}')
        if name == "ttl" and (is_async(value) or not (callable(value) or (in_seconds(value) or 0) > 0)):
            raise InvalidDefinition(
                f"ttl is a positive number of seconds, or a sync function that gives one: {value!r}"
            )
        if name == "model_policy" and not isinstance(value, AgentModelPolicy):
            raise InvalidDefinition(f"an agent's model_policy is an AgentModelPolicy, not a {type(value).__name__}")
        if name in ("hidden", "content", "required") and not isinstance(value, bool):
            raise InvalidDefinition(f"{name} is True or False, not {value!r}")
        if name == "context_window" and (type(value) is not int or value < 1):
            raise InvalidDefinition(f"context_window is a number of tokens, not {value!r}")
        if name == "dependencies":
            value = tuple(map(ComponentId, freeze_strings(name, spelt_out(value))))
        elif name in ("event_kinds", "tags", "capabilities", "conversation_starters", "models", "tools", "offers"):
            value = freeze_strings(name, value)
        elif name in ("schema", "output_schema", "request_defaults", "extra", "graph"):
            value = freeze_mapping(name, value)
        checked[name] = value
    return checked
