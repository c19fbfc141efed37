"""Named AI components in a dependency-injector container, isolated per tenant, request and test."""

from agentroster.components.config import RunConfig
from agentroster.components.content import Link, Media, ToolResult
from agentroster.components.descriptors import ComponentDescriptor, ComponentMetadata
from agentroster.components.ids import ComponentId
from agentroster.components.policies import AgentModelPolicy, ModelHint, ModelResolverPolicy
from agentroster.components.tenant import Tenant
from agentroster.container.components import Components
from agentroster.container.container import RegistryContainer
from agentroster.events.envelope import RegistryEvent
from agentroster.events.filters import EventFilter
from agentroster.events.payloads import Content
from agentroster.models.entries import CatalogEntry, Prices, PriceTier
from agentroster.models.resolver import ResolvedModel
from agentroster.models.snapshots import CatalogSnapshot
from agentroster.models.usage import ModelRequest, ModelUsage
from agentroster.providers.refs import Ref
from agentroster.providers.sources import Component, Required
from agentroster.registry.middleware import Call
from agentroster.registry.registry import Registry
from agentroster.registry.snapshot import Snapshot
from agentroster.registry.stores import ObservedStore
from agentroster.registry.streams import Stream
from agentroster.registry.view import View
from agentroster.scopes.own_context import own_context

__all__ = [
    "AgentModelPolicy",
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
    "Required",
    "ResolvedModel",
    "RunConfig",
    "Snapshot",
    "Stream",
    "Tenant",
    "ToolResult",
    "View",
    "own_context",
]
