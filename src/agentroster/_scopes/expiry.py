"""Instances with a `ttl`. No timer runs: a lookup that may meet one first retires those whose time is up."""

from __future__ import annotations

import math
from time import monotonic
from typing import Any

from agentroster._graph.nodes import Node
from agentroster._names.layers import RUN
from agentroster._scopes import reaper
from agentroster._scopes.scope import Scope
from agentroster._values.descriptors import in_seconds
from agentroster.errors import InvalidDefinition


def end_of_ttl(node: Node, instance: Any) -> float:
    """When a new instance stops being served. It may call the app's function, so do not hold the lock."""
    ttl = node.definition.options["ttl"]
    if callable(ttl) and (ttl := ttl(instance)) is None:
        return math.inf
    if (seconds := in_seconds(ttl)) is None:
        label = node.definition.id.label
        raise InvalidDefinition(f"the ttl of {label} gave a {type(ttl).__name__}, and not a number of seconds")
    return monotonic() + seconds


def is_due(scope: Scope) -> bool:
    """Whether a ttl may have ended in one of `scope.homes()`. A warm `get` asks this, so it makes no list."""
    now, member, tenant = monotonic(), scope.member, scope.tenant
    if member is not None and (member.expires_at <= now or member.parent.expires_at <= now):
        return True
    if scope.expires_at <= now or scope.owner.expires_at <= now or (tenant is not None and tenant.expires_at <= now):
        return True
    return scope.level > RUN and scope.parent is not None and is_due(scope.parent)


def retire_expired(homes: list[Scope]) -> None:
    now = monotonic()
    for home in homes:
        if home.expires_at <= now:
            with home.owner.lock:
                if expired := {each.node for each in home.instances() if each.expires_at <= now}:
                    reaper.retire_nodes(home, expired, stay_open=not home.run)
                home.expires_at = min((each.expires_at for each in home.instances()), default=math.inf)
