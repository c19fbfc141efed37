"""The one way to find out which scope a call is in. What is read there counts for the instance being built."""

from __future__ import annotations

from collections.abc import Sequence

from agentroster._graph.nodes import node_for
from agentroster._names.layers import Definition
from agentroster._names.tables import Lookup, Table
from agentroster._scopes import reaper
from agentroster._scopes.build import Build
from agentroster._scopes.context import CURRENT, Frame, within
from agentroster._scopes.entering import leave
from agentroster._scopes.instances import Record
from agentroster._scopes.scope import NO_LEVEL, AppScope, RunScope, Scope
from agentroster._scopes.visits import Visit
from agentroster._values.config import RunConfig
from agentroster._values.ids import ComponentId
from agentroster.errors import ScopeError

MAX_ACCEPTED = 1000  # names for each resolver; beyond it the oldest is forgotten, and asked for again if need be


class Position:
    """A scope, and the build whose factory is asking, if any.

    `ask` and `config` note on the build what they read. `scope` gives access to everything else, which cannot be
    noted, so reading it keeps the instance from being shared. `untied` is the same scope for what reveals nothing
    further: to word an error, to report an event, or to read what `ask` has noted.
    """

    __slots__ = ("build", "untied", "visits")

    def __init__(self, scope: Scope, build: Build | None = None, visits: Sequence[Visit] = ()) -> None:
        """There are `visits` if it is the factories of other registries that are asking."""
        self.untied, self.build, self.visits = scope, build, visits

    @property
    def scope(self) -> Scope:
        if self.build is not None and self.build.scope is self.untied:  # through the root, all see the same
            self.build.confine()
        return self.untied

    def tie(self) -> Scope:
        """The scope, for a caller that ties the instance even through the root."""
        if self.build is not None:
            self.build.confine()
        return self.untied

    @property
    def config(self) -> RunConfig:
        if self.build is not None and self.build.scope is self.untied:
            return self.build.config
        return self.untied.keeper.config

    def ask(self, question: str) -> Lookup:
        """Put a question to the scope's layers."""
        table = self.untied.current_table()
        lookup = table.answers.get(question) or table.answer(question)
        if lookup.declared is None or lookup.aliased:
            lookup = self._unusual(lookup, table)
        if self.build is not None:
            self.build.saw(lookup, self.untied)
        return lookup

    def got(self, definition: Definition) -> None:
        """Tell the factories of other registries which instance they have been given."""
        for visit in self.visits:
            visit.got(Record.of_using(node_for(definition, self.untied.last_table())))

    def _unusual(self, lookup: Lookup, table: Table) -> Lookup:
        if lookup.refused or " " in lookup.question:
            return lookup
        scope, asked = self.untied, ComponentId(lookup.question)
        if lookup.definition is None and _accept(table.meant(asked), table, scope):
            lookup = scope.current_table().answer(asked)
        if lookup.aliased and lookup.declared:
            scope.owner.report(scope, "registry.alias_resolved", lookup.declared.id, {"alias": asked})
        return lookup


def locate(app: AppScope, bound: Scope | None, asked: str | None = None, *, needs_run: bool = True) -> Position:
    """Where a call is, on a registry that is `bound` to the app or a run, or else follows the context.

    `asked` says what the caller wants to know, for errors. Leave it out if nothing that the caller returns depends
    on the scope, as when it reports an event. Otherwise, in a registry with tenants, a context that has lost its run
    raises and does not pass for the app, unless `needs_run` is false.
    """
    here, build, visitors = _walk(app, None if bound is app else asked)
    if asked is None:
        build, visitors = None, []
    visits = [each.take_on(Visit.by(each, app, bound)) for each in visitors] if visitors else ()
    if bound is app:
        # Always a scope of its own in a build, which tells the lookups made there from the build's.
        root = Scope(app, NO_LEVEL).stand_under(app, here.overrides) if build or here.overrides else app
        return Position(root, build, visits)
    if bound is not None and bound is not here.keeper:
        if build:
            build.confine(build.scope.keeper)
        return Position(bound.with_overrides(here.overrides), None, visits)
    if asked and needs_run and app.has_tenants and build is None and here.keeper is app:
        here.check_open()
        raise ScopeError(
            f"{asked} was asked for outside any run, in a registry with tenants. Open one with "
            "registry.run(tenant=...). In a thread that lacks the context, use the run that the block "
            "yields. For the app's own, use registry.root"
        )
    return Position(here, build, visits)


def _walk(app: AppScope, asked: str | None) -> tuple[Scope, Build | None, list[Build]]:
    """The context's scope and build, and the builds of other registries in between. A frame there may refuse."""
    frame: Frame | None = CURRENT.get()
    is_direct, visitors = True, []
    while frame is not None:
        if frame.owner is not app:
            frame.passed(asked)
            if isinstance(frame, Build) and frame.node is not None:
                visitors.append(frame)
            is_direct = is_direct and isinstance(frame, Build | Scope)
            frame = frame.next_outward()
        elif not isinstance(frame, Scope):
            assert isinstance(frame, Build)
            return frame.scope, frame if is_direct else None, visitors
        elif frame.closed and leave(frame):  # its block was ended from another context
            frame, visitors = CURRENT.get(), []
        elif isinstance(frame, RunScope) and frame.picks.draws:  # see `releases.draw`
            return (frame.parent or app).with_overrides(frame.overrides), None, visitors
        else:
            return frame, None, visitors
    return app, None, visitors


def _accept(id: ComponentId, table: Table, asker: Scope) -> bool:
    """Offer an unregistered id to the resolvers, outermost first. Returns whether one took it."""
    for layer in table.resolvers(id):
        assert layer.resolver is not None
        scope, app = asker.at(layer.level), asker.owner
        with within(scope):  # the answer is kept for the whole scope, so it must not see more than that
            source = layer.resolver(id)
        if source is None:
            continue
        definition, changed = app.define(id, source, scope), []
        with app.lock:
            layer.accepted.setdefault(id, definition)
            if len(layer.accepted) > MAX_ACCEPTED:
                oldest = layer.accepted.pop(next(iter(layer.accepted)))
                oldest.retired, changed = True, [oldest.id.key]
            scope.changed()
        reaper.sweep(app, changed)
        return True
    return False
