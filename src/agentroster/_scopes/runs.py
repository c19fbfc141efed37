"""Runs: deciding whose child a new one is, and giving it its layer, its table and its config."""

from __future__ import annotations

from typing import Any

from agentroster._names.layers import RUN, Definition, Layer
from agentroster._names.model_rules import refuse_label_clash
from agentroster._names.recipes import NOTHING
from agentroster._names.tables import Table
from agentroster._scopes.context import get_current, within
from agentroster._scopes.entering import stand_before
from agentroster._scopes.members import join
from agentroster._scopes.position import locate
from agentroster._scopes.releases import draw, is_asking_for_percentage
from agentroster._scopes.scope import NO_TABLE, AppScope, RunScope, Scope
from agentroster._scopes.spans import SPAN, current_span
from agentroster._values.access import Patterns, intersect, unite
from agentroster._values.config import RunConfig, brought, derive, narrowed
from agentroster._values.frozen import EMPTY
from agentroster._values.ids import KINDS, ComponentId
from agentroster._values.releases import VersionChoice
from agentroster._values.settings import parse_sources
from agentroster.errors import ScopeClosed, ScopeError

_OWN_RULES = frozenset({"resolver", "model_policy", "_policies"})
"""The settings that give a run a layer which it shares with no other."""

_ANOTHER_THREAD = ("thread_id", ())

_get_span = SPAN.get


class Run(RunScope):
    """A run is set up in three steps: `find_parent` if it may have one, `register` as open, and `attach`.

    Three links lead outward. `up` is the run that it is a child of, if any. `parent` is the scope that it inherits
    names from: that run, else the tenant, else the app. `outer` is what comes next in the context, such as a run of
    another registry.
    """

    __slots__ = ("asked_under", "has_options", "is_entered", "shape")

    asked_under: Scope | RunConfig | None
    """The app for a new root, a run for its child, or a config to continue. With `None`, the context decides."""
    has_options: bool
    """Whether it was given anything but a tenant, a user, a thread and values for slots."""
    sources: dict[ComponentId, Any] | None = None
    paused_versions: tuple[VersionChoice, ...] = ()
    """The versions of the paused work that it resumes."""
    shape: tuple[tuple[str, tuple[Any, ...]], ...]
    """What its layer adds, as far as that is the same for many runs. Runs of one shape share a layer and a table.

    It may have the names of plain `credentials` or `stores`, whose objects are in `values`, the `allow` and `deny`
    lists, and `_ANOTHER_THREAD` for a child run that names one.
    """
    own_ids: list[ComponentId] | None = None
    """The ids in its layer, once its config has been made."""
    _config: RunConfig | None = None
    opened_in: Run | None = None
    """For a root run of another tenant or user: the root run whose block it was opened in."""
    request: RunConfig | None = None
    """For a user's root run: the config of the run without a user that it is in, at any depth."""
    opened_inside: tuple[Run, ...] = ()
    is_for_percentage = False
    """Whether a percentage's provider has opened it. It gets no canary, since to draw one would ask that again."""

    def __init__(
        self,
        app: AppScope,
        asked_under: Scope | RunConfig | None,
        tenant_id: str | None,
        user: str | None = None,
        thread_id: str | None = None,
    ) -> None:
        """This stands in for `Scope.__init__`, to save a call."""
        self.owner = app
        self.asked_under = asked_under
        self.tenant_id = tenant_id
        self.user = user
        self.thread_id = thread_id
        self.level = RUN
        self.parent = self.tenant = self.layer = self.outer = self.token = self.up = self.children = self.member = None
        self.ending = None
        self.table = NO_TABLE
        self.nodes = EMPTY
        self.overrides = self.values = self.shape = ()
        self.cache = {}
        self.claims = {}
        self.closers = []
        self.closing = self.closed = self.is_async = self.is_entered = self.has_options = False

    def find_parent(self, frame: Any) -> None:
        """Decide whose child it is, and which overrides it is under. `frame` is the context's."""
        app, under = self.owner, self.asked_under
        if (
            type(frame) is type(self)
            and (under is frame or (under is None and frame.owner is app))
            and self.tenant_id is None
            and self.user is None
            and not (frame.closed or frame.picks.draws)
        ):
            self.overrides, self.outer = frame.overrides, frame.outer
            self._become_child_of(frame)
            return
        is_detached = under is app or isinstance(under, RunConfig)
        # What is looked up inside the new run is not noted, so an instance whose factory opens one is not shared.
        here = locate(app, None, None if is_detached else "registry.run()", needs_run=False).scope
        if is_detached and (here.overrides or app.everywhere):
            here = locate(app, app, "registry.run()").tie()
        self.overrides = here.overrides
        stand_before(self, frame)
        if isinstance(under, RunConfig):
            self._continue(under)
        elif not is_detached:
            self._descend_from(under or here)
        if self.up is None and is_asking_for_percentage(app):
            self.is_for_percentage = self.has_options = True

    def _descend_from(self, here: Scope) -> None:
        if here.overrides is not self.overrides:
            self.overrides = tuple(dict.fromkeys((*here.overrides, *self.overrides)))
        up, keeper = here.run, here.keeper
        if self._is_child_of(here.tenant.id if here.tenant else None, keeper.user):
            if up:
                self._become_child_of(up)
                return
            self._take_identity(keeper.user, keeper.thread_id)  # as in a task that a user's instance has started
        root: Any = here.root
        self.opened_in, self.has_options = root, True
        if up and up.tenant_id == self.tenant_id and (request := up.config if up.user is None else root.request):
            up.check_open()  # what was refused to the whole request stays refused once it is known whose it is
            self.request, self.settings = request, narrowed(self.settings, request)

    def _become_child_of(self, up: RunScope) -> None:
        self.up = up
        self.level = up.level + 1
        self.tenant_id = up.tenant_id
        if up.user is not None or up.thread_id is not None:
            self._take_identity(up.user, up.thread_id)
        if up.__dict__ or _get_span() is not None:  # else it is in no agent and no span
            self.agent, self.enclosing = up.agent, current_span(up)
            self.calls = (self.enclosing or up).calls

    def _continue(self, parent: RunConfig) -> None:
        fields = vars(parent)  # a tenant's config would refuse to give the user
        if not self._is_child_of(parent.tenant, fields["user"]):
            raise ScopeError("a run that continues another has its tenant and user. For a new root, pass parent=None")
        self.parent_config, self.calls, self.has_options = parent, parent._depth, True
        self._take_identity(fields["user"], fields["thread_id"])

    def _take_identity(self, user: str | None, thread_id: str | None) -> None:
        self.user = user
        if self.thread_id is None:
            self.thread_id = thread_id

    def _is_child_of(self, tenant: str | None, user: str | None) -> bool:
        if self.tenant_id is None:
            self.tenant_id = tenant
        return self.tenant_id == tenant and self.user in (None, user)

    def register(self) -> None:
        """Count it among the open runs, under its parent run or the app. A tenant's cache does this for its own."""
        parent: Scope = self.owner
        if (up := self.up) is None:
            self.owner.open_runs.add(self)
        elif up.children is None:
            parent, up.children = up, {self}
        else:
            parent = up
            up.children.add(self)
        if parent.closing or self.owner.closing:  # read second, as whoever is closing it reads its runs second
            parent.check_open()
            raise ScopeClosed(f"a run cannot start while the {parent.role} around it is closing")

    def attach(self, parent: Scope) -> None:
        """Take its names and caches from `parent`: the parent run, else the tenant, else the app."""
        self.parent = parent
        self.tenant = parent.tenant
        table = parent.table
        if table.stale:
            table = parent.current_table()
        self.picks = table.picks
        caches = parent.caches
        if self.user is None and self.thread_id is None:
            pass
        elif (up := self.up) is not None:
            self.member = up.member
            if self.thread_id != up.thread_id:
                self.shape += (_ANOTHER_THREAD,)
                self.member = up.member and up.member.of_user
                caches = (self.member or up.tenant or self.owner).caches + caches[RUN:]
        elif user := join(self, parent, self.user):
            caches = ((self.thread_id and join(self, user, self.thread_id)) or user).caches
        self.caches = caches + (self.cache,)  # noqa: RUF005 (unpacking would go through a list)
        if self.has_options and self._attach_unusual(parent):
            return
        if not (self.overrides or table.overrides) or self.has_the_overrides_of(parent):
            if self.shape:
                table = table.variants.get((self.level, self.shape)) or self._make_variant(table)
                self.layer = table.layers[-1]
            self.table, self.nodes = table, table.nodes
        elif self.shape:
            self._make_layer(parent)

    def _attach_unusual(self, parent: Scope) -> bool:
        """Returns whether it has made a layer of its own, over which a table is made on first use."""
        if self.opened_in is not None:
            with self.owner.lock:
                self.opened_in.opened_inside += (self,)
        if self.is_for_percentage and self.picks.draws:
            self.picks = self.picks.drawn(0)
            self._make_layer(parent)
        elif self.sources or self.parent_config or self.paused_versions or not _OWN_RULES.isdisjoint(self.settings):
            self._make_layer(parent)
        elif "allow" in self.settings or "deny" in self.settings:
            allow, deny = self._filters()
            self.shape += (("allow", tuple(allow.items())), ("deny", tuple(deny.items())))
        return self.layer is not None

    def _filters(self) -> tuple[Patterns, Patterns]:
        return self.settings.get("allow", EMPTY), self.settings.get("deny", EMPTY)

    def _make_variant(self, table: Table) -> Table:
        layer = self._with_slots(Layer("run", self.level, self.owner.lock, *self._filters()))
        with self.owner.lock:
            return table.add_variant((self.level, self.shape), layer)

    def _make_layer(self, parent: Scope) -> None:
        settings, sources = self.settings, dict(self.sources or {})
        allow, deny = self._filters()
        policies = settings.get("_policies", ())
        if config := self.parent_config:
            allow, deny, policies = intersect(config.allow, allow), unite(config.deny, deny), config._policies
        policies = [*policies, settings.get("model_policy")]
        self.layer = layer = Layer("run", self.level, self.owner.lock, allow, deny, settings.get("resolver"), policies)
        layer.carried = {choice.id.key: choice for choice in (config.versions if config else self.paused_versions)}
        self._with_slots(layer)
        for id in brought(config) if config else ():
            if not layer.exact(id.key, id.version):
                sources.setdefault(id, NOTHING)
        for id, source in sources.items():
            layer.put(self.owner.define(id, source, self))
        with self.owner.lock:
            refuse_label_clash([*parent.layers(), layer])

    def _with_slots(self, layer: Layer) -> Layer:
        layer.starts_thread = _ANOTHER_THREAD in self.shape
        groups = ((view, names) for view, names in self.shape if view in KINDS)
        ids = (id for view, names in groups for id in parse_sources(KINDS[view], dict.fromkeys(names)))
        for slot, id in enumerate(ids):
            layer.put(Definition(id, layer, slot=slot))
        return layer

    @property
    def config(self) -> RunConfig:
        """Made on first use: most runs never read it, and its id alone costs as much as a lookup."""
        if self._config is None:
            parent = self.up.config if self.up else self.parent_config
            with self.owner.lock:
                if self._config is None:
                    versions = self.last_table().released()
                    self.own_ids = self.layer.ids_beyond(versions) if self.layer else []
                    self._config = derive(
                        parent,
                        self.tenant.settings if self.tenant else EMPTY,
                        {**self.settings, "user": self.user, "thread_id": self.thread_id},
                        run_id=self.owner.new_id(),
                        tenant=self.tenant_id,
                        versions=versions,
                        _brought=(*(parent._brought if parent else ()), self.own_ids),
                        _depth=self.calls,
                    )
        return self._config

    def changed(self) -> None:
        super().changed()
        if self.own_ids is not None:
            self.own_ids[:] = self.own().ids_beyond(self.config.versions)


def checked_parent(parent: object) -> RunConfig:
    if not isinstance(parent, RunConfig):
        raise TypeError(f"parent is a RunConfig or None, not {type(parent).__name__}")
    return parent


def as_seen_with(config: RunConfig, parent: Scope) -> Scope:
    """The layers that a run continuing `config` would have under `parent`, to read without opening one."""
    run = Run(parent.owner, checked_parent(config), None)
    run.find_parent(get_current())
    run.attach(parent)
    if run.picks.draws:
        with within(run):
            draw(run)
    return run
