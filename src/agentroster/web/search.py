"""What a list of runs can be narrowed by."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import Query
from pydantic import AwareDatetime

from agentroster._values.ids import ComponentId
from agentroster.errors import InvalidName
from agentroster.web.run_index import HeldRun

Status = Literal["running", "completed", "failed", "cancelled", "lost", "unknown"]
Words = Annotated[str | None, Query(max_length=200)]

EFFORT = 1000
"""How many runs one request passes over before it answers with what it has, and with where to go on."""

_CHARACTERS_LIKE_A_RUN = 4000


@dataclass
class Search:
    """A run must match all that is given.

    Each word of `search` must be in its user, its thread, an agent's name or its content, or be the start of its id.
    `agent` names any agent or graph in it, with or without the kind and the version. It started at or after `since`,
    and before `until`.
    """

    search: Words = None
    agent: Words = None
    status: Status | None = None
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None

    def among(self, runs: Iterator[HeldRun], limit: int) -> tuple[list[HeldRun], str | None]:
        """Up to `limit` matches, and the id to go on from if there may be more.

        The events do not tell a running run from a lost one, so each of these statuses finds both.
        """
        found: list[HeldRun] = []
        effort, last = 0, None
        for run in runs:
            if effort >= EFFORT:
                return found, last
            if not self._matches(run):
                effort += 1 + (len(run.digest.text) // _CHARACTERS_LIKE_A_RUN if self.search else 0)
            elif len(found) < limit:
                found.append(run)
            else:
                return found, found[-1].id
            last = run.id
        return found, None

    def _matches(self, run: HeldRun) -> bool:
        digest = run.digest
        status = "running" if self.status == "lost" else self.status
        if status not in (None, digest.root.status):
            return False
        if (self.since and digest.started < self.since) or (self.until and digest.started >= self.until):
            return False
        if self.agent and not any(self._is_agent(id) for id in digest.agents):
            return False
        return all(_has_word(run, word) for word in (self.search or "").casefold().split())

    def _is_agent(self, id: ComponentId) -> bool:
        try:
            wanted = ComponentId(self.agent or "", id.kind)
        except InvalidName:
            return False
        return wanted in (id, id.key)


def _has_word(run: HeldRun, word: str) -> bool:
    names = (run.user or "", *run.digest.threads, *run.digest.agents)
    if run.id.casefold().startswith(word) or any(word in name.casefold() for name in names):
        return True
    return word in run.digest.text
