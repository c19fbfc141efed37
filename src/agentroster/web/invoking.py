"""Invoking or streaming an agent or a graph, as the caller."""

from __future__ import annotations

import json
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from typing import Any

import anyio
from fastapi import APIRouter, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_jsonable_python
from sse_starlette import EventSourceResponse

from agentroster import Registry, View
from agentroster._values.ids import KINDS, ComponentId
from agentroster.adapters import AnswerScrubber, has_tenants, quiet_run, request_run
from agentroster.web.access import Access, Caller, Served, Service

routes = APIRouter()


class Invocation(BaseModel):
    model_config = ConfigDict(extra="forbid")

    input: Any
    thread_id: str | None = Field(default=None, min_length=1, max_length=200)


class Outcome(BaseModel):
    run_id: str
    output: Any


# The body is read by hand, after the caller is known and no further than the limit.
_BODY = {"requestBody": {"required": True, "content": {"application/json": {"schema": Invocation.model_json_schema()}}}}


@dataclass(frozen=True)
class _Asked:
    """A request that the caller may make."""

    service: Service
    caller: Access
    id: ComponentId
    body: Invocation

    def run(self) -> AbstractAsyncContextManager[Registry]:
        thread: dict[str, Any] = {"thread_id": self.body.thread_id} if self.body.thread_id else {}
        return request_run(self.service.registry, self.caller.tenant, self.caller.user, **thread)

    def view(self, run: Registry) -> View:
        return run.agents if self.id.kind == "agent" else run.graphs


@routes.post("/agents/{name:path}/invoke", response_model=Outcome, openapi_extra=_BODY)
async def invoke_agent(request: Request, service: Served, caller: Caller, name: str) -> Any:
    return await _invoke(await _check(request, service, caller, "agents", name))


@routes.post("/graphs/{name:path}/invoke", response_model=Outcome, openapi_extra=_BODY)
async def invoke_graph(request: Request, service: Served, caller: Caller, name: str) -> Any:
    return await _invoke(await _check(request, service, caller, "graphs", name))


@routes.post("/agents/{name:path}/stream", response_class=EventSourceResponse, openapi_extra=_BODY)
async def stream_agent(request: Request, service: Served, caller: Caller, name: str) -> EventSourceResponse:
    """The messages are `start`, any number of `text`, and then `result` or `error`."""
    return _stream(await _check(request, service, caller, "agents", name))


@routes.post("/graphs/{name:path}/stream", response_class=EventSourceResponse, openapi_extra=_BODY)
async def stream_graph(request: Request, service: Served, caller: Caller, name: str) -> EventSourceResponse:
    """The messages are `start`, any number of `text`, and then `result` or `error`."""
    return _stream(await _check(request, service, caller, "graphs", name))


async def _check(request: Request, service: Service, caller: Access, view: str, name: str) -> _Asked:
    if not caller.can_invoke:
        raise HTTPException(403, "this caller may not invoke")
    if caller.tenant is None and has_tenants(service.registry):
        raise HTTPException(422, "pick a tenant to invoke as, with ?tenant=")
    body = await _read(request, service.max_body)
    async with quiet_run(service.registry, caller.tenant, caller.user) as look:
        if name not in getattr(look, view):
            raise HTTPException(404, f"no such {KINDS[view]}")
    return _Asked(service, caller, ComponentId(name, KINDS[view]), body)


async def _invoke(asked: _Asked) -> Any:
    run_id = None
    try:
        async with asked.run() as run:
            run_id = run.config.run_id
            result = await asked.view(run).invoke(asked.id, asked.body.input)
            return Outcome(run_id=run_id, output=_as_json(result, run))
    except Exception as error:
        if run_id is None:
            raise
        return JSONResponse(_failure(error, run_id), 500)


def _stream(asked: _Asked) -> EventSourceResponse:
    """Only text is sent. A framework's own items hold tools' results, which `invoke` keeps back too."""
    if not asked.caller.can_stream:
        raise HTTPException(403, "this caller may not stream")
    sender, messages = anyio.create_memory_object_stream[dict[str, str]]()

    async def send(event: str, data: dict[str, Any]) -> None:
        await sender.send({"event": event, "data": json.dumps(data)})

    async def produce() -> None:
        run_id = None
        with sender:
            try:
                async with asked.run() as run:
                    await send("start", {"run_id": (run_id := run.config.run_id)})
                    scrubber = AnswerScrubber(run)
                    async with asked.view(run).stream(asked.id, asked.body.input) as stream:
                        async for text in stream.text():
                            if ready := scrubber.piece(text):
                                await send("text", {"text": ready})
                    if rest := scrubber.rest():
                        await send("text", {"text": rest})
                    last = "result", {"run_id": run_id, "output": _as_json(stream.result, run)}
            except Exception as error:
                last = "error", _failure(error, run_id)
            with suppress(anyio.BrokenResourceError):  # the client has gone
                await send(*last)  # after the run has ended, since its teardown may still fail

    return EventSourceResponse(messages, data_sender_callable=produce, send_timeout=30)


def _failure(error: Exception, run_id: str | None) -> dict[str, Any]:
    """Only the type, since a message may quote anything."""
    return {"detail": f"the run failed with {type(error).__name__}", "run_id": run_id}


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


def _as_json(result: Any, run: Registry) -> Any:
    """The whole answer, less the run's credentials."""
    return AnswerScrubber(run).whole(to_jsonable_python(_answer_in(result), inf_nan_mode="strings"))


def _answer_in(result: Any) -> Any:
    """The results of Pydantic AI and of the OpenAI Agents SDK hold the instructions too, which stay on the server."""
    if hasattr(result, "all_messages"):
        return result.output
    if hasattr(result, "final_output") and hasattr(result, "raw_responses"):
        return result.final_output
    return result
