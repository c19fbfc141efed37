"""Choosing a model: the first candidate, in a fixed order, that passes the gate."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from pydantic import AwareDatetime

from agentroster._values.policies import AgentModelPolicy, ModelResolverPolicy
from agentroster.models.entries import Record

VERSION = 1
"""Goes up when the same policies would choose differently."""

Step = Literal[
    "override", "previous", "parent", "hint", "agent_default", "scope_default", "agent_fallback", "scope_fallback"
]


class ResolvedModel(Record):
    """Which model was chosen, and why. Store it as JSON, and pass it back as `previous` or `parent`."""

    version: Literal[1] = 1
    name: str
    """The registered name, never an alias, so that it means the same after aliases have moved."""
    provider: str | None = None
    model_id: str | None = None
    catalog_entry: str | None = None
    catalog_snapshot: str | None = None
    source: Step
    requested: str
    """The name, alias, label or tag that led to it."""
    selected_at: AwareDatetime
    required_capabilities: tuple[str, ...] = ()
    context_tokens: int | None = None
    fallback_from: str | None = None
    """The first choice, if that was rejected."""
    inheritable: bool = False
    resolver_version: int = VERSION


class Candidate(NamedTuple):
    """What the gate needs to know of a model. `refusal` is a reason and its detail, from the scope's layers."""

    name: str
    refusal: tuple[str, str] | None = None
    provider: str | None = None
    model_id: str | None = None
    capabilities: Collection[str] = ()
    context_window: int | None = None


class Preference(NamedTuple):
    source: Step
    requested: str
    record: ResolvedModel | None = None


class Rejection(NamedTuple):
    model: str
    source: Step
    reason: str
    detail: str

    def __str__(self) -> str:
        return f"{self.model} ({self.source}): {self.detail}"


def preferences(
    agent: AgentModelPolicy,
    scopes: Sequence[ModelResolverPolicy],
    override: str | None,
    previous: ResolvedModel | None,
    parent: ResolvedModel | None,
) -> Iterator[Preference]:
    """What to try, in order. The scope's default and order are those of the last of `scopes` to have one."""
    if override is not None:
        yield Preference("override", override)
    if previous and agent.reuse_resolved_model:
        yield Preference("previous", previous.name, previous)
    if parent and parent.inheritable and agent.inherit_parent_model:
        yield Preference("parent", parent.name, parent)
    for hint in sorted(agent.hints, key=lambda hint: -hint.priority):
        yield Preference("hint", hint.model)
    if agent.default_model:
        yield Preference("agent_default", agent.default_model)
    if default := scope_default(scopes):
        yield Preference("scope_default", default)
    for name in agent.fallback_models:
        yield Preference("agent_fallback", name)
    for name in next((scope.fallback_order for scope in reversed(scopes) if scope.fallback_order), ()):
        yield Preference("scope_fallback", name)


def scope_default(scopes: Sequence[ModelResolverPolicy]) -> str | None:
    return next((scope.default_model for scope in reversed(scopes) if scope.default_model), None)


def gate(
    candidate: Candidate, capabilities: Collection[str], context_tokens: int | None, record: ResolvedModel | None = None
) -> tuple[str, str] | None:
    """The reason and its detail, if the candidate may not be used. It is the same however it was reached."""
    if candidate.refusal:
        return candidate.refusal
    if record and (record.provider, record.model_id) != (candidate.provider, candidate.model_id):
        return "changed", f"it was {record.provider}/{record.model_id}, and the name now means another model"
    if missing := [name for name in capabilities if name not in candidate.capabilities]:
        return "missing_capability", f"it is not known to have {', '.join(missing)}"
    if context_tokens is None or (candidate.context_window or -1) >= context_tokens:
        return None
    if candidate.context_window is None:
        return "context_unknown", "its context window is not known"
    return (
        "context_too_small",
        f"its context window is {candidate.context_window} tokens, and {context_tokens} are needed",
    )


def choose(
    wanted: Iterator[Preference],
    candidates_for: Callable[[Preference], Iterator[Candidate]],
    capabilities: Collection[str],
    context_tokens: int | None,
) -> tuple[tuple[Preference, Candidate] | None, list[Rejection]]:
    """The winner, if there is one, and all that were rejected before it."""
    rejections: list[Rejection] = []
    for preference in wanted:
        for candidate in candidates_for(preference):
            if (refusal := gate(candidate, capabilities, context_tokens, preference.record)) is None:
                return (preference, candidate), rejections
            rejections.append(Rejection(candidate.name, preference.source, *refusal))
    return None, rejections
