"""A LangChain model's request on its way through the gate: invoked or streamed, sync or async.

Each `gated_*` function stands in for one of LangChain's methods, which it is given as `send`. Outside an adapted graph
it only calls that.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, aclosing, closing, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import anyio
import anyio.lowlevel
from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.language_models import BaseLanguageModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import RunnableConfig, ensure_config

from agentroster.adapters import ModelCall, current_model_call
from agentroster.adapters.variables import setting
from agentroster.integrations.langgraph.blocking import inside
from agentroster.integrations.langgraph.callbacks import OwnHandler
from agentroster.integrations.langgraph.chunks import ChunkAdder
from agentroster.integrations.langgraph.events import GraphEvents
from agentroster.integrations.langgraph.invocation import SENDING, Invocation, current_invocation, running_loop
from agentroster.integrations.langgraph.models import identify
from agentroster.integrations.langgraph.private import model_params
from agentroster.integrations.langgraph.usage import add_units, report

Model = BaseLanguageModel[Any]
_Finish = Callable[[], None] | None

_END = object()

FAILURES: ContextVar[list[BaseException] | None] = ContextVar("agentroster.langgraph.failures", default=None)
"""Collects the errors of models that had said nothing yet, so that another model can take the place of one."""


class _Request(OwnHandler):
    """Joins the request's callbacks, and tells `call` what they hear."""

    def __init__(self, model: Model, call: ModelCall, sent: Any, invocation: Invocation | None) -> None:
        self.model, self.call, self._sent = model, call, sent
        self.invocation = invocation
        """`None` under `registry.models.invoke`, which has started the call and will end it."""
        self.inner_requests = 0
        self._counts: defaultdict[str, int] = defaultdict(int)
        self._adder = ChunkAdder()
        self._has_spoken = self._has_tokens = False
        self.responses: list[Any] = []
        self._caller: asyncio.Task[Any] | None = None
        self._earlier_cancels = 0
        self._has_cancelled_again = False

    def joined(self, callbacks: Any) -> Any:
        if isinstance(callbacks, BaseCallbackManager):
            callbacks = callbacks.copy()
            # The graph's own handler has nothing to do for a gated request, and would be visited for each token.
            callbacks.handlers = [*(each for each in callbacks.handlers if type(each) is not GraphEvents), self]
            return callbacks
        if callbacks and not isinstance(callbacks[0], BaseCallbackHandler):  # a batch, with callbacks for each prompt
            return callbacks
        return [*(callbacks or ()), self]

    @contextmanager
    def sending(self) -> Iterator[None]:
        self._caller = asyncio.current_task() if running_loop() else None
        self._earlier_cancels = self._caller.cancelling() if self._caller else 0
        try:
            with setting(SENDING, self), self.call.current():
                yield
        except Exception as error:
            if (failures := FAILURES.get()) is not None and not self._has_spoken:
                failures.append(error)
            raise

    async def __aenter__(self) -> None:
        """Around the whole of an async request, so that it leaves no connection open."""

    async def __aexit__(self, *details: object) -> None:
        if self.responses:
            with anyio.CancelScope(shield=True):
                for response in self.responses:
                    await response.aclose()
        if self._has_cancelled_again:  # a cancel scope catches only an error that it has raised itself
            await anyio.lowlevel.checkpoint_if_cancelled()

    def _stop_if_cancelled(self) -> None:
        """A client may read with `asyncio.wait_for`, which in Python 3.11 drops a cancellation if a chunk is ready."""
        if self._caller and self._caller.cancelling() > self._earlier_cancels:
            self._has_cancelled_again = True
            raise asyncio.CancelledError

    def report(self, result: LLMResult) -> None:
        report(self.call, result, self._sent)
        if self.inner_requests > 1:  # a wrapper's answer carries the usage of one at most
            self.call.report(partial=True)

    def on_chat_model_start(self, *args: Any, **kwargs: Any) -> None:
        """Without this, LangChain would write the whole prompt out for `on_llm_start`."""

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **kwargs: Any) -> None:
        self._has_tokens = True
        self._hear(token if chunk is None else chunk.text)
        if isinstance(message := getattr(chunk, "message", None), AIMessageChunk):
            for part in message.tool_call_chunks:
                self.call.count(part["args"] or "")
            if isinstance(message.content, list):
                self.call.count(_thoughts(message.content))
            if extra := message.additional_kwargs:
                self.call.count(_thoughts([extra, extra.get("reasoning")]))
            if message.usage_metadata:
                add_units(self._counts, message.usage_metadata)
                self.call.report(self._counts)
            self._adder.hear(kwargs.get("run_id"))
        self._stop_if_cancelled()

    def on_stream_event(self, event: Any, **kwargs: Any) -> None:
        match event:
            case {"delta": {"type": "text-delta", "text": str(text)}} if not self._has_tokens:  # some report both
                self._hear(text)
        self._stop_if_cancelled()

    def _hear(self, text: str) -> None:
        if text:
            self._has_spoken = True
            self.call.delta(text)


class _StreamedRequest(_Request):
    """A stream's chunks are put together only for its callbacks."""

    def on_llm_end(self, response: LLMResult, **kwargs: Any) -> None:
        self.report(response)


def _thoughts(blocks: list[Any]) -> str:
    """Providers put them under one of three names, or in the parts of a `summary`, as OpenAI's responses do."""
    found = []
    for block in blocks:
        if isinstance(block, dict):
            found.append(block.get("thinking") or block.get("reasoning") or block.get("reasoning_content"))
            if isinstance(summary := block.get("summary"), list):
                found += [part.get("text") for part in summary if isinstance(part, dict)]
    return "".join(thought for thought in found if isinstance(thought, str))


def _request(kind: type[_Request], model: Model, prompt: Any, options: Mapping[str, Any]) -> _Request | None:
    """`None` outside an adapted graph, and for a part of a request that has passed the gate already."""
    invocation, outer, call = current_invocation(), SENDING.get(), current_model_call()
    if isinstance(prompt, PromptValue):
        prompt = prompt.to_messages()
    if outer and not outer.call.has_ended:
        if outer.model is model:  # as when `stream` falls back on `invoke`
            return None
        outer.inner_requests += 1
        is_wrapped = True
    elif call and _is_for(call, model):
        return kind(model, call, (prompt, options), None)
    else:
        is_wrapped = bool(call and invocation and call is not invocation.outer_call)
    if invocation is None:
        return None
    if is_wrapped:
        invocation.gate.check_parts([model])
        return None
    provider, name, cap = model_params(model, options)
    call = invocation.gate.request(
        identify(invocation, model, provider, name, is_renamed="model" in options),
        {"model": model, "messages": prompt, "options": dict(options)},
        prompt=prompt,
        tools=[options.get(name) for name in ("tools", "response_format", "output_config")],
        max_output_tokens=cap,
        streamed=invocation.streamed or kind is _StreamedRequest,
    )
    return kind(model, call, (prompt, options), invocation)


def _is_for(call: ModelCall, model: Model) -> bool:
    return model is call.choice.model or model is getattr(call.choice.model, "bound", None)


def _batch(model: Model, prompts: Any, options: dict[str, Any]) -> tuple[Any, _Request | None]:
    """`generate` takes a list of prompts, by position or under either of two names. All of it is one request."""
    prompts = options.pop("messages", options.pop("prompts", prompts))
    own = {name: value for name, value in options.items() if name not in ("tags", "metadata", "run_name", "run_id")}
    return prompts, _request(_Request, model, prompts[0] if len(prompts) == 1 else prompts, own)


async def gated_agenerate(
    send: Any, model: Model, batch: Any = None, /, stop: Any = None, callbacks: Any = None, **options: Any
) -> Any:
    batch, request = _batch(model, batch, options)
    if request is None:
        return await send(model, batch, stop, callbacks, **options)
    async with request.call if request.invocation else nullcontext(), request:
        with request.sending():
            result = await send(model, batch, stop, request.joined(callbacks), **options)
        request.report(result)
    return result


def gated_generate(
    send: Any, model: Model, batch: Any = None, /, stop: Any = None, callbacks: Any = None, **options: Any
) -> Any:
    batch, request = _batch(model, batch, options)
    if request is None:
        return send(model, batch, stop, callbacks, **options)
    with _blocking(request), request.sending():
        result = send(model, batch, stop, request.joined(callbacks), **options)
        request.report(result)
    return result


def gated_astream(send: Any, model: Model, /, input: Any, config: Any = None, **options: Any) -> AsyncIterator[Any]:
    if (request := _request(_StreamedRequest, model, input, options)) is None:
        return send(model, input, config, **options)  # type: ignore[no-any-return]
    return _astream(request, lambda: send(model, input, _joined(request, config), **options))


def gated_stream(send: Any, model: Model, /, input: Any, config: Any = None, **options: Any) -> Iterator[Any]:
    if (request := _request(_StreamedRequest, model, input, options)) is None:
        return send(model, input, config, **options)  # type: ignore[no-any-return]
    return _stream(request, lambda: send(model, input, _joined(request, config), **options))


def gated_events(send: Any, model: Model, /, messages: Any, *, run_manager: Any, stream: Any, **options: Any) -> Any:
    """For the sync and the async method behind `stream_events(version="v3")`."""
    events = send(model, messages, run_manager=run_manager, stream=stream, **options)
    if (request := _request(_StreamedRequest, model, messages, options)) is None:
        return events
    run_manager.handlers = [*run_manager.handlers, request]

    def finish() -> None:
        if stream.output_message:
            request.report(LLMResult(generations=[[ChatGeneration(message=stream.output_message)]]))

    if isinstance(events, AsyncGenerator):
        return _astream(request, lambda: events, finish)
    return _ending_with_its_message(_stream(request, lambda: events, finish))


async def closed_with_the_request(open_response: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A stream that is left half read would otherwise go on until the garbage collector finds it."""
    response = await open_response(*args, **kwargs)
    if (request := SENDING.get()) and hasattr(response, "http_response"):
        request.responses.append(response.http_response)
    return response


def _ending_with_its_message(events: Iterator[Any]) -> Iterator[Any]:
    """LangChain reads no further than the end of the message, so the request must have ended by then."""
    for event in events:
        rest = list(events) if event["event"] == "message-finish" else []
        yield from (event, *rest)


def _joined(request: _Request, config: RunnableConfig | None) -> RunnableConfig:
    return {**(config or {}), "callbacks": request.joined(ensure_config(config).get("callbacks"))}


async def _astream(
    request: _Request, start: Callable[[], AsyncGenerator[Any]], finish: _Finish = None
) -> AsyncIterator[Any]:
    """Nothing is left in the context across a `yield`, where the reader would find it."""
    call, error = request.call, None
    if request.invocation:
        await call.start()
    try:
        async with request, aclosing(start()) as chunks:
            while True:
                with request.sending():
                    chunk = await call.wait_for(anext(chunks, _END))
                if chunk is _END:
                    break
                _check_wanted(call)
                yield chunk
        if finish:
            finish()
    except GeneratorExit:
        call.report(partial=True)
        raise
    except BaseException as raised:
        error = raised
        raise
    finally:
        if request.invocation:
            await call.end(error)


def _stream(request: _Request, start: Callable[[], Generator[Any]], finish: _Finish = None) -> Iterator[Any]:
    with _blocking(request), closing(start()) as chunks:
        while True:
            with request.sending():
                chunk = next(chunks, _END)
            if chunk is _END:
                break
            _check_wanted(request.call)
            yield chunk
        if finish:
            finish()


def _check_wanted(call: ModelCall) -> None:
    if call.has_ended:
        raise TimeoutError(f"the stream of {call.choice.id.label} was given up, by middleware or as its graph ended")


def _blocking(request: _Request) -> AbstractContextManager[None]:
    return inside(request.call, request.invocation) if request.invocation else nullcontext()
