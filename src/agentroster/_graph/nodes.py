"""Nodes: the sharing rule as data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

from agentroster._names.layers import APP, RUN, TENANT, THREAD, USER, Definition, Layer
from agentroster._names.recipes import Arguments, Call, Need, Recipe
from agentroster._names.tables import Lookup, Table
from agentroster._system.di_changes import DI_CHANGES
from agentroster._values.descriptors import Lifetime

LEVELS: dict[Lifetime, int] = {"call": APP, "app": APP, "tenant": TENANT, "user": USER, "thread": THREAD, "run": RUN}
"""The widest level at which each lifetime keeps an instance."""


class Reach(NamedTuple):
    """All that a node's arguments lead to, at any depth, with the node itself."""

    nodes: frozenset[Node]
    lookups: frozenset[Lookup]
    recipes: frozenset[Recipe]


class Node:
    """A definition, with the nodes that its arguments name under some table.

    Nodes are interned: equal definitions with equal arguments are one object, whichever table they were reached
    through. Two scopes can share an instance only if they arrive at the same node. A tenant that replaces a model gets
    a new node for it, and so for everything that takes it, and the same nodes as others for the rest.

    `level` says where the instance is kept: in the app, the tenant, the user, the thread or a run. It is the
    narrowest of the lifetime, the layers that took part, and the arguments' levels. A node knows only declarations.
    What a factory looks up while it runs can narrow that, and is in the instance's `Record`.
    """

    __slots__ = (
        "__weakref__",
        "_reach",
        "call",
        "checked_at",
        "constant",
        "definition",
        "enter",
        "enter_async",
        "expires",
        "fakes",
        "forecast",
        "functions",
        "is_async",
        "is_cached",
        "is_particular", "is_shared",
        "kinds",
        "level",
        "lifetime",
        "lifetimes",
        "needs",
        "needs_record",
        "recipe",
        "visits_runs",
    )  # fmt: skip

    enter: Callable[..., Any]
    enter_async: Callable[..., Any]

    def __init__(
        self,
        definition: Definition,
        lifetime: Lifetime,
        recipe: Recipe | None,
        call: Call | None,
        needs: dict[str, tuple[Lookup, Node | None]],
        level: int,
    ) -> None:
        self.definition, self.lifetime, self.recipe, self.call = definition, lifetime, recipe, call
        self.needs = needs
        """By the reference that an argument names. One without a node is looked up only during the build."""
        self.is_cached = lifetime != "call"
        self.is_particular = False
        """Whether one of its instances has ever had a record that narrows it."""
        self.forecast: Any = None
        """Set once its factory has looked something up, or tied its instance to a scope. See `_scopes.forecasts`."""
        self.visits_runs = False
        """Whether one of its instances was ever built on what the current scope of another registry had."""
        self.functions: dict[Any, dict[str, Any]] = {}  # what `builder` has generated for it
        self._reach: Reach | None = None
        self.checked_at: float = -1
        """What `DI_CHANGES.count` was when its recipes were last found to hold."""

        self.level = level
        self.is_async: bool = recipe is not None and recipe.is_async
        self.expires: bool = self.is_cached and "ttl" in definition.options
        """Whether it, or anything that it is built on, has a ttl."""
        lifetimes: set[str] = {lifetime}
        kinds, fakes = {definition.id.kind}, {definition.layer} if definition.layer.role == "override" else set()
        for lookup, node in needs.values():
            kinds.add(lookup.question.partition(":")[0])
            if node is not None:
                self.is_async |= node.is_async
                self.expires |= node.expires
                lifetimes |= node.lifetimes
                kinds |= node.kinds
                fakes.update(lookup.fakes, node.fakes)
        self.kinds: frozenset[str] = _one_of(frozenset(kinds))
        self.lifetimes: frozenset[str] = _one_of(frozenset(lifetimes))
        """Its own, and those of all that it is built on."""
        self.fakes: tuple[Layer, ...] = tuple(fakes)
        self.is_shared = self.is_cached and self.level < RUN
        """Whether its instance outlives the run."""
        kind = definition.id.kind
        has_ttl = self.is_cached and "ttl" in definition.options
        is_of_watched_kind = kind in ("credential", "listener") or (kind == "model" and not self.is_cached)
        self.needs_record = self.is_shared or bool(self.fakes) or has_ttl or is_of_watched_kind
        """Whether the registry must find its instances again: to close those that are outdated, to redact a credential,
        to let a listener finish, or to tell which component a model object is."""
        self.constant = definition.value
        """A plain object is its own instance. For any other it is `NOTHING`."""

    def arguments(self) -> Iterator[Node]:
        return (node for _, node in self.needs.values() if node is not None)

    def walk(self) -> list[Node]:
        """This node and all that its arguments lead to, the nearest first."""
        found, nodes = {self}, [self]
        for each in nodes:  # grows as it goes
            new = [node for node in dict.fromkeys(each.arguments()) if node not in found]
            found.update(new)
            nodes += new
        return nodes

    def holds(self) -> bool:
        """Whether the DI overrides and settings that it was made under, at any depth, are still in force."""
        if (count := DI_CHANGES.count) != self.checked_at:
            if not all(recipe.holds() for recipe in self.reach.recipes):
                return False
            self.checked_at = count
        return True

    @property
    def reach(self) -> Reach:
        if self._reach is None:
            nodes = self.walk()
            lookups = (lookup for each in nodes for lookup, node in each.needs.values() if node is not None)
            recipes = (each.recipe for each in nodes if each.recipe is not None)
            self._reach = Reach(frozenset(nodes), frozenset(lookups), frozenset(recipes))
        return self._reach

    def path_to(self, other: Node) -> list[Node]:
        """The first chain of arguments that leads from this node to `other`, with both. Just this one, if none does."""
        if other is not self:
            for node in self.arguments():
                if other in node.reach.nodes:
                    return [self, *node.path_to(other)]
        return [self]


@cache
def _one_of(words: frozenset[str]) -> frozenset[str]:
    """There are few sets of kinds or lifetimes, and many nodes."""
    return words


def node_for(definition: Definition, table: Table) -> Node:
    """The definition's node under `table`. It may have been made before a DI provider was overridden."""
    return _node(definition, table, set())


def node_with(added: Arguments, definition: Definition, table: Table) -> Node:
    """A node for one call with further arguments. Nothing keeps it, or its instance."""
    recipe = definition.recipe()
    call = recipe.call(added)
    needs = _needs(call, table, set())
    return Node(definition, "call", recipe, call, needs, _level(definition, "call", needs, table))


def forget_nodes(table: Table) -> None:
    """Have the table, and the one that it inherits nodes from, work them out again."""
    for each in (table, table.base or table):
        each.graph = {}
        each.nodes.clear()


def _node(definition: Definition, table: Table, begun: set[Definition]) -> Node:
    node: Node | None = table.graph.get(definition)
    if node is not None:
        return node
    if table.base and definition.id.kind in table.inherited:
        node = _node(definition, table.base, set())
    if node is None or not node.kinds <= table.inherited or "thread" in node.lifetimes:
        node = _interned(definition, table, begun)
    table.graph[definition] = node
    return node


def _interned(definition: Definition, table: Table, begun: set[Definition]) -> Node:
    lifetime: Lifetime = "call"
    recipe, call, needs = None, None, {}
    if definition.compile is not None:
        recipe = definition.recipe()
        if "lifetime" in definition.options or not recipe.is_kept_by_di:
            lifetime = table.lifetime_of(definition)
        call = recipe.call(None)
        begun.add(definition)
        needs = _needs(call, table, begun)
        begun.remove(definition)
    level = _level(definition, lifetime, needs, table)
    # The key holds ids, so that it keeps nothing alive. The node does, for as long as the key lasts.
    key = (lifetime, level, id(definition), id(recipe), *(id(part) for need in needs.values() for part in need))
    with table.names.lock:
        node: Node | None = table.names.nodes.get(key)
        if node is None:
            node = table.names.nodes[key] = Node(definition, lifetime, recipe, call, needs, level)
    return node


def _level(
    definition: Definition, lifetime: Lifetime, needs: dict[str, tuple[Lookup, Node | None]], table: Table
) -> int:
    settled = [(lookup, node) for lookup, node in needs.values() if node is not None]
    level = max(LEVELS[lifetime], definition.layer.level, *(each.level for need in settled for each in need))
    if level >= RUN and (lifetime == "thread" or any("thread" in node.lifetimes for _, node in settled)):
        return max([level, *(layer.level for layer in table.layers if layer.starts_thread)])
    return level


def _needs(call: Call, table: Table, begun: set[Definition]) -> dict[str, tuple[Lookup, Node | None]]:
    """Whatever would fail or be reported is left to the build, so that making a node does neither."""
    needs: dict[str, tuple[Lookup, Node | None]] = {}
    for argument in (*call.args, *call.kwargs.values()):
        if isinstance(argument, Need):
            lookup = table.answer(argument.question)
            found = lookup.definition
            lacks_tenant = lookup.lifetime == "tenant" and not table.has_tenant
            if found is None or found.required or lacks_tenant or lookup.aliased or found in begun:
                needs[argument.question] = lookup, None
            else:
                needs[argument.question] = lookup, _node(found, table, begun)
    return needs
