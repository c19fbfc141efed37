"""`validate`: every problem that can be found without building anything."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

import anyio.to_thread

from agentroster._app.app import App
from agentroster._app.describe import declared_interface
from agentroster._names.layers import Definition
from agentroster._names.model_rules import names_in, provided_as, tags_of
from agentroster._names.recipes import NOTHING
from agentroster._names.tables import Table
from agentroster._registry.budget_checks import budget_problems
from agentroster._registry.listed_names import unknown_names
from agentroster._registry.usability import release_problems, unusable
from agentroster._scopes.lookup import not_found, unfilled
from agentroster._scopes.scope import Scope, TenantScope
from agentroster._values.frozen import thaw
from agentroster._values.ids import KINDS, ComponentId
from agentroster._values.json_schema import SchemaCheck, schema_faults
from agentroster._values.settings import did_you_mean
from agentroster._values.tenant import Tenant
from agentroster.errors import (
    ComponentNotFound,
    DependencyCycle,
    InvalidDefinition,
    InvalidSchema,
    InvalidTenant,
    MissingDependency,
    RegistryError,
    TypeMismatch,
)

_Found = Iterator[tuple[Hashable, RegistryError]]
"""Problems, each with a key that is the same in every scope that has it."""


def validate(app: App, tenant_ids: Iterable[str] | None) -> list[RegistryError]:
    return _validate(app, _listed(tenant_ids), app.tenants.as_loaded)


async def avalidate(app: App, tenant_ids: Iterable[str] | None) -> list[RegistryError]:
    return await anyio.to_thread.run_sync(_validate, app, _listed(tenant_ids), app.tenants.fetch)


def _listed(given: Iterable[str] | None) -> list[str] | None:
    if isinstance(given, str):
        raise TypeMismatch(f"tenants is a list of ids, such as [{given[:128]!r}], and not a string")
    return None if given is None else list(given)


def _validate(app: App, tenant_ids: list[str] | None, scope_of: Callable[[str], TenantScope]) -> list[RegistryError]:
    problems: list[RegistryError] = []
    for_tenants = []
    scopes: list[Scope] = [app]
    try:
        app.notice_changes()  # what the next run would raise
    except RegistryError as error:
        problems.append(error)
    for id in app.tenants.known() if tenant_ids is None else tenant_ids:
        try:
            scopes.append(scope_of(id))
            for_tenants.append(dict(problems_in(scopes[-1])))
        except InvalidTenant as error:  # it does not know whose data it is about
            problems.append(InvalidDefinition(f'tenant "{id}" cannot be loaded, as {error}'))
        except RegistryError as error:
            problems.append(error)
    # What tenants fill in is no problem of the app's, and what all of them share is reported once.
    common = {key: error for key, error in problems_in(app) if all(key in found for found in for_tenants)}
    own = [error for found in for_tenants for key, error in found.items() if key not in common]
    return [*common.values(), *own, *_unknown_tools(app, scopes), *problems]


def _unknown_tools(app: App, scopes: list[Scope]) -> Iterator[ComponentNotFound]:
    """Names that an adapter is to offer to a model, and that no layer has. They would be left out in silence."""
    definitions = dict.fromkeys(each for scope in scopes for each in scope.current_table().definitions())
    known = {each.id.ref for each in definitions if each.id.kind == "tool"}
    for agent in definitions:
        for id in (ComponentId(name, "tool") for name in agent.options.get("offers", ()) if "*" not in name):
            if not any_layer_has(id, scopes) and id.key not in declared_by_tenants(app):
                yield ComponentNotFound(
                    f"{agent.id.label} asks for {id.label}, which no layer has.{did_you_mean(id.ref, known)} "
                    'If runs bring it, declare it as Component(Required(), lifetime="run")',
                    id=id,
                    path=[agent.id],
                )


def any_layer_has(id: ComponentId, scopes: Iterable[Scope]) -> bool:
    """Whether one of the scopes has the component, or a resolver that may supply it, even if a filter hides it."""
    for scope in scopes:
        table = scope.current_table()
        meant = table.follow(id)[-1]
        if any(meant in (each.id, each.id.key) for each in table.definitions()):
            return True
        if any(around.own().resolver for around in scope.chain()):
            return True
    return False


def declared_by_tenants(app: App) -> set[str]:
    """The keys in the layers of the tenants that are loaded, or listed in a mapping."""
    listed = app.tenants._source()
    with app.lock:
        tenants = [scope.declared for scope in app.shared_scopes if isinstance(scope, TenantScope)]
    tenants += listed.values() if isinstance(listed, Mapping) else ()
    return {id.key for tenant in tenants if isinstance(tenant, Tenant) for id in tenant.sources}


def problems_in(scope: Scope) -> _Found:
    table = scope.current_table()
    tenant = scope.tenant.id if scope.tenant else None
    yield from budget_problems(scope)
    graph: dict[ComponentId, list[ComponentId]] = {}
    for lookup in (lookup for kind in KINDS.values() for lookup in table.visible(kind)):
        definition, declared = lookup.definition, lookup.declared
        assert definition is not None and declared is not None
        left_to_tenants = scope.tenant is None and scope.owner.has_tenants
        if definition.required and definition.lifetime != "run" and not left_to_tenants:
            yield (declared, scope), unfilled(declared.id, scope)
        try:
            dependencies = definition.dependencies()
            yield from (((declared, str(error)), error) for error in _schema_problems(declared))
            yield from (((declared, "unusable"), error) for error in filter(None, [unusable(declared)]))
        except RegistryError as error:  # an override in DI has brought in a provider that its source must not have
            yield (definition, str(error)), error
            continue
        if declared.id.kind == "credential" and definition.value is not NOTHING:
            yield from _misfits(definition, table, scope)
        graph[declared.id] = []
        for id in dependencies:
            if found := table.answer(id).declared:
                graph[declared.id].append(found.id)
            elif not table.resolvers(id) and not table.lost(id):  # a lost version is its release's problem
                message = f"{_why_missing(id, table, scope)}\n  needed by {declared.id}"
                yield (declared, id), MissingDependency(message, id=id, path=[declared.id], tenant=tenant)
    for cycle in _cycles(graph):
        message = f"a cycle {scope.label}: {' -> '.join(cycle)}"
        yield frozenset(cycle), DependencyCycle(message, id=cycle[0], path=cycle[:-1], tenant=tenant)
    yield from _dangling(scope)
    for owner in scope.chain():
        yield from unknown_names(owner, scope)
        for release in owner.own().releases:
            for problem in release_problems(release, table, scope):
                yield (release, getattr(problem, "id", None)), problem
    yield from unknown_models(scope)


def _why_missing(id: ComponentId, table: Table, scope: Scope) -> str:
    """Problems are for operators, so unlike a lookup's error this tells of a denial."""
    if refused := table.refusal(id):
        definition, refusal = refused
        return f"{definition.id.label} is denied {scope.label}: {refusal.why}"
    return str(not_found(id, scope))


def _schema_problems(definition: Definition) -> Iterator[InvalidSchema]:
    for name in ("schema", "output_schema"):
        for fault in schema_faults(thaw(definition.options[name])) if name in definition.options else ():
            yield InvalidSchema(f"{definition.id.label} has an invalid {name}: {fault}")
    if definition.id.kind == "tool" and "schema" not in definition.options:
        try:
            if interface := declared_interface(definition):
                interface.input_schema()
        except InvalidSchema as error:
            yield error


def _misfits(credential: Definition, table: Table, scope: Scope) -> _Found:
    """A value that does not fit the schema of the `Required()` that it fills."""
    for other in table.definitions():
        if other.required and other.id.key == credential.id.key and "schema" in other.options:
            try:
                SchemaCheck(other.id.label, other.options["schema"]).check_credential(credential.value, scope.label)
            except RegistryError as error:
                yield (credential, scope), error


def _cycles(graph: dict[ComponentId, list[ComponentId]]) -> Iterator[list[ComponentId]]:
    while True:
        try:
            return TopologicalSorter(graph).prepare()
        except CycleError as error:
            cycle = error.args[1][::-1]
            graph[cycle[-2]] = [id for id in graph[cycle[-2]] if id != cycle[-1]]
            yield cycle


def _dangling(scope: Scope) -> _Found:
    """Aliases that lead to nothing."""
    table = scope.current_table()
    keys = {definition.id.key for definition in table.definitions()}
    ids = {definition.id for definition in table.definitions()}
    for old in table.aliases():
        new = table.follow(old)[-1]
        if new not in (ids if new.version else keys):
            yield old, ComponentNotFound(f'{old.label} is an alias of "{new.ref}", which is not registered', id=old)


def unknown_models(scope: Scope) -> _Found:
    """Words in model policies that mean nothing here. A typo in `denied_models` would leave the model allowed."""
    table = scope.current_table()
    if any(around.own().resolver for around in scope.chain()):
        return
    names = names_in(scope.layers())
    known = names | {label for policy in table.policies() for label in policy.labels}
    for model in (definition for definition in table.definitions() if definition.id.kind == "model"):
        known |= {*tags_of(model), *provided_as(model)}
    owners: list[tuple[Hashable, str, Any]] = [
        (around, around.label, policy) for around in scope.chain() for policy in around.own().policies
    ]
    owners += [(d, f"of {d.id.label}", p) for d in table.definitions() if (p := d.options.get("model_policy"))]
    for owner, whose, policy in owners:
        for word in (ref for refs in getattr(policy, "labels", {}).values() for ref in refs):
            if word in known - names:
                yield (owner, word), ComponentNotFound(f'a label {whose} holds "{word}", which is no model or alias')
        for word in policy.words():
            if "*" not in word and word.partition("@")[0] not in known:
                problem = f'the model policy {whose} names "{word}", which is no model, alias, label or tag.'
                yield (owner, word), ComponentNotFound(problem + did_you_mean(word, known))
