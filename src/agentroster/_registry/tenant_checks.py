"""The problems of one tenant: all of a draft's, and the lists and pins that name nothing when it loads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import cast

from agentroster._app.app import App
from agentroster._registry.listed_names import unknown_names
from agentroster._registry.usability import release_problems
from agentroster._registry.validation import problems_in, unknown_models
from agentroster._scopes.context import within
from agentroster._scopes.scope import TenantScope
from agentroster._values.settings import did_you_mean
from agentroster._values.tenant import Tenant
from agentroster.errors import ComponentNotFound, MissingDependency, RegistryError
from agentroster.events.failures import log_failure, logger


def check_draft(app: App, id: str, draft: Tenant) -> list[RegistryError]:
    """What the app has wrong by itself is left out, except for dependencies, which this tenant could supply."""
    try:
        scope = app.tenants.make(id, draft)
    except RegistryError as error:
        return [error]
    of_app = {key for key, problem in problems_in(app) if not isinstance(problem, MissingDependency)}
    found = dict(problems_in(scope)) | dict(unknown_names(scope, scope, namespaces=True))
    problems = [problem for key, problem in found.items() if key not in of_app]
    problems += _misspelt(scope)
    return problems


def report_unknown_names(scope: TenantScope) -> None:
    """The tenant loads all the same: a plan may deny a tool that the app has since dropped.

    The event is the app's and not the tenant's, since its hints may name what the tenant must not see.
    """
    app = cast(App, scope.owner)
    try:
        problems: list[RegistryError] = [problem for _, problem in unknown_names(scope, scope, namespaces=True)]
        if scope.own().policies:
            problems += [problem for key, problem in unknown_models(scope) if isinstance(key, tuple) and scope in key]
        problems += _misspelt(scope)
        for pin in scope.own().releases:
            problems += release_problems(pin, scope.plain_table(), scope)
        for problem in problems:
            logger.warning("%s", problem)
        if problems:
            payload = {"tenant": scope.id, "problems": [str(problem) for problem in problems]}
            with within(None):  # the load may have been started inside another tenant's run
                app.reporter.emit(app, "registry.validation_failed", None, payload)
    except RegistryError as error:
        log_failure("checking a tenant that was loaded", error)


def _misspelt(scope: TenantScope) -> Iterator[ComponentNotFound]:
    """Credentials and prompts that were probably meant to replace the app's, which would go on serving in silence.

    A name that is like none of the app's is left alone, since the app's code may ask for it.
    """
    app, own = scope.owner, scope.own()
    with app.lock:
        keys = app.own().entries
        new = [each.id for each in own if each.id.kind in ("credential", "prompt") and each.id.key not in keys]
        inherited = [each.id for each in app.own() if each.id.key not in own.entries] if new else []
    for id in new:
        if hint := did_you_mean(id.path, (other.path for other in inherited if other.kind == id.kind)):
            table = scope.plain_table()
            is_used = any(needed.key == id.key for each in table.definitions() for needed in each.dependencies())
            if not is_used and len(table.follow(id)) == 1:
                message = f"{id.label} replaces nothing {scope.label}, and no component takes it.{hint}"
                yield ComponentNotFound(message, id=id, tenant=scope.id)
