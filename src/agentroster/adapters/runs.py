"""Runs and tenants, for code that serves requests or keeps data for them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from agentroster._app.blocks import RunBlock
from agentroster._registry.layers import has_tenants
from agentroster._registry.registry import Registry
from agentroster._scopes.context import within
from agentroster._scopes.position import locate
from agentroster._values.config import RunConfig
from agentroster._values.ids import ADDITIVE, KINDS
from agentroster.errors import UnknownTenant


def known_tenants(registry: Registry) -> list[str]:
    """Every tenant's id. A function cannot be listed, so then those that are loaded."""
    return registry._app.tenants.known()


def request_run(
    registry: Registry, tenant: str | None = None, user: str | None = None, *, anonymous: bool = False, **options: Any
) -> RunBlock[Registry]:
    """The run for a request from outside, with the `options` of `registry.run`.

    It is never a child, since a server may start a request in the context of the one before it. In a registry with
    tenants, a request without one raises `UnknownTenant` unless it may be `anonymous`.
    """
    if tenant is None and has_tenants(registry) and not anonymous:
        raise UnknownTenant("the request names no tenant")
    if tenant is not None:
        options["tenant"] = tenant
    if user is not None:
        options["user"] = user
    return registry.run(parent=None, **options)


def quiet_run(registry: Registry, tenant: str | None = None, user: str | None = None) -> RunBlock[Registry]:
    """A root run that only looks at what a caller has. It reports neither its start nor its end."""
    run = request_run(registry, tenant, user, anonymous=True)
    run.is_quiet = True
    return run


def serve_sync(registry: Registry) -> None:
    """Say that this process serves the registry from sync code, so that async listeners need no `async with`.

    They run on the loop of `invoke_sync`, which starts when it is first needed. Call it again after a fork, or simply
    before each request.
    """
    registry._app.listen_without_a_loop()


def outside_any_run() -> AbstractContextManager[None]:
    """A block that is in no run of any registry, whatever context it was started in."""
    return within(None)


def require_run(registry: Registry, what: str) -> RunConfig:
    """The current config. In a registry with tenants, a context without a run raises a `ScopeError` about `what`."""
    locate(registry._app, registry._bound, what)
    return registry.config


def current_config(registry: Registry) -> RunConfig | None:
    """The config of the run that this code is in, even if it has ended. `None` where the context has no run."""
    here = locate(registry._app, registry._bound).untied.keeper
    if here is registry._app:
        return None
    return here.config if here.closed else registry.config


def access_digest(registry: Registry) -> str:
    """Differs between scopes that may use other components or versions, and is the same in every process."""
    scope = locate(registry._app, registry._bound, "what the scope may use").tie()
    table = scope.current_table()
    digest: str | None = table.memo.get("access")
    if digest is None:
        kinds = [kind for kind in KINDS.values() if kind not in ADDITIVE]
        visible = sorted(str(each.declared.id) for kind in kinds for each in table.visible(kind) if each.declared)
        layers = [each.own() for each in scope.chain()]
        filters = [(_in_order(each.allow), _in_order(each.deny)) for each in layers if each.allow or each.deny]
        policies = [(each.allowed_models, each.denied_models) for each in table.policies()]
        released = [str(choice.id) for choice in table.released()]
        told = repr((visible, filters, policies, *released))
        digest = table.memo["access"] = hashlib.sha256(told.encode()).hexdigest()
    return digest


def _in_order(lists: Any) -> list[tuple[str, list[str]]]:
    return sorted((view, sorted(patterns)) for view, patterns in lists.items())


@contextmanager
def on_invalidate(registry: Registry, tell: Callable[[str | None, str | None, str | None], None]) -> Iterator[None]:
    """Within the block, `tell` gets the tenant, user and thread of each `registry.tenants.invalidate`.

    It must neither wait nor raise.
    """
    hearers = registry._app.tenants.on_invalidate
    hearers.append(tell)
    try:
        yield
    finally:
        hearers.remove(tell)
