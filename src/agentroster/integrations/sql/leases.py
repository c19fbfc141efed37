"""Keeping this process's holds alive, from a thread, so that neither a long request nor a busy event loop loses one."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from weakref import WeakValueDictionary

from agentroster.models.spending import Hold


class Leases:
    """Holds are kept weakly: that of a request which was dropped without being ended expires like a dead worker's."""

    def __init__(self, renew: Callable[[str | None, list[str]], None], every: float) -> None:
        self._renew, self._every = renew, every
        self._lock = threading.RLock()  # the garbage collector may end a request at any moment, in any thread
        self._holds: WeakValueDictionary[str, Hold] = WeakValueDictionary()
        self._is_running = False

    def keep(self, hold: Hold) -> None:
        with self._lock:
            self._holds[hold.estimate.id] = hold
            if not self._is_running:
                threading.Thread(target=self._run, name="agentroster-leases", daemon=True).start()
                self._is_running = True

    def drop(self, id: str) -> None:
        with self._lock:
            self._holds.pop(id, None)

    def _run(self) -> None:
        while True:
            time.sleep(self._every)
            if not (by_tenant := self._ids_by_tenant()):
                return
            for tenant, ids in by_tenant.items():
                self._renew(tenant, ids)

    def _ids_by_tenant(self) -> dict[str | None, list[str]]:
        by_tenant = defaultdict(list)
        with self._lock:
            for reference in self._holds.valuerefs():
                if hold := reference():
                    by_tenant[hold.estimate.tenant].append(hold.estimate.id)
            self._is_running = bool(by_tenant)
        return by_tenant
