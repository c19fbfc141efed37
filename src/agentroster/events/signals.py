"""A blinker signal that is ordered, holds its receivers strongly, and can be changed while it sends."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from blinker import ANY, NamedSignal
from blinker._utilities import make_id
from blinker.base import ANY_ID

from agentroster.components.ids import ComponentId
from agentroster.components.signatures import is_async

F = TypeVar("F", bound=Callable[..., Any])


class OrderedSignal(NamedSignal):
    """Blinker's own keeps receivers in sets, and leaves a bucket behind for each sender that it has seen."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._lock = threading.RLock()
        self._order: dict[Any, int] = {}
        self._connections = itertools.count()
        self._for_any: list[Any] | None = None  # the snapshot, while no receiver is weak or has a sender

    def connect(self, receiver: F, sender: Any = ANY, weak: bool = False) -> F:
        with self._lock:
            self._order.setdefault(make_id(receiver), next(self._connections))
            self._for_any = None
            return super().connect(receiver, sender, weak)

    def _disconnect(self, receiver_id: Any, sender_id: Any) -> None:
        with self._lock:
            self._for_any = None
            senders = self._by_receiver.get(receiver_id, set())
            for sender in list(senders) if sender_id == ANY_ID else senders & {sender_id}:
                senders.remove(sender)
                self._by_sender[sender].discard(receiver_id)
                if not self._by_sender[sender]:
                    del self._by_sender[sender]
            if not senders:
                for table in (self.receivers, self._by_receiver, self._order):
                    table.pop(receiver_id, None)

    def receivers_for(self, sender: Any) -> Generator[Callable[..., Any], None, None]:
        yield from self.snapshot(sender)

    def everyone(self) -> list[Any]:
        with self._lock:
            return list(self.receivers.values())

    def snapshot(self, *senders: Any) -> list[Any]:
        """The receivers for any of `senders`, in the order of their connection."""
        if not self.receivers or self.is_muted:
            return []
        if (known := self._for_any) is not None:
            return known.copy()
        with self._lock:
            keys = {key for s in (ANY_ID, *map(make_id, senders)) for key in self._by_sender.get(s, ())}
            found = [self.receivers[key] for key in sorted(keys, key=self._order.__getitem__)]
            if self._by_sender.keys() == {ANY_ID} and not any(type(held) in _WEAK for held in found):
                self._for_any = found
        return [alive for held in found if (alive := held() if type(held) in _WEAK else held) is not None]


_WEAK = (weakref.ref, weakref.WeakMethod)


class EventSignal(OrderedSignal):
    """What `registry.events.signal(kind)` returns. A sender is a component's id without its version."""

    def __init__(self, name: str, changed: Callable[[], None]) -> None:
        super().__init__(name)
        self._changed = changed

    def connect(self, receiver: F, sender: Any = ANY, weak: bool = False) -> F:
        if is_async(receiver):
            raise TypeError("a signal's receiver is sync. For an async one, use registry.listeners.register")
        super().connect(receiver, _sender(sender), weak)
        self._changed()
        return receiver

    def disconnect(self, receiver: Callable[..., Any], sender: Any = ANY) -> None:
        super().disconnect(receiver, _sender(sender))
        self._changed()


def _sender(sender: Any) -> Any:
    return ComponentId(sender).key if isinstance(sender, str) else sender
