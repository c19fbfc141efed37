"""A tenant that extends a plan: the settings and sources of both, as those of one tenant."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from agentroster._values.access import intersect, unite
from agentroster._values.frozen import EMPTY, FrozenDict
from agentroster._values.ids import ADDITIVE, ComponentId
from agentroster._values.releases import Release
from agentroster._values.settings import Sources
from agentroster.errors import DuplicateComponent

Resolver = Callable[[ComponentId], Any]

# Settings that only a tenant with a plan has.
PLAN_POLICIES = "_policies"
"""The model policies of its plans, the outermost first."""
ALL_ALLOWED = "_allowed"
"""Every pattern in its own and its plans' `allow` lists. Their intersection would lose a misspelt one."""
LATER_FILTERS = "_filters"
"""For each source that a plan supplies, the `(allow, deny)` of those that extend that plan."""


def extend(
    plan_settings: Mapping[str, Any], plan_sources: Mapping[ComponentId, Any], settings: dict[str, Any], own: Sources
) -> tuple[dict[str, Any], Sources]:
    inherited = {id: source for id, source in plan_sources.items() if not _is_replaced(id, own)}
    allow, deny = settings.get("allow", EMPTY), settings.get("deny", EMPTY)

    merged = {**plan_settings, **settings}
    for name in plan_settings.keys() & settings.keys() & _MERGE.keys():
        merged[name] = _MERGE[name](plan_settings[name], settings[name])
    if "model_policy" in plan_settings and "model_policy" in settings:
        merged[PLAN_POLICIES] = (*plan_settings.get(PLAN_POLICIES, ()), plan_settings["model_policy"])
    if "allow" in plan_settings and "allow" in settings:
        merged[ALL_ALLOWED] = unite(plan_settings.get(ALL_ALLOWED, plan_settings["allow"]), allow)
    if allow or deny or LATER_FILTERS in plan_settings:
        earlier = plan_settings.get(LATER_FILTERS, EMPTY)
        filtered = [id for id, source in inherited.items() if id.kind not in ADDITIVE and not _is_pin(source)]
        merged[LATER_FILTERS] = FrozenDict({id: (*earlier.get(id, ()), (allow, deny)) for id in filtered})
    return merged, inherited | own


def _is_replaced(id: ComponentId, own: Sources) -> bool:
    """A source takes the place of all the plan's versions of its name, but a pin chooses among them."""
    namesakes = {other: source for other, source in own.items() if other.key == id.key}
    if namesakes and id.kind in ADDITIVE:
        raise DuplicateComponent(f"the plan has {id.label}, which a tenant cannot replace. Use another name", id=id)
    return id in namesakes or not all(map(_is_pin, namesakes.values()))


def _is_pin(source: object) -> bool:
    return isinstance(source, Release)


@dataclass(frozen=True)
class _InTurn:
    """It compares by value, so that a tenant which is loaded again counts as unchanged."""

    first: Resolver
    second: Resolver

    def __call__(self, id: ComponentId) -> Any:
        source = self.first(id)
        return self.second(id) if source is None else source


def _add(of_plan: tuple[Any, ...], own: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys((*of_plan, *own)))


def _update(of_plan: Mapping[str, Any], own: Mapping[str, Any]) -> Mapping[str, Any]:
    return FrozenDict({**of_plan, **own})


def _update_catalog(of_plan: tuple[Any, ...], own: tuple[Any, ...]) -> tuple[Any, ...]:
    """What is no entry is left in, to be refused when the tenant loads."""
    replaced = {getattr(entry, "id", "").lower() for entry in own}
    return (*(entry for entry in of_plan if getattr(entry, "id", "").lower() not in replaced), *own)


_MERGE: dict[str, Callable[[Any, Any], Any]] = {
    "allow": intersect,
    "deny": unite,
    "approve": unite,
    "limits": _add,
    "tags": _add,
    "metadata": _update,
    "configurable": _update,
    "catalog": _update_catalog,
    "resolver": _InTurn,
    "max_concurrency": min,
    "recursion_limit": min,
}
