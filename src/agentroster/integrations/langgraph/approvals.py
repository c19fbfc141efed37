"""The registry's approvals as LangGraph's interrupts.

LangGraph runs a node again from its start when it resumes, and hands out the answers by position. In a `ToolNode` with
several calls, that would run an approved tool twice, or give one call the answer that was meant for another. So the
node lets all its calls end, saves its progress beside the task's answers, and only then asks, about one call at a time.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any

from langchain_core.messages import ToolCall, ToolMessage
from langgraph.checkpoint.base import PendingWrite
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Interrupt, interrupt
from pydantic import StrictBool

from agentroster import Registry
from agentroster.adapters import Decision, Pause, Question, Resume
from agentroster.adapters.pauses import answering, approval_of, approval_request, as_decision
from agentroster.adapters.variables import setting
from agentroster.errors import ApprovalNeeded, TypeMismatch
from agentroster.integrations.langgraph import results
from agentroster.integrations.langgraph.private import ANSWERS, INTERRUPTS, NO_TASK, SavedAnswers, calls_in

_QUESTION = "agentroster_approval"
"""The `type` in the value of an interrupt."""
_PROGRESS = "agentroster_progress_v1"
"""The key of what is saved among a task's answers, which is a stored format."""


class Waits(GraphBubbleUp):
    """Takes a call's request past the node's error handlers and retries, which let such an exception through."""

    def __init__(self, request: dict[str, Any]) -> None:
        super().__init__()
        self.request = request


class _Progress:
    """How far a `ToolNode` has come with the model's calls. Each list has an item for each call, in their order."""

    def __init__(self, calls: list[ToolCall], answers: SavedAnswers) -> None:
        self._calls, self._answers = calls, answers
        self._positions = iter(range(len(calls)))
        self._results: list[Any] = [None] * len(calls)
        self._granted: list[list[dict[str, Any]]] = [[] for _ in calls]
        self._requests: dict[int, dict[str, Any]] = {}
        self._task: str = get_config()["configurable"]["checkpoint_ns"]
        """It holds the task's id, which is the same at each resume and differs for any other step or thread."""
        self._was_answered = False

    def restore(self) -> None:
        """If the node has paused over these calls, take up what it saved last, and the answer to any question."""
        ids = [call["id"] for call in self._calls]
        for place, answer in reversed(list(enumerate(self._answers.all()))):
            if isinstance(answer, dict) and (saved := answer.get(_PROGRESS)) and saved["calls"] == ids:
                self._answers.skip_past(place)
                self._results, self._granted = list(saved["results"]), list(saved["granted"])
                if "request" in saved:
                    self._ask(saved["position"], saved["request"])
                return

    async def run_next(self, call: ToolCall, run: Callable[[], Awaitable[Any]]) -> Any:
        """For each call in turn: its result, or a stand-in that nobody will see if it waits for an approval."""
        position = next(self._positions, None)
        if position is None or self._calls[position]["id"] != call["id"]:  # a subclass has an order of its own
            return await run()
        if self._results[position] is None:
            approvals = [approval_of(**each) for each in self._granted[position]]
            try:
                with setting(_CALL, call["id"]), answering([self._task, call["id"], position], approvals):
                    self._results[position] = await run()
            except Waits as waits:
                self._requests[position] = waits.request
                return self._failure(position, "It waits for an approval.")
        return self._results[position]

    def pause_if_any_waits(self) -> None:
        saved = {"calls": [call["id"] for call in self._calls], "results": self._results, "granted": self._granted}
        if self._requests:
            position = min(self._requests)
            self._answers.add({_PROGRESS: {**saved, "position": position, "request": self._requests[position]}})
            self._answers.drop_unclaimed()  # nobody has seen this question yet, so such an answer is not for it
            self._ask(position, self._requests[position])
        elif self._was_answered:  # a function that has called the node may yet pause or fail, and call it again
            self._answers.add({_PROGRESS: saved})

    def _ask(self, position: int, request: dict[str, Any]) -> None:
        question = {"type": _QUESTION, "tool_call_id": self._calls[position]["id"], **request}
        schema: Any = StrictBool | Decision
        decision = as_decision(interrupt(question, response_schema=schema))
        self._was_answered = True
        if decision.approved:
            approval = {"fingerprint": request["fingerprint"], "by": decision.by}
            self._granted[position] = [*self._granted[position], approval]
        else:
            self._results[position] = self._failure(position, decision.refusal)

    def _failure(self, position: int, reason: str) -> ToolMessage:
        call = self._calls[position]
        return results.failure(reason, call["name"], call["id"] or "")


_NODE: ContextVar[tuple[ToolNode, _Progress] | None] = ContextVar("agentroster.langgraph.progress", default=None)

_CALL: ContextVar[str | None] = ContextVar("agentroster.langgraph.call", default=None)
"""The id of the model's call that is running, in a node that can pause."""


async def pausing_node(run: Any, node: ToolNode, /, input: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs `ToolNode.ainvoke`. Without a checkpointer the node cannot pause, and `ApprovalNeeded` is raised."""
    if (answers := SavedAnswers.of_this_task()) is None:
        with setting(_CALL, None):
            return await run(node, input, *args, **kwargs)
    progress = _Progress(calls_in(node, input), answers)
    progress.restore()
    with setting(_NODE, (node, progress)):
        output = await run(node, input, *args, **kwargs)
    progress.pause_if_any_waits()
    return output


async def one_call(run: Any, node: ToolNode, /, call: ToolCall, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the method by which a `ToolNode` runs each call. It starts them in their order."""
    current = _NODE.get()
    if current is None or current[0] is not node:
        return await run(node, call, *args, **kwargs)
    with setting(_NODE, None):
        return await current[1].run_next(call, lambda: run(node, call, *args, **kwargs))


def pause_for(registry: Registry, needed: ApprovalNeeded, call_id: str | None) -> Exception:
    """What a tool raises for `needed`: that itself, unless the tool answers a model's call in a node that can pause."""
    if call_id is None or call_id != _CALL.get():
        return needed
    return Waits(approval_request(registry, needed))


def taking_input(take: Any, loop: Any, /, **options: Any) -> Any:
    """Stands in for the method by which any graph, adapted or not, takes its input after loading its checkpoint."""
    loop.checkpoint_pending_writes = without_old_answer(loop.checkpoint_pending_writes)
    return take(loop, **options)


def without_old_answer(writes: list[PendingWrite] | None) -> list[PendingWrite] | None:
    """A checkpoint's writes as they are to be loaded.

    LangGraph keeps an answer that names no interrupt until the step has ended. So a later `invoke(None)` would give
    the yes that was meant for one approval to the next. An answer that was taken is saved with its task too.
    """
    if not writes:
        return writes
    asked = (each for _, channel, value in writes if channel == INTERRUPTS for each in _as_list(value))
    if not any(_is_for_approval(each.value) for each in asked if isinstance(each, Interrupt)):
        return writes
    return [write for write in writes if (write[0], write[1]) != (NO_TASK, ANSWERS)]


def _as_list(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _is_for_approval(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") == _QUESTION


def read_pause(result: Any) -> Pause | None:
    interrupts = result.get(INTERRUPTS) if isinstance(result, dict) else None
    questions = tuple(_question(each) for each in _as_list(interrupts) if isinstance(each, Interrupt))
    return Pause(questions=questions) if questions else None


def _question(asked: Interrupt) -> Question:
    value = asked.value
    if _is_for_approval(value):
        return Question(id=asked.id, tool=value["tool"], arguments=value["arguments"], value=value["reason"])
    return Question(id=asked.id, value=value)


def as_command(resume: Resume) -> Command[Any]:
    if resume.state is not None:
        raise TypeMismatch("this pause is a Pydantic AI agent's, and a graph cannot resume it")
    answers = {id: each.model_dump() if isinstance(each, Decision) else each for id, each in resume.answers.items()}
    return Command(resume=answers)
