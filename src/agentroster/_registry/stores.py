"""The opt-in wrapper that reports a store's reads and writes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from agentroster._registry.registry import Registry
from agentroster._values.descriptors import ComponentDescriptor
from agentroster.events.payloads import failure

READS = frozenset({
    "contains", "exists", "fetch", "find", "get", "getitem", "items", "iter", "keys", "len", "list", "load",
    "mget", "query", "read", "scan", "search", "similarity", "values",
})  # fmt: skip
WRITES = frozenset({
    "add", "append", "clear", "delete", "delitem", "insert", "mdelete", "mset", "pop", "put", "remove", "save",
    "set", "setdefault", "setitem", "update", "upsert", "write",
})  # fmt: skip


class ObservedStore:
    """Wraps a store, and reports its calls as `store.read`, `store.write` and `store.failed` events.

        registry.stores.register("notes", providers.Factory(ObservedStore, store, reads=["lookup"]))

    The registry fills in `registry` and `descriptor`. A method counts as a read or a write by its name or the first
    word of it, with or without the `a` of an async one: `get`, `aget` and `get_tuple` are reads. `reads` and `writes`
    name more.
    """

    def __init__(
        self,
        store: Any,
        registry: Registry,
        descriptor: ComponentDescriptor,
        reads: Collection[str] = (),
        writes: Collection[str] = (),
    ) -> None:
        kinds = {**dict.fromkeys(READS, "read"), **dict.fromkeys(WRITES, "write")}
        kinds |= {**dict.fromkeys(reads, "read"), **dict.fromkeys(writes, "write")}
        vars(self).update(__wrapped__=store, _registry=registry, _id=descriptor.id, _kinds=kinds)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:  # so that `isinstance` sees the store
        return type(self.__wrapped__)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.__wrapped__, name)
        word = name.strip("_").partition("_")[0]
        kind = self._kinds.get(name) or self._kinds.get(word) or self._kinds.get(word.removeprefix("a"))
        return self._observed(member, name, f"store.{kind}") if kind and callable(member) else member

    def __getitem__(self, key: Any) -> Any:
        return self.__getattr__("__getitem__")(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.__getattr__("__setitem__")(key, value)

    def __delitem__(self, key: Any) -> None:
        self.__getattr__("__delitem__")(key)

    def __contains__(self, key: Any) -> bool:
        return bool(self.__getattr__("__contains__")(key))

    def __iter__(self) -> Iterator[Any]:
        yield from self.__getattr__("__iter__")()

    def __enter__(self) -> Any:
        return self._rewrapped(self.__wrapped__.__enter__())

    def __exit__(self, *details: Any) -> Any:
        return self.__wrapped__.__exit__(*details)

    async def __aenter__(self) -> Any:
        return self._rewrapped(await self.__wrapped__.__aenter__())

    async def __aexit__(self, *details: Any) -> Any:
        return await self.__wrapped__.__aexit__(*details)

    def _rewrapped(self, entered: Any) -> Any:
        return self if entered is self.__wrapped__ else entered

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __bool__(self) -> bool:
        return bool(self.__wrapped__)

    def _observed(self, method: Callable[..., Any], name: str, kind: str) -> Callable[..., Any]:
        @contextmanager
        def reporting_failure() -> Iterator[None]:
            try:
                yield
            except Exception as error:
                self._registry.emit("store.failed", self._id, {"operation": name, **failure(error)})
                raise

        def done(result: Any, args: Any, kwargs: Any) -> Any:
            payload = {"operation": name, "args": args, "kwargs": kwargs, "result": result}
            self._registry.emit(kind, self._id, payload)
            if inspect.isgenerator(result):
                return streamed(result)
            return astreamed(result) if inspect.isasyncgen(result) else result

        def streamed(items: Iterator[Any]) -> Iterator[Any]:
            with reporting_failure():
                yield from items

        async def astreamed(items: Any) -> AsyncGenerator[Any]:
            with reporting_failure():
                async with aclosing(items):
                    async for item in items:
                        yield item

        async def awaited(pending: Awaitable[Any], args: Any, kwargs: Any) -> Any:
            with reporting_failure():
                result = await pending
            return done(result, args, kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            with reporting_failure():
                result = method(*args, **kwargs)
            return awaited(result, args, kwargs) if inspect.iscoroutine(result) else done(result, args, kwargs)

        async def acall(*args: Any, **kwargs: Any) -> Any:
            return await call(*args, **kwargs)

        return functools.wraps(method)(acall if inspect.iscoroutinefunction(method) else call)
