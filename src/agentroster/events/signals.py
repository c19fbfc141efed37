"""A blinker signal that is ordered, holds its receivers strongly, and can be changed while it sends."""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar

from blinker import ANY, NamedSignal

from agentroster._system.forks import repair_after_fork
from agentroster._values.ids import ComponentId
from agentroster._values.signatures import is_async

F = TypeVar("F", bound=Callable[..., Any])


class _Connection(NamedTuple):
    held: Any
    """The receiver, or a weak reference to it."""
    senders: tuple[Any, ...]

    @property
    def receiver(self) -> Any:
        """`None` once a weakly held one is gone."""
        return self.held() if isinstance(self.held, weakref.ref) else self.held


class EventSignal(NamedSignal):
    """What `registry.events.signal(kind)` returns. A sender is a component's id without its version.

    Blinker keeps receivers in sets that it changes in place. This keeps them in a dict that each change replaces,
    so a send reads it without a lock. Blinker's other methods all go through the four that are overridden here.
    """

    def __init__(self, name: str, changed: Callable[[], None]) -> None:
        super().__init__(name)
        self._changed = changed
        self._connections: dict[object, _Connection] = {}
        self._renew_lock()
        repair_after_fork(self, EventSignal._renew_lock)

    def connect(self, receiver: F, sender: Any = ANY, weak: bool = False) -> F:
        if is_async(receiver):
            raise TypeError("a signal's receiver is sync. For an async one, use registry.listeners.register")
        sender, key = _normalised(sender), _identity(receiver)
        held: Any = receiver
        if weak:
            held = weakref.WeakMethod(receiver) if inspect.ismethod(receiver) else weakref.ref(receiver)
        with self._lock:
            connections = self._alive()
            others = _other_senders(connections.get(key), sender)
            self._replace({**connections, key: _Connection(held, (*others, sender))})
        self._changed()
        self.receiver_connected.send(self, receiver=receiver, sender=sender, weak=weak)
        return receiver

    def disconnect(self, receiver: Callable[..., Any], sender: Any = ANY) -> None:
        sender, key = _normalised(sender), _identity(receiver)
        with self._lock:
            connections = self._alive()
            if sender is not ANY and (others := _other_senders(connections.get(key), sender)):
                connections[key] = _Connection(connections[key].held, others)
            else:
                connections.pop(key, None)
            self._replace(connections)
        self._changed()
        self.receiver_disconnected.send(self, receiver=receiver, sender=sender)

    def receivers_for(self, sender: Any) -> Generator[Callable[..., Any], None, None]:
        """In the order of their connection."""
        for connection in self._connections.values():
            if ANY in connection.senders or sender in connection.senders:
                if (receiver := connection.receiver) is not None:
                    yield receiver

    def has_receivers_for(self, sender: Any) -> bool:
        return next(self.receivers_for(_normalised(sender)), None) is not None

    def _alive(self) -> dict[object, _Connection]:
        return {key: each for key, each in self._connections.items() if each.receiver is not None}

    def _replace(self, connections: dict[object, _Connection]) -> None:
        self._connections = connections
        self.receivers = {key: each.held for key, each in connections.items()}

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()


def _normalised(sender: Any) -> Any:
    return ComponentId(sender).key if isinstance(sender, str) else sender


def _identity(receiver: Callable[..., Any]) -> object:
    """Each read of a method makes a new object, so it is known by its owner and its name or function."""
    if inspect.ismethod(receiver):
        return id(receiver.__self__), id(receiver.__func__)
    if inspect.isbuiltin(receiver):
        return id(receiver.__self__), receiver.__name__
    return id(receiver)


def _other_senders(connection: _Connection | None, sender: Any) -> tuple[Any, ...]:
    if connection is None:
        return ()
    return tuple(each for each in connection.senders if each != sender)
