"""Runs: deciding whose child a new one is, opening it, and ending it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from agentroster.components.access import intersect, unite
from agentroster.components.config import RunConfig, brought, derive, narrowed
from agentroster.components.frozen import EMPTY
from agentroster.components.ids import ComponentId
from agentroster.components.settings import Sources
from agentroster.errors import ScopeClosed, ScopeError, UnknownTenant
from agentroster.events.secrets import Configurable
from agentroster.scopes.context import CURRENT
from agentroster.scopes.definition import NOTHING, Condition
from agentroster.scopes.layer import Layer
from agentroster.scopes.model_rules import refuse_label_clash
from agentroster.scopes.position import ambient
from agentroster.scopes.scope import UNSET_TABLE, Scope
from agentroster.scopes.spans import Span, current_span
from agentroster.scopes.teardown import Teardown

if TYPE_CHECKING:
    from agentroster.events.envelope import RunInfo
    from agentroster.scopes.app import AppScope
    from agentroster.threads import Slots

_LAYERED = frozenset({"allow", "deny", "resolver", "model_policy", "_policies"})
"""The settings that change what a lookup finds."""


class RunScope(Scope):
    __slots__ = (
        "_config",
        "agent",
        "at_end",
        "brought",
        "calls",
        "children",
        "continues",
        "earlier",
        "enclosing",
        "failure",
        "info",
        "is_async",
        "opened_in",
        "opened_inside",
        "redaction",
        "settings",
        "slots",
        "tenant_id",
        "up",
        "user",
    )

    role = "run"

    def __init__(
        self,
        app: AppScope,
        bound: Scope | None,
        tenant: Any,
        parent: Any,
        settings: Mapping[str, Any],
        sources: Sources | None,
        is_async: bool,
    ) -> None:
        """Prepare a run. `tenant` and `parent` are `NOTHING` where the caller left them out."""
        Scope.__init__(self, app)
        self.settings = settings
        self.is_async = is_async
        self.up: RunScope | None = None
        """The parent run."""
        self.continues: RunConfig | None = None
        """The config given as `parent=`, of a run that is not open here."""
        self.children: set[RunScope] | None = None
        self.opened_in: RunScope | None = None
        """For a root run of another tenant or user: the root run whose block it was opened in."""
        self.opened_inside: tuple[RunScope, ...] = ()
        self.earlier: Teardown | None = None
        """The instances that were set aside, until they are closed."""
        self.brought: list[ComponentId] = list(sources) if sources else []
        self.enclosing: Span | None = None
        self.calls = 0
        self.agent: ComponentId | None = None
        """The agent that it runs, or else its parent's."""
        self.at_end: tuple[Callable[[], None], ...] = ()
        self.failure: Exception | None = None
        """What the run must end with, even if the code that it was raised in has caught it."""
        self.slots: Slots | None = None
        self.info: RunInfo | None = None  # these two are what its events have in common
        self.redaction: Any = None
        self._config: RunConfig | None = None
        self.user: str | None = settings.get("user") if settings else None
        if tenant is not NOTHING and not isinstance(tenant, str):
            raise UnknownTenant(
                f"a tenant's id is a string, not {'None' if tenant is None else type(tenant).__name__}. "
                "For a run without a tenant, leave the argument out"
            )
        self.tenant_id: str | None = None if tenant is NOTHING else tenant

        if bound is not None or parent is not NOTHING or CURRENT.get() is not None:
            self._find_parent(bound, parent)
        if sources or self.continues or (self.settings and not _LAYERED.isdisjoint(self.settings)):
            self._make_layer(sources or {})

    def _find_parent(self, bound: Scope | None, parent: Any) -> None:
        detached = parent is not NOTHING or bound is self.owner
        here, build = ambient(self.owner, None if detached else "registry.run()")
        if build and (not detached or build.scope.current_table().overrides):
            build.confine()  # what is looked up inside the new run is not recorded
        self.overrides = here.overrides
        if not detached:
            self._descend_from(bound or here)
        elif parent is not NOTHING and parent is not None:
            self._continue(parent)

    def _descend_from(self, here: Scope) -> None:
        if here.overrides is not self.overrides:
            self.overrides = tuple(dict.fromkeys((*here.overrides, *self.overrides)))
        up = here.run
        if self._is_child_of(here.tenant.id if here.tenant else None, up.user if up else None) and up:
            self.up, self.user, self.agent = up, up.user, up.agent
            self.enclosing = current_span(up)
            self.calls = (self.enclosing or up).calls
            return
        self.opened_in = here.root
        if up and up.user is None and up.tenant_id == self.tenant_id:
            up.check_open()  # what was refused to the whole request stays refused once it is known whose it is
            self.settings = narrowed(self.settings, up.config)

    def _continue(self, parent: object) -> None:
        if not isinstance(parent, RunConfig):
            raise TypeError(f"parent is a RunConfig or None, not {type(parent).__name__}")
        if not self._is_child_of(parent.tenant, parent.user):
            raise ScopeError("a run that continues another has its tenant and user. For a new root, pass parent=None")
        self.continues, self.user, self.calls = parent, parent.user, parent._depth

    def _is_child_of(self, tenant: str | None, user: str | None) -> bool:
        if self.tenant_id is None:
            self.tenant_id = tenant
        return self.tenant_id == tenant and self.user in (None, user)

    def _make_layer(self, sources: Sources) -> None:
        allow, deny = self.settings.get("allow", EMPTY), self.settings.get("deny", EMPTY)
        definitions = [self.owner.define(id, source, self) for id, source in sources.items()]
        if config := self.continues:
            allow, deny = intersect(config.allow, allow), unite(config.deny, deny)
            definitions += [self.owner.define(id, NOTHING, self) for id in brought(config) if id not in sources]
        policies = [
            *(config._policies if config else self.settings.get("_policies", ())),
            self.settings.get("model_policy"),
        ]
        if definitions or allow or deny or "resolver" in self.settings or any(policies):
            self.layer = Layer(definitions, allow, deny, self.settings.get("resolver"), policies)

    def attach(self, parent: Scope) -> None:
        """Join the open scopes, under the lock. `parent` is the parent run, else the tenant, else the app."""
        app, up = self.owner, self.up
        if parent.closing or app.closing:
            parent.check_open()
            raise ScopeClosed(f"a run cannot start while the {parent.role} around it is closing")
        if self.layer is not None:
            refuse_label_clash([*parent.chain(), self])
        self.parent, self.depth, self.tenant = parent, parent.depth + 1, parent.tenant
        self.run, self.root = self, parent.root or self
        if up is None:
            app.reaper.open_runs.add(self)
            if self.opened_in:
                self.opened_in.opened_inside += (self,)
        elif up.children is None:
            up.children = {self}
        else:
            up.children.add(self)
        if self.layer is None and self.overrides == parent.overrides:
            self.table = parent.current_table() if parent.table.stale else parent.table

    def join(self) -> bool:
        """Open the run, unless its tenant must be loaded first. Returns whether it did."""
        if self.tenant_id is not None and self.up is None:
            return self.owner.tenants.join(self, self.tenant_id)
        with self.owner.lock:
            self.attach(self.up or self.owner)
        return True

    @property
    def config(self) -> RunConfig:
        """Made on first use: most runs never read it, and its id alone costs as much as a lookup."""
        if self._config is None:
            parent = self.up.config if self.up else self.continues
            with self.owner.lock:
                self._config = self._config or derive(
                    parent,
                    self.tenant.settings if self.tenant else EMPTY,
                    self.settings,
                    run_id=self.owner.new_id(),
                    tenant=self.tenant_id,
                    _brought=(*(parent._brought if parent else ()), self.brought),
                    _depth=self.calls,
                )
        return self._config

    def family(self) -> Iterator[RunScope]:
        yield self
        for child in self.children or ():
            yield from child.family()

    def outdate(self) -> None:
        for run in self.family():
            run.table = UNSET_TABLE  # it may be the tenant's, which others go on using
        super().outdate()

    def wind_down(self, error: BaseException | None) -> Teardown:
        """Close all but what its listeners need, so that they can still hear how the run ended.

        The run stays open meanwhile. What these teardowns look up closes at its `end`.
        """
        batch = Teardown(self.owner)
        with self.owner.lock:
            batch.after = self.closing_elsewhere
            self._add_children(batch, error)
            self._add_instances(batch, error)
        return batch

    def set_aside(self, error: BaseException | None) -> None:
        """Start afresh, in this run and all that are open inside it. What they held will close with `error`."""
        batch = Teardown(self.owner)
        with self.owner.lock:
            for run in self._with_all_inside():
                is_cut_short = error is None and run.calls > self.calls  # an agent must not commit half its work
                run._add_instances(batch, ScopeClosed("the request ended first") if is_cut_short else error)
                for definition, builds in run.instances.copy().items():
                    for build in builds if definition.id.kind != "listener" else ():
                        if build.owner is None:
                            build.uncache()
            self.earlier = batch if batch.has_steps else None

    def take_earlier(self) -> Teardown:
        with self.owner.lock:
            batch, self.earlier = self.earlier or Teardown(self.owner), None
        return batch

    def _with_all_inside(self) -> Iterator[RunScope]:
        yield from self.family()
        for root in self.opened_inside:
            yield from root._with_all_inside()

    def _add_instances(self, batch: Teardown, error: BaseException | None) -> None:
        """All but what its listeners need."""
        needed: set[Condition] = set()
        for definition, builds in self.instances.copy().items():  # a plan adds to it without the lock
            if definition.id.kind == "listener":
                needed.update(*(build.conditions for build in builds))
        for build in [build for build in self.to_close if needed.isdisjoint(build.closers)]:
            batch.add(build, error)

    def end(self, error: BaseException | None) -> Teardown | None:
        """End the run. Returns its teardown, if there is anything to close."""
        with self.owner.lock:
            if not self.to_close and not self.children:
                self.seal()
                return None
            batch = Teardown(self.owner)
            self._add_children(batch, error)
            batch.add_scope(self, error)
            return batch

    def _add_children(self, batch: Teardown, error: BaseException | None) -> None:
        if not self.children:
            return
        for child in list(self.family())[:0:-1]:  # one that is still open must not commit half its work
            batch.add_scope(child, error or ScopeClosed("the parent run ended first"))

    def seal(self) -> None:
        if not self.closed:
            Scope.seal(self)
            if self.up is None:
                self.owner.reaper.run_ended(self)
                if outer := self.opened_in:
                    outer.opened_inside = tuple(run for run in outer.opened_inside if run is not self)
            elif self.up.children and self.root:
                self.up.children.discard(self)
                # Its exception, or its result, may carry what it was given into the events of its parent.
                for definition in self.layer.supplied() if self.layer else ():
                    self.root.keep_credential(definition)
                if "configurable" in self.settings:
                    self.root.keep_secret(Configurable(self.settings["configurable"]))


def as_seen_by(app: AppScope, config: RunConfig) -> Scope:
    """The layers that a run continuing `config` would have, to read without opening one."""
    run = RunScope(app, None, NOTHING, config, EMPTY, None, False)
    run.place_under(app if config.tenant is None else app.tenants.peek(config.tenant))
    return run
