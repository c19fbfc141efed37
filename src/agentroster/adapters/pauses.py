"""An agent or a graph that waits for a person, in one form for every framework."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from agentroster._approval import Approval, as_answer
from agentroster._gate.approvals import replaying
from agentroster._gate.resuming import Resume, Versions
from agentroster._registry.registry import Registry
from agentroster._registry.releases import saved_versions
from agentroster._scopes.position import locate
from agentroster._values.faults import word_faults
from agentroster._values.ids import ComponentId
from agentroster.adapters.text import AnswerScrubber
from agentroster.errors import ApprovalNeeded, InvalidDefinition


class _Value(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Question(_Value):
    """One thing that a paused agent or graph waits for.

    For an approval, `tool` and `arguments` say what would run, and `value` why it was asked. For anything else `tool`
    is `None`, and `value` is the framework's own, such as that of LangGraph's `interrupt(value)`.
    """

    id: str
    tool: str | None = None
    arguments: Any = None
    value: Any = None


class Decision(_Value):
    """The answer to a request for approval. `by` names the approver in events. The model is told a `reason`."""

    approved: StrictBool
    by: str | None = Field(default=None, pattern=r"\S")
    reason: str | None = None

    @property
    def refusal(self) -> str:
        """What to tell the model if the call was not approved."""
        return f"The tool call was denied. {self.reason or ''}".rstrip()


class Pause(_Value):
    """What `pause_in` finds in the result of an agent or a graph that waits for answers.

        if pause := pause_in(await registry.agents.invoke("support", "Refund order 7")):
            answers = {question.id: Decision(approved=True, by="ann") for question in pause.questions}
            result = await registry.agents.invoke("support", pause.resume(answers))

    It can be stored as JSON, and resumed in a later request of the same tenant, user and thread. A graph's own state is
    in its checkpoint. For a Pydantic AI agent, `state` is the whole conversation: keep it where only the app can read
    and write.

    `invoke` and `stream` resume on the version of the agent that paused, and with those that releases had chosen then.
    A graph has them in its checkpoint, and a Pydantic AI agent in `versions`. If one is gone, `ComponentNotFound` is
    raised. With `versions` set to `None`, as in a pause of version 1, such an agent resumes on today's.

    A yes serves once. If the same pause is resumed again within 30 days, or a node is retried, the result is a new
    pause for that call. With several workers, or over a restart, that needs the registry to have a `limit_storage`.
    It does not cover an approval that only the framework asks for. A tool that pauses midway starts again from its
    beginning, and asks again for the approved calls that it had finished. An argument's default that is new each
    time, as a random id is, is made again for the call that runs.
    """

    version: Literal[1, 2] = 2
    questions: tuple[Question, ...]
    state: str | None = Field(default=None, repr=False)
    versions: Versions | None = None

    def resume(self, answers: Mapping[str, Any]) -> Resume:
        """The input with which to invoke or stream the same agent or graph again. The result may be another pause.

        `answers` has one for each question, by its id. For an approval that is a `Decision`, `True` or `False`.
        Raises `InvalidDefinition` if one is missing, unknown or no decision.
        """
        if answers.keys() != (asked := {question.id for question in self.questions}):
            raise InvalidDefinition(f"answer exactly the questions {sorted(asked)}, and not {sorted(answers)}")
        decisions = {each.id: as_decision(answers[each.id]) for each in self.questions if each.tool is not None}
        return Resume({**answers, **decisions}, self.state, self.versions)


_ANSWER: TypeAdapter[bool | Decision] = TypeAdapter(StrictBool | Decision, config=ConfigDict(defer_build=True))
_READERS: list[Callable[[Any], Pause | None]] = []


def pause_in(result: Any) -> Pause | None:
    """What an adapted agent or graph waits for, given its result. It is `None` if that has finished."""
    return next((pause for read in _READERS if (pause := read(result))), None)


def read_pauses_with(read: Callable[[Any], Pause | None]) -> None:
    """Teach `pause_in` a framework's results. `read` gives `None` for any other value."""
    _READERS.append(read)


def versions_now(registry: Registry, id: ComponentId) -> Versions | None:
    """For `id` to save when it pauses. There are none if it has no version, in a run without releases."""
    released = saved_versions(registry)
    return Versions(component=str(id), released=released) if id.version or released else None


def versions_of_agent(registry: Registry) -> Versions | None:
    """`versions_now` for the agent whose invocation this code is in."""
    run = locate(registry._app, registry._bound).untied.run
    return versions_now(registry, run.agent) if run and run.agent else None


def as_decision(answer: Any) -> Decision:
    try:
        checked = _ANSWER.validate_python(answer)
    except ValidationError as error:
        faults = word_faults(error.errors())
        raise InvalidDefinition(f"the answer to an approval is True, False or a Decision. {faults}") from None
    return Decision(approved=checked) if isinstance(checked, bool) else checked


def approval_request(registry: Registry, needed: ApprovalNeeded) -> dict[str, Any]:
    """For a framework to store and show: the `tool`, `arguments`, `reason` and `fingerprint`, without credentials."""
    assert needed.id is not None
    arguments = to_jsonable_python(needed.input, bytes_mode="base64", inf_nan_mode="strings", fallback=str)
    shown = AnswerScrubber(registry).whole({"arguments": arguments, "reason": str(needed)})
    return {"tool": ComponentId(needed.id).ref, **shown, "fingerprint": needed.fingerprint}


def approval_of(fingerprint: str, by: str | None) -> Approval:
    """A framework's plain yes names no approver."""
    return Approval(fingerprint, by=by or "unnamed")


def answering(call: object, approvals: Iterable[Approval]) -> AbstractContextManager[None]:
    """Around a model's call: offer the yes to each question that it has asked, in their order.

    `call` is JSON that is the same at each resume, and differs for any other call. Each yes then serves once.
    """
    return replaying([as_answer(approval, [call, number]) for number, approval in enumerate(approvals)])
