"""Telling before a build whose instance it will be, so that nobody waits for one that cannot serve them."""

from __future__ import annotations

from typing import NamedTuple

from agentroster._graph.nodes import LEVELS
from agentroster._names.layers import APP, RUN, TENANT, THREAD, USER
from agentroster._names.tables import EVERYTHING
from agentroster._scopes.instances import Record
from agentroster._scopes.scope import Scope


class Forecast(NamedTuple):
    """What a node's factory has asked so far or, if its instance turned out to belong in a narrower scope, until then.

    The next build claims the node where the same steps would lead. That decides only who waits for whom. Who may share
    the instance is still for its record to say. It holds names, and nothing else of the tenant that it was made from.
    """

    questions: frozenset[str]
    level: int
    """The least that follows from the lifetimes that it used, and from what leaves no record."""

    @classmethod
    def from_record(cls, record: Record) -> Forecast:
        questions = frozenset(each.question for each in record.lookups)
        if EVERYTHING in questions or (record.config_scope is not None and record.level >= RUN):
            return cls(questions, RUN)
        return cls(questions, max((LEVELS[each.lifetime] for each in record.nodes), default=APP))

    def level_for(self, scope: Scope) -> int:
        table, keeper = scope.current_table(), scope.keeper
        levels = (APP, self.level, *(table.answer(question).level for question in self.questions))
        is_there = {TENANT: scope.tenant, USER: keeper.user, THREAD: keeper.thread_id, RUN: keeper.run}
        return max(level for level in levels if is_there.get(level, True))
