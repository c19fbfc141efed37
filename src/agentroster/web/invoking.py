"""Invoking an agent or a graph, as the caller."""

from __future__ import annotations

from typing import Any

from fastapi import APIRouter, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from agentroster.components.ids import KINDS, ComponentId
from agentroster.events.payloads import Converter
from agentroster.registry.redaction import redaction_for
from agentroster.registry.registry import Registry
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


@routes.post("/agents/{name:path}/invoke", response_model=Outcome, openapi_extra=_BODY)
async def invoke_agent(request: Request, service: Served, caller: Caller, name: str) -> Any:
    return await _invoke(request, service, caller, "agents", name)


@routes.post("/graphs/{name:path}/invoke", response_model=Outcome, openapi_extra=_BODY)
async def invoke_graph(request: Request, service: Served, caller: Caller, name: str) -> Any:
    return await _invoke(request, service, caller, "graphs", name)


async def _invoke(request: Request, service: Service, caller: Access, view: str, name: str) -> Any:
    if not caller.can_invoke:
        raise HTTPException(403, "this caller may not invoke")
    body, run_id = await _read(request, service.max_body), None
    thread: dict[str, Any] = {"thread_id": body.thread_id} if body.thread_id else {}
    try:
        async with service.registry.run(parent=None, **caller.identity, **thread) as run:
            if name in getattr(run, view):
                run_id = run.config.run_id
                result = await getattr(run, view).invoke(ComponentId(name, KINDS[view]), body.input)
                return Outcome(run_id=run_id, output=_as_json(result, run))
    except Exception as error:
        if run_id is None:
            raise
        # Only the type, since a message may quote anything.
        return JSONResponse({"detail": f"the run failed with {type(error).__name__}", "run_id": run_id}, 500)
    raise HTTPException(404, f"no such {KINDS[view]}")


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
    """As an event's content would be: bounded, and without the run's credentials."""
    assert run._bound is not None
    scrub = redaction_for(run._bound, run._bound.current_table(), wide=True).scrub
    is_transcript = hasattr(result, "all_messages")  # Pydantic AI's result, which holds the instructions too
    return Converter(scrub, summarise=False).convert(result.output if is_transcript else result)
