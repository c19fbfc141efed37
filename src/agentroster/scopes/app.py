"""The app scope: the outermost layer, and the state that all of one registry's scopes share."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any
from weakref import WeakSet, WeakValueDictionary

from agentroster.components.config import new_id
from agentroster.components.ids import ComponentId
from agentroster.forks import lock_held_across_forks, repair_after_fork
from agentroster.loops import Latch
from agentroster.scopes.definition import Definition
from agentroster.scopes.layer import Layer
from agentroster.scopes.reaper import Reaper
from agentroster.scopes.scope import Scope
from agentroster.scopes.table import Lookup
from agentroster.threads import Slots

if TYPE_CHECKING:
    from agentroster.scopes.build import Build
    from agentroster.scopes.overrides import OverrideScope
    from agentroster.scopes.tenants import TenantCache, TenantScope


class AppScope(Scope):
    role = "app"
    tenants: TenantCache
    registry: Any
    """The `Registry` that follows the context, for providers that have found this scope."""

    def __init__(
        self, define: Callable[[ComponentId, Any, Scope], Definition], *, teardown_timeout: float, max_threads: int
    ) -> None:
        # Guards bookkeeping only. No factory, teardown, loader or receiver runs while it is held.
        self.lock = lock_held_across_forks()
        super().__init__(self, Layer())
        self.define = define
        """Turns a source into a definition. `NOTHING` stands for `Required()`."""
        self.new_id: Callable[[], str] = new_id
        self.before_run: Callable[[], None] | None = None
        """Lets a container notice changes to its providers."""
        self.report: Callable[[Scope, str, ComponentId, Any], object] = lambda *event: None
        """Emits an event, given its scope, kind, component and payload."""
        self.tracing = False
        """Whether anyone hears the events of level trace."""
        self.reaper = Reaper(self)
        self.tenant_scopes: set[TenantScope] = set()
        """Loaded, or evicted and waiting for their last run."""
        self.tenants_with_new_secrets: WeakSet[Scope] = WeakSet()
        """Those that came, went or got a credential since redaction last looked. It empties this under the lock."""
        self.everywhere: list[OverrideScope] = []
        self.open_overrides = 0
        self.lookups: WeakValueDictionary[Hashable, Lookup] = WeakValueDictionary()
        self.waits: dict[object, tuple[list[Build], Build, Latch]] = {}
        """For each waiting lookup: the builds that it holds up, the build that it waits for, and its latch."""
        self.loaded_catalog: Any = None
        self.catalog_edition = 0
        self.teardown_timeout = teardown_timeout
        self.max_threads = max_threads
        self.thread_slots: Slots | None = None
        self.locked = False
        self.entered = 0
        self.entered_async = 0
        repair_after_fork(self.reaper, Reaper.leave_to_the_parent)
