"""Gating an agent that a gated one runs directly, as a tool does that delegates.

Pydantic AI hands no capability down and has no hook for the start of a run. So `Agent.iter`, where every run starts,
is wrapped. Outside a gated agent the wrapper changes nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from pydantic_ai import Agent
from pydantic_ai.capabilities import AbstractCapability

from agentroster.adapters import calling_registry
from agentroster.integrations.pydantic_ai.capability import InRun, RegistryCapability


def gate_nested_agents() -> None:
    original: Any = Agent.iter

    @functools.wraps(original)
    def iter(agent: Agent[Any, Any], *args: Any, **options: Any) -> Any:
        if registry := calling_registry():
            given = options.get("capabilities") or ()
            if not (_has_gate(given) or _has_gate([agent.root_capability])):
                options["capabilities"] = [*given, RegistryCapability(registry)]
        return original(agent, *args, **options)

    Agent.iter = iter  # type: ignore[method-assign,assignment]


def _has_gate(capabilities: Iterable[Any]) -> bool:
    leaves: list[Any] = []
    for capability in capabilities:
        if isinstance(capability, AbstractCapability):
            capability.apply(leaves.append)
    return any(isinstance(leaf, RegistryCapability | InRun) for leaf in leaves)
