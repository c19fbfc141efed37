"""Calls that wait for a person's answer.

What resumes a call never leaves the server, since whoever could write it could forge an approval or a tool call. The
caller gets a random id, which works once, for the same tenant, user and component, and only in this process.
"""

from __future__ import annotations

import secrets
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastapi import HTTPException
from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError
from pydantic_core import to_json

from agentroster.adapters import Decision, Pause, Question
from agentroster.adapters.pauses import approval_of
from agentroster.web.access import Access

LIFE = 3600
MAX_CHARACTERS = 32_000_000
_SMALLEST = 32_000
"""What even the smallest pause counts as, so that the same bound holds their number to a thousand."""


class Owner(NamedTuple):
    tenant: str | None
    user: str | None
    component: str


class Verdict(BaseModel):
    """The answer to a question about a call."""

    model_config = ConfigDict(extra="forbid")

    approved: StrictBool
    reason: str | None = Field(default=None, max_length=2000)


class Resumption(NamedTuple):
    input: Any
    thread_id: str | None
    options: dict[str, Any]


@dataclass(frozen=True)
class Waiting:
    owner: Owner
    thread_id: str | None
    pause: Pause
    restart: tuple[Any, str] | None = None
    """For a call that cannot pause, and so starts again: its input, and the fingerprint of what must be approved."""

    @classmethod
    def for_restart(cls, owner: Owner, thread_id: str | None, input: Any, request: dict[str, Any]) -> Waiting:
        """`request` is from `approval_request`."""
        question = Question(id="call", tool=request["tool"], arguments=request["arguments"], value=request["reason"])
        return cls(owner, thread_id, Pause(questions=(question,)), (input, request["fingerprint"]))

    @property
    def size(self) -> int:
        return max(_SMALLEST, len(to_json([self.pause, self.restart], serialize_unknown=True)))

    def resumption(self, answers: dict[str, Any], caller: Access) -> Resumption | None:
        """How to go on, or `None` if a call that would start again is refused."""
        if answers.keys() != {question.id for question in self.pause.questions}:
            raise HTTPException(422, "give one answer to each of the pause's questions, by its id")
        decided = {each.id: _answer(each, answers[each.id], caller) for each in self.pause.questions}
        if self.restart is None:
            return Resumption(self.pause.resume(decided), self.thread_id, {})
        (input, fingerprint), (decision,) = self.restart, decided.values()
        if not decision.approved:
            return None
        return Resumption(input, self.thread_id, {"approval": approval_of(fingerprint, decision.by)})


def _answer(question: Question, given: Any, caller: Access) -> Any:
    if not caller.can_approve:  # a graph's own question may be an approval too, or stand for a tool's result
        raise HTTPException(403, "this caller may not answer a pause")
    if question.tool is None:
        return given
    try:
        verdict = Verdict.model_validate(given)
    except ValidationError:
        raise HTTPException(422, 'a call is answered with {"approved": true} or {"approved": false}') from None
    unnamed = "an operator" if caller.is_operator else caller.user  # an operator only acts as a user
    return Decision(approved=verdict.approved, by=caller.name or unnamed or None, reason=verdict.reason)


class _Kept(NamedTuple):
    waiting: Waiting
    size: int
    expires: float


class Pauses:
    """When they take too much room, the tenant that has the most loses its oldest."""

    def __init__(self) -> None:
        self._kept: dict[str, _Kept] = {}
        self._sizes: Counter[str | None] = Counter()

    def keep(self, waiting: Waiting) -> str:
        self._drop_expired()
        id, kept = secrets.token_urlsafe(16), _Kept(waiting, waiting.size, time.monotonic() + LIFE)
        self._kept[id] = kept
        self._sizes[waiting.owner.tenant] += kept.size
        while self._sizes.total() > MAX_CHARACTERS:
            ((tenant, _),) = self._sizes.most_common(1)
            self._drop(next(other for other, each in self._kept.items() if each.waiting.owner.tenant == tenant))
        return id

    def answer(self, id: str, owner: Owner, answers: dict[str, Any], caller: Access) -> Resumption | None:
        """It uses the pause up, unless the answers are refused."""
        self._drop_expired()
        kept = self._kept.get(id)
        if kept is None or kept.waiting.owner != owner:
            raise HTTPException(404, "no such pause: it was answered, it expired, or another process has it")
        resumption = kept.waiting.resumption(answers, caller)
        self._drop(id)
        return resumption

    def _drop_expired(self) -> None:
        while self._kept and self._kept[oldest := next(iter(self._kept))].expires < time.monotonic():
            self._drop(oldest)

    def _drop(self, id: str) -> None:
        kept = self._kept.pop(id)
        self._sizes -= Counter({kept.waiting.owner.tenant: kept.size})
