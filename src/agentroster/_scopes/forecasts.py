"""Telling before a build whose instance it will be, so that nobody waits for one that cannot serve them."""

from __future__ import annotations

from typing import NamedTuple

from agentroster._graph.nodes import LEVELS
from agentroster._names.layers import APP, RUN, TENANT, THREAD, USER
from agentroster._names.tables import EVERYTHING, Lookup
from agentroster._scopes.instances import Record
from agentroster._scopes.scope import Scope


class Answer(NamedTuple):
    """What kind of thing a lookup has found, without the thing."""

    question: str
    level: int
    lifetime: str

    @classmethod
    def of(cls, lookup: Lookup) -> Answer:
        return cls(lookup.question, lookup.level, lookup.lifetime)


class Forecast(NamedTuple):
    """What a node's factory has asked so far or, if its instance turned out to belong in a narrower scope, until then.

    The next build claims the node where the same steps would lead. That decides only who waits for whom. Who may share
    the instance is still for its record to say. It holds names, and nothing else of the tenant that it was made from.
    """

    questions: frozenset[str] = frozenset()
    level: int = APP
    """The least that follows from the lifetimes that it used, and from what leaves no record."""
    answers: frozenset[Answer] = frozenset()
    """`level` holds only for those who get the like. One tenant's key may be a user's, and the app's is shared."""

    @classmethod
    def from_record(cls, record: Record) -> Forecast:
        is_tied = any(each.question == EVERYTHING for each in record.lookups)
        if is_tied or (record.config_scope is not None and record.level >= RUN):
            level = RUN
        else:
            level = max((LEVELS[each.lifetime] for each in record.nodes), default=APP)
        answers = frozenset(Answer.of(each) for each in record.lookups if each.question != EVERYTHING)
        return cls(frozenset(each.question for each in answers), level, answers)

    def trimmed_to(self, record: Record) -> Forecast:
        """Without what only earlier builds have asked. Each tenant may ask for names of its own."""
        asked = {each.question for each in record.lookups} | {each.question for each in self.answers}
        return self._replace(questions=self.questions & asked)

    def level_for(self, scope: Scope) -> int:
        table, keeper = scope.current_table(), scope.keeper
        levels = [APP, *(table.answer(question).level for question in self.questions)]
        if all(Answer.of(table.answer(each.question)) == each for each in self.answers):
            levels.append(self.level)
        is_there = {TENANT: scope.tenant, USER: keeper.user, THREAD: keeper.thread_id, RUN: keeper.run}
        return max(level for level in levels if is_there.get(level, True))
