"""Pydantic AI agents that follow the current scope, and report into its events."""

from agentroster._system.extras import needs_extra

with needs_extra("pydantic-ai"):
    import pydantic_ai  # noqa: F401

from agentroster.adapters import read_pauses_with
from agentroster.adapters.pools import carry_runs_into_pools
from agentroster.integrations.pydantic_ai.agents import Prompt, adapt, build_agent
from agentroster.integrations.pydantic_ai.approvals import read_pause
from agentroster.integrations.pydantic_ai.capability import RegistryCapability, resolve_without_tasks
from agentroster.integrations.pydantic_ai.clients import keep_shared_clients_open
from agentroster.integrations.pydantic_ai.direct import gate_direct_requests
from agentroster.integrations.pydantic_ai.embeddings import gate_embeddings
from agentroster.integrations.pydantic_ai.nested import gate_nested_agents
from agentroster.integrations.pydantic_ai.schemas import rewrite_schemas_once
from agentroster.integrations.pydantic_ai.threads import use_tenants_threads
from agentroster.integrations.pydantic_ai.toolsets import RegistryToolset

gate_nested_agents()
gate_direct_requests()
gate_embeddings()
resolve_without_tasks()
rewrite_schemas_once()
use_tenants_threads()
keep_shared_clients_open()
carry_runs_into_pools()
read_pauses_with(read_pause)

__all__ = ["Prompt", "RegistryCapability", "RegistryToolset", "adapt", "build_agent"]
