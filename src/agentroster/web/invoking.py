"""Invoking or streaming an agent or a graph, as the caller."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple, Self

import anyio
from fastapi import APIRouter, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import to_jsonable_python
from sse_starlette import EventSourceResponse

from agentroster import Registry, View
from agentroster._values.ids import KINDS, ComponentId
from agentroster.adapters import AnswerScrubber, has_tenants, pause_in, quiet_run, request_run
from agentroster.adapters.pauses import approval_request
from agentroster.errors import ApprovalNeeded
from agentroster.integrations.outcomes import refusal_by_limit
from agentroster.web.access import Access
from agentroster.web.callers import Caller, Served, Service
from agentroster.web.pauses import Owner, Resumption, Waiting

routes = APIRouter()

_ASKS_AGAIN = "it needs another approval, but cannot pause, and to start it again could repeat what was approved"


class Invocation(BaseModel):
    """An `input`, or else the `resume` id of a pause with the `answers` to its questions, by their ids."""

    model_config = ConfigDict(extra="forbid")

    input: Any = None
    thread_id: str | None = Field(default=None, min_length=1, max_length=200)
    resume: str | None = None
    answers: dict[str, Any] = {}

    @model_validator(mode="after")
    def _is_one_or_the_other(self) -> Self:
        given = {name for name in self.model_fields_set if name == "input" or getattr(self, name) is not None}
        if given not in ({"input"}, {"input", "thread_id"}, {"resume", "answers"}):
            raise ValueError("give input and, optionally, thread_id. To go on from a pause, give resume and answers")
        return self


class Paused(BaseModel):
    id: str
    questions: list[dict[str, Any]]
    """Each has an `id`, and either the `tool` and the `arguments` to approve, or the `value` that a graph asks with."""
    restarts: bool
    """Whether going on runs it again from its start, since it cannot pause."""


class Outcome(BaseModel):
    run_id: str
    output: Any
    pause: Paused | None = None


# The body is read by hand, after the caller is known and no further than the limit.
_BODY = {"requestBody": {"required": True, "content": {"application/json": {"schema": Invocation.model_json_schema()}}}}


class _Failure(NamedTuple):
    status: int
    body: dict[str, Any]
    headers: Mapping[str, str] | None = None


class _Asked:
    """A request that the caller may make."""

    def __init__(self, service: Service, caller: Access, id: ComponentId, call: Resumption) -> None:
        self.id, self.input, self.options = id, call.input, call.options
        self.run_id: str | None = None
        self._service, self._caller, self._thread_id = service, caller, call.thread_id
        self._owner = Owner(caller.tenant, caller.user, id)
        self._is_restart = "approval" in call.options
        self._approval: Paused | None = None

    @asynccontextmanager
    async def run(self) -> AsyncIterator[Registry]:
        thread: dict[str, Any] = {"thread_id": self._thread_id} if self._thread_id else {}
        async with request_run(self._service.registry, self._caller.tenant, self._caller.user, **thread) as run:
            self.run_id = run.config.run_id
            try:
                yield run
            except ApprovalNeeded as needed:
                # Without an id it was raised outside any call, and nothing could approve it.
                if needed.id is not None and not self._is_restart:
                    request = approval_request(run, needed)
                    self._approval = self._keep(
                        Waiting.for_restart(self._owner, self._thread_id, self.input, request), run
                    )
                raise

    def view(self, run: Registry) -> View:
        return run.agents if self.id.kind == "agent" else run.graphs

    def outcome(self, result: Any, run: Registry) -> dict[str, Any]:
        """The result of a run that waits for an approval holds the tool's arguments, so it is kept back."""
        pause = pause_in(result)
        awaits_approval = pause is not None and any(question.tool for question in pause.questions)
        outcome = {"run_id": self.run_id, "output": None if awaits_approval else _as_json(_answer_in(result), run)}
        if pause:
            outcome["pause"] = self._keep(Waiting(self._owner, self._thread_id, pause), run).model_dump()
        return outcome

    def failure(self, error: Exception) -> _Failure:
        """Only the error's type, since a message may quote anything."""
        body: dict[str, Any] = {"detail": f"the run failed with {type(error).__name__}", "run_id": self.run_id}
        if self._approval and isinstance(error, ApprovalNeeded):
            return _Failure(428, {**body, "pause": self._approval.model_dump()})
        if self._is_restart and isinstance(error, ApprovalNeeded):
            return _Failure(428, {**body, "detail": _ASKS_AGAIN})
        if refusal := refusal_by_limit(error):
            if wait := (refusal.headers or {}).get("Retry-After"):
                body["retry_after"] = int(wait)  # a stream has sent its headers long ago
            return _Failure(refusal.status, {**body, "detail": refusal.detail}, refusal.headers)
        return _Failure(500, body)

    def _keep(self, waiting: Waiting, run: Registry) -> Paused:
        """The arguments of a tool's call are shown only to one who may approve it."""
        questions = [
            dict(question)
            if self._caller.can_approve or question.tool is None
            else {"id": question.id, "tool": question.tool}
            for question in waiting.pause.questions
        ]
        id = self._service.pauses.keep(waiting)
        return Paused(id=id, questions=_as_json(questions, run), restarts=waiting.restart is not None)


@routes.post("/agents/{name:path}/invoke", response_model=Outcome, openapi_extra=_BODY)
async def invoke_agent(request: Request, service: Served, caller: Caller, name: str) -> Any:
    return await _invoke(await _check(request, service, caller, "agents", name))


@routes.post("/graphs/{name:path}/invoke", response_model=Outcome, openapi_extra=_BODY)
async def invoke_graph(request: Request, service: Served, caller: Caller, name: str) -> Any:
    return await _invoke(await _check(request, service, caller, "graphs", name))


@routes.post("/agents/{name:path}/stream", response_class=EventSourceResponse, openapi_extra=_BODY)
async def stream_agent(request: Request, service: Served, caller: Caller, name: str) -> EventSourceResponse:
    """The messages are `start`, any number of `text`, and then `result` or `error`."""
    return await _stream(request, service, caller, "agents", name)


@routes.post("/graphs/{name:path}/stream", response_class=EventSourceResponse, openapi_extra=_BODY)
async def stream_graph(request: Request, service: Served, caller: Caller, name: str) -> EventSourceResponse:
    """The messages are `start`, any number of `text`, and then `result` or `error`."""
    return await _stream(request, service, caller, "graphs", name)


async def _check(request: Request, service: Service, caller: Access, view: str, name: str) -> _Asked:
    if not caller.can_invoke:
        raise HTTPException(403, "this caller may not invoke")
    if caller.tenant is None and has_tenants(service.registry):
        raise HTTPException(422, "pick a tenant to invoke as, with ?tenant=")
    body = await _read(request, service.max_body)
    async with quiet_run(service.registry, caller.tenant, caller.user) as look:
        if name not in getattr(look, view):
            raise HTTPException(404, f"no such {KINDS[view]}")
    id = ComponentId(name, KINDS[view])
    if body.resume is None:
        if body.input is None and body.thread_id and not caller.can_approve:  # it takes a graph past a breakpoint
            raise HTTPException(403, "a null input goes on with a paused thread, which this caller may not do")
        return _Asked(service, caller, id, Resumption(body.input, body.thread_id, {}))
    resumption = service.pauses.answer(body.resume, Owner(caller.tenant, caller.user, id), body.answers, caller)
    if resumption is None:
        raise HTTPException(410, "the call was refused, so nothing more runs")
    return _Asked(service, caller, id, resumption)


async def _invoke(asked: _Asked) -> JSONResponse:
    try:
        async with asked.run() as run:
            return JSONResponse(
                asked.outcome(await asked.view(run).invoke(asked.id, asked.input, **asked.options), run)
            )
    except Exception as error:
        if asked.run_id is None:
            raise
        status, body, headers = asked.failure(error)
        return JSONResponse(body, status, headers)


async def _stream(request: Request, service: Service, caller: Access, view: str, name: str) -> EventSourceResponse:
    """Only text is sent. A framework's own items hold tools' results, which `invoke` keeps back too."""
    if caller.can_invoke and not caller.can_stream:
        raise HTTPException(403, "this caller may not stream")
    asked = await _check(request, service, caller, view, name)
    sender, messages = anyio.create_memory_object_stream[dict[str, str]]()

    async def send(event: str, data: dict[str, Any]) -> None:
        await sender.send({"event": event, "data": json.dumps(data)})

    async def produce() -> None:
        with sender:
            try:
                async with asked.run() as run:
                    await send("start", {"run_id": asked.run_id})
                    scrubber = AnswerScrubber(run)
                    async with asked.view(run).stream(asked.id, asked.input, **asked.options) as stream:
                        async for text in stream.text():
                            if ready := scrubber.piece(text):
                                await send("text", {"text": ready})
                    if rest := scrubber.rest():
                        await send("text", {"text": rest})
                    last = "result", asked.outcome(stream.result, run)
            except Exception as error:
                last = "error", asked.failure(error).body
            with suppress(anyio.BrokenResourceError):  # the client has gone
                await send(*last)  # after the run has ended, since its teardown may still fail

    return EventSourceResponse(messages, data_sender_callable=produce, send_timeout=30)


async def _read(request: Request, limit: int) -> Invocation:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "the content type must be application/json")  # which no plain form can send
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > limit:
            raise HTTPException(413, f"the body is larger than {limit} bytes")
    try:
        return Invocation.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None


def _as_json(value: Any, run: Registry) -> Any:
    """All of it, less the run's credentials."""
    return AnswerScrubber(run).whole(to_jsonable_python(value, inf_nan_mode="strings"))


def _answer_in(result: Any) -> Any:
    """The results of Pydantic AI and of the OpenAI Agents SDK hold the instructions too, which stay on the server."""
    if hasattr(result, "all_messages"):
        return result.output
    if hasattr(result, "final_output") and hasattr(result, "raw_responses"):
        return result.final_output
    return result
