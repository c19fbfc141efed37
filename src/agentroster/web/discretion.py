"""What is kept from a tenant's own caller: the operator's components, and any trace of what the tenant is denied."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from agentroster._values.frozen import freeze
from agentroster._values.ids import ADDITIVE, ComponentId
from agentroster.adapters import ComponentRecord
from agentroster.adapters.listing import Listing
from agentroster.errors import InvalidName
from agentroster.events.envelope import RegistryEvent
from agentroster.events.kinds import OPERATORS_ONLY

WITH_VERSIONS = ("run.started", "agent.started", "graph.started")
"""The kinds of event that tell which versions releases have chosen."""

_OPERATORS_KINDS = {"listener.failed", "tool.unknown", *OPERATORS_ONLY}
_REJECTIONS = ("model.resolution_candidate_rejected", "model.override_skipped")
_OF_ABSENT_MODELS = ("denied", "not_allowed", "not_registered")


def is_for_operators(event: RegistryEvent) -> bool:
    """Listeners and middleware serve every tenant, and a refusal names what the tenant must not know of."""
    if event.kind in _REJECTIONS:
        return event.payload.get("reason") in _OF_ABSENT_MODELS
    return event.kind in _OPERATORS_KINDS or (event.component is not None and event.component.kind in ADDITIVE)


def tells_of_all_users(event: RegistryEvent) -> bool:
    """The warning of a tenant's budget falls in one user's run, but has what all of them have spent."""
    return event.kind == "budget.nearly_spent" and event.payload.get("by") != "user"


def tenants_event(event: RegistryEvent) -> RegistryEvent:
    """Without the models that were passed over, and without why it has its versions, which may be a denial."""
    changes: dict[str, Any] = {}
    payload, resolved = event.payload, event.payload.get("resolved_model")
    if event.kind == "model.resolved" and payload.get("fallback_from"):
        changes["fallback_from"] = None
    if isinstance(resolved, Mapping) and resolved.get("fallback_from"):
        changes["resolved_model"] = {**resolved, "fallback_from": None}
    if payload.get("error") == "NoModelAvailable":
        changes["error_message"] = "no model is available"
    tells_versions = event.kind in WITH_VERSIONS and "versions" in payload
    if not changes and not tells_versions:
        return event
    shown = {**payload, **changes}
    if tells_versions:
        del shown["versions"]
    return event.model_copy(update={"payload": freeze(shown)})


def tenants_record(record: ComponentRecord, listing: Listing) -> ComponentRecord | None:
    """Without the components that it asks for and the tenant lacks. A listener's filter may name other tenants."""
    if record.id.kind in ADDITIVE:
        return None
    metadata = {name: value for name, value in record.metadata.items() if name != "model_policy"}
    for field, kind in (("tools", "tool"), ("models", "model")):
        if field in metadata:
            metadata[field] = [name for name in metadata[field] if _is_known(name, kind, listing)]
    dependencies = tuple(id for id in record.dependencies if listing.has(id.key))
    return record.model_copy(update={"dependencies": dependencies, "metadata": metadata})


def _is_known(name: str, kind: str, listing: Listing) -> bool:
    try:
        return listing.has(ComponentId(name, kind))
    except InvalidName:
        return True  # a pattern, which names no component
