"""The registry's approvals as Pydantic AI's deferred tool calls.

What a call has asked for is noted in the metadata of the model's response, which is a stored format. So the approval
that comes back with that history is for the tenant, the user and the arguments that were shown, and for nothing else.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from pydantic_ai import (
    AgentRunResult,
    ApprovalRequired,
    DeferredToolRequests,
    DeferredToolResults,
    ModelMessagesTypeAdapter,
    ModelResponse,
    RunContext,
    ToolDenied,
)
from pydantic_core import to_jsonable_python

from agentroster import ComponentId, Registry
from agentroster.adapters import Decision, Pause, Question, Resume
from agentroster.adapters.pauses import answering, approval_of, approval_request, versions_of_agent
from agentroster.errors import ApprovalNeeded, TypeMismatch
from agentroster.integrations.pydantic_ai.private import approver_of

T = TypeVar("T")

_REQUEST = "agentroster_approval"
"""The key in the metadata of a deferred call."""
_ASKED = "agentroster_approvals_v1"
"""The key in a response's metadata. By call, it has the model's `arguments` and the `fingerprints` asked for."""
_VERSIONS = "agentroster_versions_v1"
"""The key in a response's metadata for the versions that the run has paused on."""


async def with_approvals(
    registry: Registry,
    ctx: RunContext[Any],
    id: ComponentId,
    arguments: dict[str, Any],
    call: Callable[[], Awaitable[T]],
) -> T:
    """Make a model's call of the tool `id`, and defer it where it needs an approval that it does not have."""
    note = _note_of(ctx) if ctx.tool_call_approved else {}
    granted: list[str] = note.get("fingerprints", [])
    is_unnoted = ctx.tool_call_approved and note.get("arguments") != _as_json(arguments)
    while True:
        approvals = [] if is_unnoted else [approval_of(fingerprint, approver_of(ctx)) for fingerprint in granted]
        try:
            with answering(_name_of_call(ctx) if approvals else None, approvals):
                return await call()
        except ApprovalNeeded as needed:
            if not (is_unnoted and ComponentId(str(needed.id)).key == id.key):
                _note(ctx, arguments, [*granted, needed.fingerprint])
                raise ApprovalRequired({_REQUEST: approval_request(registry, needed)}) from needed
            # This very call was approved without a note: Pydantic AI asked by itself, the approver has set other
            # arguments, or the history has come through a client that drops metadata.
            granted, is_unnoted = [*granted[:-1], needed.fingerprint], False


def _name_of_call(ctx: RunContext[Any]) -> list[object]:
    """Its id is not enough, since some providers give the same in every response."""
    if (response := _last_response(ctx)) and response.run_id:
        return [response.run_id, response.timestamp.timestamp(), ctx.tool_call_id]
    # A client has sent the history, without the runs' ids and with new times.
    return [ctx.conversation_id, sum(isinstance(each, ModelResponse) for each in ctx.messages), ctx.tool_call_id]


def _note_of(ctx: RunContext[Any]) -> dict[str, Any]:
    response = _last_response(ctx)
    return dict((response.metadata or {}).get(_ASKED, {}).get(ctx.tool_call_id, {})) if response else {}


def _note(ctx: RunContext[Any], arguments: dict[str, Any], fingerprints: list[str]) -> None:
    """It changes no dict in place, since those of a resumed response are the caller's."""
    if response := _last_response(ctx):
        metadata, note = response.metadata or {}, {"arguments": _as_json(arguments), "fingerprints": fingerprints}
        response.metadata = {**metadata, _ASKED: {**metadata.get(_ASKED, {}), ctx.tool_call_id: note}}


def _last_response(ctx: RunContext[Any]) -> ModelResponse | None:
    return next((message for message in reversed(ctx.messages) if isinstance(message, ModelResponse)), None)


def _as_json(arguments: dict[str, Any]) -> Any:
    return to_jsonable_python(arguments, bytes_mode="base64", inf_nan_mode="strings", fallback=str)


def note_versions(registry: Registry, result: AgentRunResult[Any]) -> None:
    """If the run has paused. Only `read_pause` reads the note, since a client may edit a history that it sends."""
    if isinstance(result.output, DeferredToolRequests):
        response = result.response
        others = {key: value for key, value in (response.metadata or {}).items() if key != _VERSIONS}
        versions = versions_of_agent(registry)
        response.metadata = {**others, _VERSIONS: versions} if versions else others or None


def read_pause(result: Any) -> Pause | None:
    if not isinstance(result, AgentRunResult) or not isinstance(requests := result.output, DeferredToolRequests):
        return None
    questions = []
    for call in requests.approvals:
        own = {"tool": call.tool_name, "arguments": call.args_as_dict(), "reason": None}
        asked = requests.metadata.get(call.tool_call_id, {}).get(_REQUEST, own)
        questions.append(
            Question(id=call.tool_call_id, tool=asked["tool"], arguments=asked["arguments"], value=asked["reason"])
        )
    for call in requests.calls:  # those that the app itself runs
        questions.append(
            Question(id=call.tool_call_id, value={"tool": call.tool_name, "arguments": call.args_as_dict()})
        )
    versions = (result.response.metadata or {}).get(_VERSIONS)
    return Pause(questions=tuple(questions), state=result.all_messages_json().decode(), versions=versions)


def resuming(resume: Resume) -> dict[str, Any]:
    """The keywords for `Agent.run`."""
    if resume.state is None:
        raise TypeMismatch("this pause is a graph's, and a Pydantic AI agent cannot resume it")
    results = DeferredToolResults()
    for call_id, answer in resume.answers.items():
        if not isinstance(answer, Decision):
            results.calls[call_id] = answer
            continue
        results.approvals[call_id] = answer.approved or ToolDenied(answer.refusal)
        if answer.by:
            results.answered_by[call_id] = answer.by
    return {"message_history": ModelMessagesTypeAdapter.validate_json(resume.state), "deferred_tool_results": results}
