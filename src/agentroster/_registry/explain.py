"""Why a name means what it does, and who shares its instance, as far as declarations tell."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from agentroster._names.layers import Definition
from agentroster._names.tables import Table
from agentroster._scopes.lookup import not_found
from agentroster._scopes.scope import Scope
from agentroster._values.access import Refusal
from agentroster._values.ids import ComponentId
from agentroster._values.releases import VersionChoice

SharedBy = Literal["everyone", "tenant", "user", "thread", "run", "nobody"]
_NARROWING: tuple[SharedBy, ...] = ("everyone", "tenant", "user", "thread", "run", "nobody")
_SHARED_BY: dict[str, SharedBy] = {
    "app": "everyone",
    "tenant": "tenant",
    "user": "user",
    "thread": "thread",
    "run": "run",
    "call": "nobody",
}


@dataclass(frozen=True)
class Explanation:
    """What `registry.explain` returns: the `layer` that supplies `id`, who its instance is `shared_by`, and `why`."""

    id: ComponentId
    aliases: tuple[ComponentId, ...]
    """Those that were followed to reach it."""
    layer: str
    shadows: tuple[str, ...]
    """The layers outside that have the name too."""
    shared_by: SharedBy
    why: str
    version: VersionChoice | None = None
    """For a name without a version that has versions: which one it means, and why."""
    refusal: Refusal | None = None
    """Set if the scope cannot see it, which only `explain(ref, denied=True)` tells."""


def explain(id: ComponentId, scope: Scope, *, denied: bool) -> Explanation:
    table = scope.current_table()
    lookup, refusal = table.answer(id), None
    definition, declared = lookup.definition, lookup.declared
    if definition is None and denied and (refused := table.refusal(id)):
        definition, refusal = declared, _ = refused
    if definition is None or declared is None:
        raise not_found(id, scope, is_reported=False)

    shared_by: SharedBy = "nobody"
    if refusal:
        why = f"it is denied {scope.label}: {refusal.why}"
    elif definition.required:
        why = "it is Required(), and no layer supplies it"
    elif definition.compile and lookup.lifetime == "call":
        why = 'its lifetime is "call", so each lookup builds a new one'
    else:
        shared_by, why = _narrowest(definition, table, "run", set())
        why = why if shared_by == "nobody" else f"it {why}"
    with table.names.lock:
        others = [layer for layer in (*table.layers, *table.overrides) if layer.suppliers([declared.id.key])]
    shadows = tuple(dict.fromkeys(layer.role for layer in others if layer is not definition.layer))
    choice = table.choice(id)
    return Explanation(
        declared.id,
        tuple(table.follow(id)[:-1]),
        definition.layer.role,
        shadows,
        shared_by,
        why,
        choice if choice and choice.id.version == declared.id.version else None,
        refusal,
    )


def _narrowest(definition: Definition, table: Table, config: SharedBy, seen: set[Definition]) -> tuple[SharedBy, str]:
    """The widest scope that can share what is built from `definition`. `config` is whose config its build sees."""
    seen.add(definition)
    role, lifetime = definition.layer.role, table.lifetime_of(definition)
    plain = "is a plain object, " if definition.compile is None else "is "
    ties: list[tuple[SharedBy, str]] = []
    if definition.compile and lifetime != "call":
        untouched = ", and uses nothing of a tenant's or a run's" if lifetime == "app" else ""
        ties.append((_SHARED_BY[lifetime], f'has the lifetime "{lifetime}"{untouched}'))
        config = config if lifetime == "app" else _SHARED_BY[lifetime]
    ties.append((_SHARED_BY.get(role, "everyone"), f"{plain}supplied by the {role}"))
    if definition.compile:
        recipe = definition.recipe()
        if recipe.reads_config:
            ties.append((config, f"reads the {config}'s config"))
        for id in recipe.references:
            if (needed := table.answer(id).definition) and needed not in seen:
                shared_by, why = _narrowest(needed, table, config, seen)
                ties.append((shared_by, f"uses {needed.id}, which {why}"))
    return max(ties, key=lambda tie: _NARROWING.index(tie[0]))
