"""The config that the factory of a shared instance sees, which refuses to say what differs among those it serves."""

from __future__ import annotations

from typing import Any

from agentroster._values.config import RunConfig
from agentroster.errors import ScopeError


def _refused(field: str, shared_by: str, lifetime: str) -> Any:
    def refuse(config: RunConfig) -> None:
        raise ScopeError(
            f'config.{field} was read for an instance with the lifetime "{shared_by}", which serves every {lifetime} '
            f'of that {shared_by}. Give the component the lifetime "{lifetime}", or read registry.config at each call'
        )

    return property(refuse)


class UserConfig(RunConfig):
    """A user's. It has no `thread_id`."""

    thread_id = _refused("thread_id", "user", "thread")

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __repr__(self) -> str:
        return f"<RunConfig of user {self.user!r} of tenant {self.tenant!r}>"


class TenantConfig(UserConfig):
    """A tenant's. It has neither a `user` nor a `thread_id`."""

    user = _refused("user", "tenant", "user")
    thread_id = _refused("thread_id", "tenant", "thread")

    def __repr__(self) -> str:
        return f"<RunConfig of tenant {self.tenant!r}>"


def shared_config(config: RunConfig, role: str) -> RunConfig:
    """`config`, as that of a scope with this role."""
    shared = object.__new__({"tenant": TenantConfig, "user": UserConfig}.get(role, RunConfig))
    vars(shared).update(vars(config))
    return shared
