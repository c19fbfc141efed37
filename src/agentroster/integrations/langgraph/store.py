"""A LangGraph store that keeps to its owner's namespaces."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

from langgraph.store.base import BaseStore, Item, ListNamespacesOp, MatchCondition, Op, Result, SearchOp

from agentroster.integrations.langgraph.keys import Whose


class ScopedStore(BaseStore):
    """Every method of a store goes through `batch` or `abatch`."""

    def __init__(self, inner: BaseStore, whose: Whose) -> None:
        self.inner: BaseStore = inner.inner if isinstance(inner, ScopedStore) else inner
        self._whose = whose
        self.supports_ttl, self.ttl_config = inner.supports_ttl, inner.ttl_config

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        if (owner := self._whose()) is None:
            return self.inner.batch(ops)
        label = owner.store_label()
        return [_unlabelled(result) for result in self.inner.batch([_labelled(op, label) for op in ops])]

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        if (owner := self._whose()) is None:
            return await self.inner.abatch(ops)
        label = owner.store_label()
        return [_unlabelled(result) for result in await self.inner.abatch([_labelled(op, label) for op in ops])]


def _labelled(op: Op, label: str) -> Op:
    if isinstance(op, SearchOp):
        return op._replace(namespace_prefix=(label, *op.namespace_prefix))
    if not isinstance(op, ListNamespacesOp):
        return op._replace(namespace=(label, *op.namespace))
    conditions = [MatchCondition("prefix", (label,))]
    for kind, path in op.match_conditions or ():
        if kind == "prefix":
            conditions.append(MatchCondition(kind, (label, *path)))
        else:  # the second keeps a wildcard in the suffix from matching the label
            conditions += [MatchCondition(kind, path), MatchCondition("prefix", (label, *["*"] * len(path)))]
    return op._replace(match_conditions=tuple(conditions), max_depth=None if op.max_depth is None else op.max_depth + 1)


def _unlabelled(result: Any) -> Any:
    if isinstance(result, list):
        return [_unlabelled(entry) for entry in result]
    if isinstance(result, Item):
        result = copy.copy(result)  # a store in memory hands out the item that it keeps
        result.namespace = result.namespace[1:]
    return result[1:] if isinstance(result, tuple) else result
