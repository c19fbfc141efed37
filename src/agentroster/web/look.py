"""A run that only looks at what the caller has, and so is no part of the history."""

from __future__ import annotations

from typing import Any

from agentroster.registry.blocks import RunBlock
from agentroster.registry.registry import Registry
from agentroster.scopes.definition import NOTHING
from agentroster.web.access import Access


class Look(RunBlock):
    def __init__(self, registry: Registry, caller: Access) -> None:
        settings = caller.identity
        super().__init__(registry, settings.pop("tenant", NOTHING), None, settings, None)

    def _start(self, *_: Any) -> None:
        pass

    def _finish(self, *_: Any) -> None:
        pass
