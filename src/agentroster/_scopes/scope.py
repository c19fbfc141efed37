"""The scopes: the nest of app, tenant, user, thread, runs and overrides, and what each of them holds.

This file has their state. Opening and ending them is in `runs`, `endings`, `tenants`, `members`, `overrides` and
`reaper`.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import Token
from typing import Any, Literal, Self, cast
from weakref import WeakKeyDictionary, WeakSet

from agentroster._graph.nodes import Node
from agentroster._names.layers import APP, RUN, TENANT, THREAD, USER, Definition, Layer, Role
from agentroster._names.recipes import NOTHING
from agentroster._names.tables import Names, Table
from agentroster._names.versions import Picks, Subject
from agentroster._scopes.closers import Closer, Closing
from agentroster._scopes.context import Frame
from agentroster._scopes.crowds import Crowd
from agentroster._scopes.instances import Instance
from agentroster._scopes.keepers import Keeper
from agentroster._scopes.shared_config import shared_config
from agentroster._system.forks import lock_held_across_forks
from agentroster._system.loops import Latch, Loop
from agentroster._system.threads import Slots
from agentroster._values.config import RunConfig, derive, new_id
from agentroster._values.frozen import EMPTY
from agentroster._values.ids import ComponentId
from agentroster._values.tenant import Tenant
from agentroster.errors import ScopeClosed
from agentroster.events.bus import Bus
from agentroster.events.secrets import Configurable

NO_LEVEL = -1

NO_TABLE: Any = object.__new__(Table)
NO_TABLE.stale = True
NO_TABLE.picks = None
NO_TABLE.variants = EMPTY

_NOTHING_YET: Any = EMPTY


class Scope(Keeper):
    """A place where lookups are made. By itself, one that adds nothing to its parent but `overrides`.

    Every other kind of scope also keeps instances.

    A run is made for each request. What every request uses has a slot. The rest has its default here on the class,
    so an empty `__dict__` says that nothing unusual has happened to a run.
    """

    __slots__ = (
        "caches", "closed", "closing",
        "layer", "nodes", "outer", "overrides", "owner", "parent", "table", "tenant", "token", "values",
    )  # fmt: skip

    role: Role | Literal["user", "thread"] = "override"
    token: Token[Frame] | None
    """From making it current."""
    owner: AppScope
    parent: Scope | None
    tenant: TenantScope | None
    layer: Layer | None
    table: Table
    overrides: tuple[OverrideScope, ...]
    """Those that were opened around it, in its task."""
    settings: Mapping[str, Any] = EMPTY
    user: str | None = None
    thread_id: str | None = None
    member: MemberScope | None = None
    """For a run: the scope of its thread or else of its user, once it has joined one."""
    members: OrderedDict[str | None, MemberScope] = _NOTHING_YET
    """The users of the app or a tenant, or the threads of a user, the least recently used first."""

    caches: tuple[dict[Node, Any], ...]
    """By level, the `cache` of each scope from the app to this one."""
    values: tuple[Any, ...]
    """What is in its layer's slots."""
    thread_slots: Slots | None = None

    closing_elsewhere: tuple[Closing, ...] = ()
    """Batches in the background with instances from in here."""
    earlier: list[Any] | None = None
    """For the runs of a request that has set its instances aside: one list, with their teardown until that starts."""

    def __init__(self, app: AppScope, level: int) -> None:
        self.owner = app
        self.level = level
        self.parent = self.tenant = self.layer = self.outer = self.token = None
        self.table = NO_TABLE
        self.nodes = EMPTY
        self.overrides = self.values = ()
        self.cache = {}
        self.claims = {}
        self.closers = []
        self.closing = self.closed = False

    def stand_under(self, parent: Scope, overrides: Sequence[OverrideScope]) -> Self:
        """Become a view of `parent` that keeps no instances, and has `overrides` too."""
        self.parent, self.tenant, self.caches = parent, parent.tenant, parent.caches
        self.overrides = tuple(dict.fromkeys((*parent.overrides, *overrides)))
        return self

    # Where it is.

    @property
    def run(self) -> RunScope | None:
        return self.parent.run if self.parent else None

    @property
    def root(self) -> RunScope | None:
        return self.parent.root if self.parent else None

    @property
    def keeper(self) -> Scope:
        """The innermost scope that keeps instances: this one, unless it only adds overrides."""
        return self.parent.keeper if self.role == "override" and self.parent else self

    def beyond_agents(self) -> Scope:
        """This scope or, for a run that the gate has opened for an agent and that adds nothing, the one around it."""
        return self

    def at(self, level: int) -> Scope:
        """The scope around this one that keeps the instances of `level`. There must be one."""
        scope: Any = self
        while scope.level != level:
            scope = scope.parent
        return scope  # type: ignore[no-any-return]

    def chain(self) -> list[Scope]:
        """The app, the tenant and the runs that lead to this scope, outermost first. These have layers."""
        outer = self.parent.chain() if self.parent else []
        return [*outer, self] if self.role in ("app", "tenant", "run") else outer

    def homes(self) -> list[Scope]:
        """The scopes whose instances are served here, innermost first."""
        homes: list[Scope] = []
        scope: Scope | None = self.keeper if self.level == NO_LEVEL else self
        member = scope and scope.member
        while scope is not None:
            homes.append(scope)
            scope = member if member is not None and scope.level == RUN else scope.parent
        return homes

    def with_members(self) -> list[Scope]:
        return [self, *(inner for member in list(self.members.values()) for inner in member.with_members())]

    def with_overrides(self, overrides: Sequence[OverrideScope]) -> Scope:
        """This scope as a task sees it that has `overrides` open too."""
        return Scope(self.owner, NO_LEVEL).stand_under(self, overrides) if overrides else self

    def overrides_in_force(self) -> list[OverrideScope]:
        """The oldest first."""
        if not (self.overrides or self.owner.everywhere):
            return []
        overrides = {scope for scope in (*self.overrides, *self.owner.everywhere) if not scope.closed}
        return sorted(overrides, key=lambda scope: scope.own().serial)

    @property
    def label(self) -> str:
        """Where this is, for a message."""
        if self.tenant:
            return f'for tenant "{self.tenant.id}"'
        return "in this run" if self.run else "in the app"

    @property
    def config(self) -> RunConfig:
        return derive(None, EMPTY, EMPTY, run_id=self.owner.new_id(), tenant=None)

    @property
    def threads(self) -> Slots:
        """Limits the worker threads of the tenant's sync calls or, without a tenant, of all that have none."""
        holder = self.tenant or self.owner
        if holder.thread_slots is None:
            with self.owner.lock:
                holder.thread_slots = holder.thread_slots or Slots(self.owner.max_threads)
        return holder.thread_slots

    def check_open(self) -> None:
        if self.owner.closed:
            raise ScopeClosed("the registry is closed. To open it again, enter it with `with` or `async with`")
        if self.run and self.run.closed:
            raise ScopeClosed(
                f"the run has ended{' ' + self.label if self.tenant else ''}. "
                "Work that outlives a run opens its own, with registry.run(tenant=..., parent=None)"
            )
        if self.tenant and self.tenant.closed:
            raise ScopeClosed(f'tenant "{self.tenant.id}" has been evicted, and its instances closed')
        if self.keeper.closed:
            raise ScopeClosed(f"the {self.keeper.role} has been evicted, and its instances closed")

    # Its names.

    def own(self) -> Layer:
        """The layer, made on first use: most runs never need one."""
        if self.layer is None:
            with self.owner.lock:
                if self.layer is None:
                    self.layer = Layer(cast(Role, self.role), self.level, self.owner.lock)
        return self.layer

    def editable_layer(self) -> Layer:
        with self.owner.lock:
            if (layer := self.own()).is_shared:
                self.outdate()
                self.layer = layer = layer.private_copy()
        return layer

    def layers(self) -> list[Layer]:
        return [scope.own() for scope in self.chain()]

    def holder_of(self, layer: Layer) -> Scope:
        """The scope, among those that apply here, that has `layer`."""
        fakes = (scope for scope in (*self.overrides, *self.owner.everywhere) if scope.layer is layer)
        return next(fakes, None) or self.at(layer.level)

    def value_of(self, definition: Definition) -> Any:
        """The object of a definition that is not built, or `NOTHING`."""
        if definition.slot is None:
            return definition.value
        return self.at(definition.layer.level).values[definition.slot]

    def current_table(self) -> Table:
        """The table for this scope's layers as they are now. Raises once the scope has ended."""
        if not (table := self.table).stale:
            return table
        with self.owner.lock:
            self.check_open()
            parent = self.parent if self.level > TENANT else None
            if parent and not self.has_the_overrides_of(parent):
                parent = None
            if parent and not self.layer and (self.run is None or self.run.picks is parent.current_table().picks):
                table = parent.current_table()
            else:
                table = self.plain_table(self.overrides_in_force())
                if parent:
                    table.inherit(parent.current_table(), self.own())
                for layer in (*table.layers, *table.overrides):
                    if layer is not self.layer:  # which `outdate` sees to, without the memory of a weak set
                        layer.underlies(table)
            self.use(table)
        return table

    def has_the_overrides_of(self, parent: Scope) -> bool:
        """Whether they mean the same here. An override's release may choose by the user or thread of a root run."""
        if self.level == RUN and any(each.own().releases for each in self.owner.everywhere):
            return False
        return self.overrides == parent.overrides

    def last_table(self) -> Table:
        """The same, also after the end, since the events of stray work must still find their listeners."""
        try:
            return self.current_table()
        except ScopeClosed:
            return self.plain_table(self.overrides_in_force())

    def plain_table(self, overrides: Sequence[OverrideScope] = ()) -> Table:
        """A table for one use, which nobody keeps or outdates."""
        layers, tenant = self.layers(), self.tenant.id if self.tenant else None
        if run := self.run:
            picks, subject = run.picks, Subject(tenant, run.root.user, run.root.thread_id)
        else:
            picks, subject = Picks.under(layers, tenant, self.table.picks), Subject(tenant)
        return Table(self.owner.names, layers, [scope.own() for scope in overrides], picks, subject)

    def use(self, table: Table) -> None:
        self.table = table

    def changed(self) -> None:
        """Call under the lock after changing the layer."""
        self.own().changed()
        self.outdate()
        self.note_new_secrets()

    def outdate(self) -> None:
        """Make every table over this scope's layer start again. Call under the lock."""
        if not self.table.stale:
            self.table.outdate()
        self.own().outdate()

    def seal(self) -> None:
        """Refuse all further use. Call under the lock."""
        self.closing = self.closed = True
        for instance in self.instances():
            self.drop(instance)
        if self.level in (USER, THREAD):
            self.table = NO_TABLE  # it was the tenant's, which others go on using
        else:
            self.own().closed = True
            self.outdate()


class AppScope(Scope):
    """The outermost scope, with the state that all of one registry's scopes share. The registry completes it."""

    role = "app"
    registry: Any
    """The `Registry` that follows the context, for providers that have found this scope."""

    def __init__(
        self,
        bus: Bus,
        *,
        teardown_timeout: float,
        max_threads: int,
        max_idle: float,
        max_users: int,
        max_conversations: int,
    ) -> None:
        super().__init__(self, APP)
        self.lock = lock_held_across_forks()
        """Guards bookkeeping only. No factory, teardown, loader or receiver runs while it is held."""
        self.names = Names(self.lock)
        self.bus = bus
        self.caches = (
            self.cache,
            _NOTHING_YET,
            _NOTHING_YET,
            _NOTHING_YET,
        )  # a run without a tenant adds its own to these
        self.teardown_timeout, self.max_threads = teardown_timeout, max_threads
        self.new_id: Callable[[], str] = new_id
        self.locked = self.has_tenants = False
        self.entered = self.entered_async = 0

        self.shared_scopes: set[SharedScope] = set()
        """In use, or evicted and waiting for their last run."""
        self.crowds = {USER: Crowd(max_users), THREAD: Crowd(max_conversations)}
        self.max_idle, self.next_idle_check = max_idle, 0.0
        self.scopes_with_new_secrets: WeakSet[Scope] = WeakSet()
        """Those that came, went or got a credential since redaction last looked. It empties this under the lock."""
        self.open_runs: set[RunScope] = set()
        """The roots. They add and remove themselves without the lock."""
        self.everywhere: list[OverrideScope] = []
        self.dependents: dict[Hashable, dict[Instance, Scope]] = {}
        """The shared instances, with their scopes, by each of their `keys`."""
        self.retired: list[tuple[set[RunScope], Scope, set[Instance] | None]] = []
        """When those runs have ended, these instances of the scope will close, or with `None` the whole scope."""
        self.visitors: WeakSet[AppScope] = WeakSet()
        """The registries whose factories have looked into this one. What it retires waits for their runs too."""
        self.visited: WeakSet[AppScope] = WeakSet()
        """Those that have this one among their `visitors`."""
        self.in_background: tuple[Closing, ...] = ()
        self.waits: dict[object, tuple[list[Any], Any, Latch]] = {}
        """For each waiting lookup: the builds that it holds up, the build that it waits for, and its latch."""

    def define(self, id: ComponentId, source: Any, scope: Scope) -> Definition:
        """Turn a source into a definition for the scope's layer. `NOTHING` stands for `Required()`."""
        raise NotImplementedError

    def report(self, scope: Scope, kind: str, component: ComponentId, payload: Any) -> None:
        raise NotImplementedError

    def loop_for_sync_code(self) -> Loop:
        """Where async work is done for this thread, which must have no loop of its own."""
        raise NotImplementedError

    def notice_changes(self) -> None:
        """Let a container see which of its providers have been added or overridden."""

    def use(self, table: Table) -> None:
        self.table = table
        self.nodes = EMPTY if self.has_tenants else table.nodes  # with tenants, a lost context must not pass for it


class SharedScope(Scope):
    """A tenant, a user or a thread. Many runs use its instances, until it is evicted and the last of them has ended."""

    __slots__ = ("_config", "evicted", "used_at")

    parent: Scope

    def __init__(self, parent: Scope, level: int) -> None:
        super().__init__(parent.owner, level)
        self.parent, self.tenant = parent, parent.tenant
        self.caches = (*parent.caches[:level], self.cache, *parent.caches[level + 1 :])
        self.used_at, self.evicted = 0.0, False
        self._config: RunConfig | None = None

    @property
    def config(self) -> RunConfig:
        with self.owner.lock:
            if self._config is None:
                tenant, own = self.tenant, {"user": self.user, "thread_id": self.thread_id}
                of_tenant = tenant.settings if tenant else EMPTY
                config = derive(None, of_tenant, own, run_id=self.owner.new_id(), tenant=tenant and tenant.id)
                self._config = shared_config(config, self.role)
            return self._config

    def evict(self) -> None:
        """Let no further run join it. Call under the lock."""
        self.evicted = True

    def seal(self) -> None:
        super().seal()
        self.owner.shared_scopes.discard(self)
        if self.secrets or self.level == TENANT:
            self.note_new_secrets()

    def note_new_secrets(self) -> None:
        self.owner.scopes_with_new_secrets.add(self)


class TenantScope(SharedScope):
    __slots__ = ("declared", "fresh_until", "id", "listed_in", "loaded_async", "loaded_at", "settings")

    role = "tenant"

    def __init__(self, app: AppScope, id: str, declared: Tenant) -> None:
        super().__init__(app, TENANT)
        self.tenant, self.id, self.declared, self.settings = self, id, declared, declared.settings
        self.fresh_until = -math.inf
        """Runs may join without the lock until then."""
        self.loaded_at, self.loaded_async = 0.0, False
        self.listed_in: Mapping[str, Tenant] | None = None
        """The dict that it came from. A dict is quick enough to check at each run."""

    def evict(self) -> None:
        self.evicted, self.fresh_until = True, -math.inf


class MemberScope(SharedScope):
    """A user of a tenant or the app, or a thread of a user. It has no layer, so its names are those of the tenant.

    Anonymous threads are under a user whose id is `None`, which keeps no instances itself.
    """

    __slots__ = ("id", "role", "thread_id", "user")

    def __init__(self, parent: Scope, id: str | None) -> None:
        """Call under the lock."""
        if isinstance(parent, MemberScope):
            super().__init__(parent, THREAD)
            self.role, self.user, self.thread_id = "thread", parent.user, id
        else:
            super().__init__(parent, USER)
            self.role, self.user, self.thread_id = "user", id, None
        self.id = id
        if parent.members is _NOTHING_YET:
            parent.members = OrderedDict()
        parent.members[id] = self
        self.owner.shared_scopes.add(self)
        self.owner.crowds[self.level].count(self.tenant, parent, +1)

    @property
    def of_user(self) -> MemberScope:
        return self.parent if isinstance(self.parent, MemberScope) else self

    def evict(self) -> None:
        if not self.evicted:
            self.evicted = True
            self.parent.members.pop(self.id, None)
            self.owner.crowds[self.level].count(self.tenant, self.parent, -1)


class OverrideScope(Scope):
    """Instances built on its fakes live in their usual scopes. It only sees to it that they end with it."""

    def __init__(self, parent: Scope) -> None:
        super().__init__(parent.owner, NO_LEVEL)
        self.stand_under(parent, ())
        self.overrides = (*(scope for scope in parent.overrides if not scope.closed), self)
        self.tied: WeakKeyDictionary[Instance, Scope] = WeakKeyDictionary()


class RunScope(Scope):
    __slots__ = ("children", "ending", "is_async", "member", "picks", "tenant_id", "thread_id", "up", "user")

    role = "run"
    tenant_id: str | None
    picks: Picks
    """The versions that it opened on, which it keeps when the app's layer changes."""
    is_async: bool
    up: RunScope | None
    """The parent run."""
    children: set[RunScope] | None
    ending: tuple[Closing, ...] | None
    """`None` until its block is left. From then on it closes its own instances, and these latches wait for that."""
    parent_config: RunConfig | None = None
    """The config given as `parent=`, of a run that is not open here."""
    is_awaited = False
    """Whether something retired waits for its end."""
    failure: Exception | None = None
    """What the run must end with, even if the code that it was raised in has caught it."""
    is_rolled_back = False
    """Whether its request has failed, and has set instances aside that had a teardown."""
    pending_failure: BaseException | None = None
    """Why its request has failed, while that request's code may still be running. Its instances will close with it."""
    has_crashed_instance = False
    is_held_by_factory = False
    """Whether a generator factory yields inside it. Then it has used nothing that closes before that factory does."""
    at_end: tuple[Callable[[], None], ...] = ()

    # For the gate and for events.
    invocation: tuple[ComponentId, Any] | None = None
    """The agent or graph that the run is for, with the payload of its `started` event."""
    enclosing: Any = None
    """The span that it was opened in."""
    calls = 0
    agent: ComponentId | None = None
    """The agent that it runs, or else its parent's."""
    slots: Slots | None = None
    info: Any = None
    redaction: Any = None

    @property
    def run(self) -> RunScope:
        return self

    @property
    def root(self) -> RunScope:
        return self.up.root if self.up else self

    @property
    def keeper(self) -> Scope:
        return self

    def beyond_agents(self) -> Scope:
        is_only_a_call = self.invocation is not None and not (self.layer or self.settings)
        return self.up.beyond_agents() if self.up and is_only_a_call else self

    def family(self) -> Iterator[RunScope]:
        yield self
        for child in list(self.children or ()):
            yield from child.family()

    def use(self, table: Table) -> None:
        self.table = table
        self.nodes = table.nodes

    def note_spent(self, closer: Closer) -> None:
        """A later teardown or a stray task may ask for what `closer` has closed, and must be given a new instance."""
        closer.is_forgotten = True
        with self.owner.lock:
            for run in self.family() if self.children else (self,):
                run.withhold(closer)

    def outdate(self) -> None:
        for run in self.family():  # their table may be the tenant's, which others go on using
            run.table, run.nodes = NO_TABLE, EMPTY
        super().outdate()

    def seal(self) -> None:
        """Refuse all further use. It needs no lock, unless a table was made over its layer or it has a parent's."""
        self.closing = self.closed = True
        self.table = NO_TABLE
        self.nodes = EMPTY
        self.cache.clear()
        self.claims.clear()
        if (layer := self.layer) is not None and (layer.derived or not layer.is_shared):
            self._seal_layer(layer)
        if (up := self.up) is None:
            self.owner.open_runs.discard(self)
        else:
            if self.layer is not None or self.__dict__ or self.member is not up.member:
                self._leave_secrets_to(self.root)
            up.children.discard(self)  # type: ignore[union-attr]
        if self.ending:
            for latch in self.ending:
                latch.set()

    def _seal_layer(self, layer: Layer) -> None:
        if layer.derived:
            with self.owner.lock:
                layer.outdate()
        layer.closed = not layer.is_shared

    def _leave_secrets_to(self, root: RunScope) -> None:
        """A child's exception, or its result, may carry what it was given into the events of its parent."""
        with self.owner.lock:
            for definition in self.layer.supplied() if self.layer else ():
                if definition.id.kind == "credential" and (value := self.value_of(definition)) is not NOTHING:
                    root.keep_secret(value)
            for value in list((self.member.secrets or {}).values()) if self.member else ():
                root.keep_secret(value)
            if "configurable" in self.settings:
                root.keep_secret(Configurable(self.settings["configurable"]))
