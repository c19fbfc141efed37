"""Overrides: a layer that beats all others, for one task or for everyone."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING
from weakref import WeakSet

from agentroster.components.policies import ModelResolverPolicy
from agentroster.components.settings import Sources
from agentroster.scopes.layer import Layer
from agentroster.scopes.model_rules import refuse_label_clash
from agentroster.scopes.scope import Scope
from agentroster.scopes.teardown import Teardown, unfinished

if TYPE_CHECKING:
    from agentroster.scopes.build import Build

_opened = itertools.count()


class OverrideScope(Scope):
    """Instances built on its fakes live in their usual homes. It only sees to it that they end with it."""

    __slots__ = ("order", "tied")

    def __init__(self, parent: Scope, sources: Sources, policy: ModelResolverPolicy | None) -> None:
        app = parent.owner
        super().__init__(app)
        self.place_under(parent)
        self.overrides = (*(scope for scope in parent.overrides if not scope.closed), self)
        self.order = next(_opened)
        self.tied: WeakSet[Build] = WeakSet()
        self.layer = Layer([app.define(id, source, self) for id, source in sources.items()], policies=[policy])
        with app.lock:
            refuse_label_clash([*parent.chain(), self])

    def open(self, *, everywhere: bool) -> None:
        app = self.owner
        with app.lock:
            app.open_overrides += 1
            if everywhere:
                app.everywhere.append(self)
                app.outdate()
        if not everywhere:
            self.enter()

    def end(self, error: BaseException | None) -> Teardown:
        app = self.owner
        batch = Teardown(app)
        with app.lock:
            if not self.closed:
                app.open_overrides -= 1
                if self in app.everywhere:
                    app.everywhere.remove(self)
                self.seal()
                if any(build.closers and not build.home.run for build in self.tied):
                    batch.after = unfinished(app.reaper.closing)
                for build in list(self.tied):
                    build.uncache()
                    batch.add(build, error if build.home.run else None)
        self.leave()
        return batch
