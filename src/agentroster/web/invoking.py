"""Invoking an agent or a graph, as the caller."""

from __future__ import annotations

from typing import Any

from fastapi import APIRouter, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_jsonable_python

from agentroster.components.ids import KINDS, ComponentId
from agentroster.events.secrets import REDACTED
from agentroster.registry.redaction import redaction_for
from agentroster.registry.registry import Registry
from agentroster.web.access import Access, Caller, Served, Service
from agentroster.web.look import Look

routes = APIRouter()

_SHORTEST_SECRET = 8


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
    if caller.tenant is None and service.registry._app.tenants.declared:
        raise HTTPException(422, "pick a tenant to invoke as, with ?tenant=")
    body, run_id = await _read(request, service.max_body), None
    async with Look(service.registry, caller) as look:
        if name not in getattr(look, view):
            raise HTTPException(404, f"no such {KINDS[view]}")
    thread: dict[str, Any] = {"thread_id": body.thread_id} if body.thread_id else {}
    try:
        async with service.registry.run(parent=None, **caller.identity, **thread) as run:
            run_id = run.config.run_id
            result = await getattr(run, view).invoke(ComponentId(name, KINDS[view]), body.input)
            return Outcome(run_id=run_id, output=_as_json(result, run))
    except Exception as error:
        if run_id is None:
            raise
        # Only the type, since a message may quote anything.
        return JSONResponse({"detail": f"the run failed with {type(error).__name__}", "run_id": run_id}, 500)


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
    """The whole answer, less the run's credentials. Events' redaction guesses, and would change what was said."""
    assert run._bound is not None
    known = redaction_for(run._bound, run._bound.current_table(), wide=True).secrets
    secrets = sorted((secret for secret in known if len(secret) >= _SHORTEST_SECRET), key=len, reverse=True)

    def cleared(value: Any) -> Any:
        if isinstance(value, dict):
            return {cleared(key): cleared(item) for key, item in value.items()}
        if isinstance(value, list):
            return [cleared(item) for item in value]
        for secret in secrets if isinstance(value, str) else ():
            value = value.replace(secret, REDACTED)
        return value

    is_transcript = hasattr(result, "all_messages")  # Pydantic AI's result, which holds the instructions too
    return cleared(to_jsonable_python(result.output if is_transcript else result, inf_nan_mode="strings"))
