"""Named AI components in a dependency-injector container, isolated per tenant, request and test."""

from agentroster._approval import Approval
from agentroster._container.components import Components
from agentroster._container.container import RegistryContainer
from agentroster._gate.middleware import Call
from agentroster._gate.streams import Stream
from agentroster._providers.refs import Key, Ref
from agentroster._providers.sources import Component, Required
from agentroster._registry.registry import Registry
from agentroster._registry.snapshot import Snapshot
from agentroster._registry.stores import ObservedStore
from agentroster._registry.usage import BudgetState, UsageView
from agentroster._registry.view import View
from agentroster._scopes.own_context import own_context
from agentroster._values.config import RunConfig
from agentroster._values.content import Link, Media, ToolResult
from agentroster._values.descriptors import ComponentDescriptor, ComponentMetadata
from agentroster._values.ids import ComponentId
from agentroster._values.policies import AgentModelPolicy, ModelHint, ModelResolverPolicy
from agentroster._values.releases import Release, VersionChoice
from agentroster._values.tenant import Tenant
from agentroster.events.envelope import RegistryEvent
from agentroster.events.filters import EventFilter
from agentroster.events.payloads import Content
from agentroster.models.entries import CatalogEntry, Prices, PriceTier
from agentroster.models.resolver import ResolvedModel
from agentroster.models.snapshots import CatalogSnapshot
from agentroster.models.spending import Spend
from agentroster.models.usage import ModelRequest, ModelUsage

__all__ = [
    "AgentModelPolicy",
    "Approval",
    "BudgetState",
    "Call",
    "CatalogEntry",
    "CatalogSnapshot",
    "Component",
    "ComponentDescriptor",
    "ComponentId",
    "ComponentMetadata",
    "Components",
    "Content",
    "EventFilter",
    "Key",
    "Link",
    "Media",
    "ModelHint",
    "ModelRequest",
    "ModelResolverPolicy",
    "ModelUsage",
    "ObservedStore",
    "PriceTier",
    "Prices",
    "Ref",
    "Registry",
    "RegistryContainer",
    "RegistryEvent",
    "Release",
    "Required",
    "ResolvedModel",
    "RunConfig",
    "Snapshot",
    "Spend",
    "Stream",
    "Tenant",
    "ToolResult",
    "UsageView",
    "VersionChoice",
    "View",
    "own_context",
]
