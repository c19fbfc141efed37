"""A scope: a place in the nest of app, tenant, runs and overrides, and the instances that live there."""

from __future__ import annotations

from contextvars import Token
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from agentroster.components.config import RunConfig, derive
from agentroster.components.frozen import EMPTY
from agentroster.errors import ScopeClosed
from agentroster.scopes.context import CURRENT, Frame
from agentroster.scopes.definition import NOTHING, Definition
from agentroster.scopes.layer import Layer
from agentroster.scopes.table import Table
from agentroster.threads import Slots

if TYPE_CHECKING:
    from agentroster.scopes.app import AppScope
    from agentroster.scopes.build import Build
    from agentroster.scopes.overrides import OverrideScope
    from agentroster.scopes.runs import RunScope
    from agentroster.scopes.teardown import Closing
    from agentroster.scopes.tenants import TenantScope

MAX_SECRETS = 1024

UNSET_TABLE: Any = object.__new__(Table)
UNSET_TABLE.stale = True


class Scope(Frame):
    """By itself, a scope that adds nothing to its parent but `overrides`."""

    __slots__ = (
        "__weakref__",
        "_token",
        "closed",
        "closing",
        "closing_elsewhere",
        "depth",
        "instances",
        "layer",
        "overrides",
        "parent",
        "root",
        "run",
        "secrets",
        "table",
        "tenant",
        "to_close",
    )

    role: ClassVar[Literal["app", "tenant", "run", "override"]] = "override"
    owner: AppScope

    def __init__(self, app: AppScope, layer: Layer | None = None) -> None:
        self.owner = app
        self.outer = None
        self.layer = layer
        self.parent: Scope | None = None
        self.depth = 0
        self.tenant: TenantScope | None = None
        self.root: RunScope | None = None
        self.run: RunScope | None = None
        self.overrides: tuple[OverrideScope, ...] = ()  # those that were opened around it, in its task
        self.table: Table = UNSET_TABLE
        self.instances: dict[Definition, tuple[Build, ...]] = {}
        self.to_close: dict[Build, None] = {}
        self.secrets: dict[object, Any] | None = None
        self.closing = self.closed = False
        self.closing_elsewhere: tuple[Closing, ...] = ()  # batches in the background with instances from in here
        self._token: Token[Frame | None] | None = None

    def place_under(self, parent: Scope) -> None:
        self.parent, self.depth = parent, parent.depth + 1
        self.tenant, self.root, self.run = parent.tenant, parent.root, parent.run

    def with_overrides(self, overrides: tuple[OverrideScope, ...]) -> Scope:
        """This scope as a task sees it that has `overrides` open too."""
        scope = Scope(self.owner)
        scope.place_under(self)
        scope.overrides = tuple(dict.fromkeys((*self.overrides, *overrides)))
        return scope

    @property
    def keeper(self) -> Scope:
        """The innermost scope that can own instances: this one, unless it only adds overrides."""
        return self.run or self.tenant or self.owner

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

    def own(self) -> Layer:
        """The layer, made on first use: most runs never need one."""
        if self.layer is None:
            with self.owner.lock:
                if self.layer is None:
                    self.layer = Layer()
        return self.layer

    def chain(self) -> list[Scope]:
        """The app, the tenant and the runs that lead to this scope, outermost first."""
        chain = []
        scope: Scope | None = self
        while scope is not None:
            if scope.role != "override":
                chain.append(scope)
            scope = scope.parent
        return chain[::-1]

    def current_table(self) -> Table:
        """The table for this scope's layers as they are now. Raises once the scope has ended."""
        if not self.table.stale:
            return self.table
        app, parent = self.owner, self.parent
        with app.lock:
            self.check_open()
            adds_only_its_layer = parent and self.role == "run" and self.overrides == parent.overrides
            if parent and adds_only_its_layer and not self.layer:
                self.table = parent.current_table()
                return self.table
            table = self._new_table()
            if parent and adds_only_its_layer:
                table.inherit(parent.current_table(), self.own())
            for scope in (*self.chain(), *table.overrides):
                if scope is not self:
                    scope.own().underlies(table)
            self.table = table  # last, because it is read without the lock
            return table

    def last_table(self) -> Table:
        """The same, also after the end, since the events of stray work must still find their listeners."""
        try:
            return self.current_table()
        except ScopeClosed:
            return self._new_table()

    def _new_table(self) -> Table:
        overrides = {scope for scope in (*self.overrides, *self.owner.everywhere) if not scope.closed}
        return Table(self.owner, self.chain(), sorted(overrides, key=lambda scope: scope.order))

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

    def keep_secret(self, value: Any) -> None:
        """Remember, for redaction, a credential that is in no layer: built, or replaced. Call under the lock."""
        secrets = self.secrets = self.secrets or {}
        key = value if type(value) is str else id(value)
        secrets[key] = secrets.pop(key, value)
        if len(secrets) > MAX_SECRETS:
            del secrets[next(iter(secrets))]
        self.note_new_secrets()

    def note_new_secrets(self) -> None:
        """Call under the lock when its credentials may have changed. Only a tenant's are indexed, and need this."""

    def keep_credential(self, definition: Definition) -> None:
        if definition.id.kind == "credential" and definition.value is not NOTHING:
            self.keep_secret(definition.value)

    def changed(self) -> None:
        """Call under the lock after changing the layer."""
        self.own().changed()
        self.note_new_secrets()
        self.outdate()

    def outdate(self) -> None:
        """Make every table over this scope's layer start again. Call under the lock."""
        self.table.stale = True
        self.own().outdate()

    def seal(self) -> None:
        """Refuse all further use. Call under the lock."""
        self.closing = self.closed = True
        if self.layer is not None:
            self.outdate()
        self.table = UNSET_TABLE
        self.instances = {}

    def enter(self) -> None:
        """Become the current scope."""
        outer = CURRENT.get()
        while outer and outer.owner is self.owner and isinstance(outer, Scope):  # shadowed, so not worth keeping
            outer = outer.outer
        self.outer = outer
        self._token = CURRENT.set(self)

    def leave(self) -> bool:
        """Stop being current, and say whether that worked.

        A generator or a fixture may end the block in another context, or after other scopes were
        entered. Resetting then would raise, or would put back a scope that belongs to someone else.
        """
        token, frame = self._token, CURRENT.get()
        while frame is not self:
            ended = isinstance(frame, Scope) and (frame.closed or frame.keeper.closed)
            entered = frame._token if ended else None  # type: ignore[union-attr]
            if entered is None or entered.old_value is Token.MISSING:
                return False
            frame = entered.old_value
        if token is None:
            return False
        try:
            CURRENT.reset(token)
        except (ValueError, RuntimeError):
            return False
        self._token = None
        if isinstance(before := token.old_value, Scope) and before.closed:  # it ended while this one was current
            before.leave()
        return True
