"""What the list of runs needs to know about one root run, gathered an event at a time."""

from __future__ import annotations

from datetime import datetime
from functools import cached_property

from agentroster._values.ids import ComponentId
from agentroster.errors import InvalidName
from agentroster.events.envelope import RegistryEvent
from agentroster.events.kinds import is_bookkeeping, prefix_of
from agentroster.events.tree import Node
from agentroster.events.views import Usage
from agentroster.web.discretion import WITH_VERSIONS, is_for_operators, tenants_event
from agentroster.web.wording import answer_in, question_in, words_in

_SEARCHED = ("input", "output", "error_message")
_ASKING = ("approval.needed", "graph.interrupted")
_GOING_ON = ("approval.used", "model.started", "graph.started")
_CALLED_KINDS = ("agent", "graph", "tool", "model")


class Digest:
    """The run's own user is shown it and searches it. So apart from `versions`, it holds only what they may see."""

    def __init__(self, run_id: str, started: datetime) -> None:
        self.started = self.last_heard = started
        self.root = Node(run_id)
        self.lead: Node | None = None
        """The first agent or graph."""
        self.is_listed = False
        """False while there is nothing but the registry's own bookkeeping."""
        self.is_paused = False
        """Whether it has asked a person, and has not gone on since."""
        self.open_runs: set[str] = set()
        """Those that have not ended: the root, or a job that continues it."""
        self.threads: dict[str, None] = {}
        self.components: set[ComponentId] = set()
        self.versions: dict[ComponentId, str] = {}
        """What releases chose for it, each with the reason."""
        self.usage = Usage()
        self._with_content: list[RegistryEvent] = []

    def add(self, event: RegistryEvent) -> None:
        if is_for_operators(event):
            return
        if event.kind in WITH_VERSIONS:
            self._note_versions(event)
        event = tenants_event(event)
        assert event.run is not None
        self.last_heard = max(self.last_heard, event.time)
        self.usage.add(event)
        if event.run.thread_id:
            self.threads[event.run.thread_id] = None
        if is_bookkeeping(event.kind):
            return
        self.is_listed = True
        if event.kind in _ASKING or event.kind in _GOING_ON:
            self.is_paused = event.kind in _ASKING
        if event.id == event.run.span_id:
            self._open(event)
        elif event.kind.endswith(("completed", "failed")):
            self._close(event)
        is_conversation = event.kind == "model.started" and self.lead is not None  # which repeats all that came before
        if not is_conversation and any(key in event.payload for key in _SEARCHED):
            self._with_content.append(event)
            vars(self).pop("text", None)

    @property
    def name(self) -> str:
        return self.lead.name if self.lead else "run"

    @property
    def is_cost_complete(self) -> bool:
        return self.usage.total.complete and self.root.started is not None

    @property
    def question(self) -> str | None:
        return question_in(self.lead.started.payload.get("input")) if self.lead and self.lead.started else None

    @property
    def answer(self) -> str | None:
        return answer_in(self.lead.ended.payload.get("output")) if self.lead and self.lead.ended else None

    @property
    def agents(self) -> list[ComponentId]:
        """The agents and the graphs."""
        return [id for id in self.components if id.kind in ("agent", "graph")]

    @property
    def versions_used(self) -> list[ComponentId]:
        """The chosen versions that it called. Reading a prompt or a store leaves no event, so those count as used."""
        if self.lead is None:
            return [id for id in self.versions if id in self.components]
        return [id for id in self.versions if id in self.components or id.kind not in _CALLED_KINDS]

    @cached_property
    def text(self) -> str:
        """Its inputs, outputs and error messages, folded for a search."""
        contents = (event.payload.get(key) for event in self._with_content for key in _SEARCHED)
        return "\n".join(word for content in contents for word in words_in(content)).casefold()

    def _note_versions(self, event: RegistryEvent) -> None:
        """A lead that resumes paused work runs on the versions of then, and not on those that its root run got."""
        versions = _versions_in(event)
        if self.lead is None and event.kind != "run.started":
            names = {id.key for id in versions}
            self.versions = {id: reason for id, reason in self.versions.items() if id.key not in names}
        self.versions.update(versions)

    def _open(self, event: RegistryEvent) -> None:
        if event.id == self.root.id:
            self.root.started = event
        if event.kind == "run.started":
            self.open_runs.add(event.id)
        if event.component:
            self.components.add(event.component)
            if self.lead is None and event.component.kind in ("agent", "graph"):
                self.lead = Node(event.id, event)

    def _close(self, event: RegistryEvent) -> None:
        if prefix_of(event.kind) == "run.":
            self.open_runs.discard(event.parent or "")
            if event.parent == self.root.id:
                self.root.ended = event
        elif self.lead and self.lead.started and event.parent == self.lead.id:
            if prefix_of(event.kind) == prefix_of(self.lead.started.kind):
                self.lead.ended = event


def _versions_in(event: RegistryEvent) -> dict[ComponentId, str]:
    """A redaction hook or another writer of the log may have put anything under the key."""
    try:
        return {ComponentId(id): str(reason) for id, reason in event.payload.get("versions", {}).items()}
    except (AttributeError, InvalidName):
        return {}
