"""A loopback server that speaks OpenAI's and Anthropic's formats, for the providers' real clients.

    with serving(lambda request: Reply(calls=[("refund", {"order": 7})]) if not request.results else Reply()) as server:
        AsyncOpenAI(base_url=server.openai_url, ...), AsyncAnthropic(base_url=server.anthropic_url, ...)

Without a script, a model whose name starts with "down" answers 503, and any other says `WORDS`.
"""

import json
import select
import socket
import threading
from collections.abc import Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WORDS = ["Hello ", "from ", "here"]
PATIENCE = 20
"""The seconds for which a stalled reply waits for its client to leave."""


@dataclass(frozen=True)
class Tokens:
    """`input` includes what was read from and written to the cache. `cache_write` includes `cache_write_1h`."""

    input: int = 1000
    output: int = 200
    cache_read: int = 400
    cache_write: int = 0
    cache_write_1h: int = 0
    searches: int = 0


@dataclass(frozen=True)
class Reply:
    words: Sequence[str] = tuple(WORDS)
    """The text, of which each part is one chunk of a stream. It is left out when there are `calls`."""
    calls: Sequence[tuple[str, dict]] = ()
    argument_piece: int = 1_000_000
    """How many characters of a call's arguments one chunk of a stream has."""
    thoughts: Sequence[str] = ()
    """The chunks of a thinking block, which only Anthropic's stream has."""
    usage: Tokens | None = Tokens()
    status: int = 200
    model: str | None = None
    """The model that really answers, if it is not the one that was asked for."""
    service_tier: str | None = None
    then: str = "finish"
    """After the words: "finish", "stall" until the client leaves, or "fail" with an error inside the stream."""


@dataclass
class Request:
    """What a client sent, and what became of it."""

    format: str
    key: str
    body: dict
    reply: Reply | None = None
    finished: bool = False
    """Whether the server got to the end of its reply."""
    stalled: threading.Event = field(default_factory=threading.Event)
    disconnected: threading.Event = field(default_factory=threading.Event)

    @property
    def model(self):
        return self.body["model"]

    @property
    def streamed(self):
        return bool(self.body.get("stream"))

    @property
    def tools(self):
        """The names of the tools on offer."""
        return [tool.get("function", tool)["name"] for tool in self.body.get("tools") or ()]

    @property
    def results(self):
        """The content of each tool result in the conversation."""
        if self.format == "responses":
            return [item["output"] for item in self.body["input"] if item.get("type") == "function_call_output"]
        if self.format == "openai":
            return [message["content"] for message in self.body["messages"] if message["role"] == "tool"]
        contents = [message["content"] for message in self.body["messages"] if isinstance(message["content"], list)]
        return [block["content"] for content in contents for block in content if block["type"] == "tool_result"]


def by_name(request):
    return Reply(status=503) if request.model.startswith("down") else Reply()


def _event(data, name=None):
    line = f"data: {json.dumps(data)}\n\n"
    return f"event: {name}\n{line}" if name else line


def _pieces(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


class _OpenAI:
    def __init__(self, request, number):
        self.request, self.reply = request, request.reply
        self.head = {"id": f"chatcmpl-{number}", "created": 1_790_000_000, "model": self.reply.model or request.model}
        if self.reply.service_tier:
            self.head["service_tier"] = self.reply.service_tier
        self.calls = [
            {"id": f"call_{number}_{at}", "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}
            for at, (name, args) in enumerate(self.reply.calls)
        ]
        self.reason = "tool_calls" if self.calls else "stop"

    def usage(self):
        tokens = self.reply.usage
        return tokens and {
            "prompt_tokens": tokens.input,
            "completion_tokens": tokens.output,
            "total_tokens": tokens.input + tokens.output,
            "prompt_tokens_details": {"cached_tokens": tokens.cache_read},
        }

    def error(self):
        return {"error": {"type": "server_error", "message": "overloaded"}}

    def whole(self):
        said = {"content": None, "tool_calls": self.calls} if self.calls else {"content": "".join(self.reply.words)}
        choice = {"index": 0, "message": {"role": "assistant", **said}, "finish_reason": self.reason}
        return {**self.head, "object": "chat.completion", "choices": [choice], "usage": self.usage()}

    def opening(self):
        yield self._delta({"role": "assistant"})
        for index, call in enumerate(self.calls):
            first, *rest = _pieces(call["function"]["arguments"], self.reply.argument_piece)
            function = {**call["function"], "arguments": first}
            yield self._delta({"tool_calls": [{"index": index, **call, "function": function}]})
            for piece in rest:
                yield self._delta({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        if not self.calls:
            yield from (self._delta({"content": word}) for word in self.reply.words)

    def closing(self):
        yield self._delta({}, self.reason)
        if self.reply.usage and self.request.body.get("stream_options", {}).get("include_usage"):
            yield self._chunk(choices=[], usage=self.usage())
        yield "data: [DONE]\n\n"

    def failing(self):
        yield _event(self.error())

    def _delta(self, delta, reason=None):
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": reason}])

    def _chunk(self, **parts):
        return _event({**self.head, "object": "chat.completion.chunk", **parts})


class _Responses(_OpenAI):
    def whole(self):
        tokens = self.reply.usage
        usage = {
            "input_tokens": tokens.input,
            "output_tokens": tokens.output,
            "total_tokens": tokens.input + tokens.output,
            "input_tokens_details": {"cached_tokens": tokens.cache_read, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        text = {"type": "output_text", "text": "".join(self.reply.words), "annotations": []}
        message = {"type": "message", "id": "msg", "role": "assistant", "status": "completed", "content": [text]}
        calls = [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in self.calls]
        return {**self.head, "object": "response", "status": "completed", "output": calls or [message], "usage": usage}

    def opening(self):
        yield _event({"type": "response.created", "response": {**self.head, "object": "response", "output": []}})
        if not self.calls:
            yield from (_event({"type": "response.output_text.delta", "delta": word}) for word in self.reply.words)

    def closing(self):
        yield _event({"type": "response.completed", "response": self.whole()})


class _Embeddings(_OpenAI):
    def whole(self):
        texts = self.request.body["input"]
        count = 1 if isinstance(texts, str) else len(texts)
        data = [{"object": "embedding", "index": index, "embedding": [0.5]} for index in range(count)]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), self.reply.usage.input)
        return {"object": "list", "model": self.head["model"], "data": data, "usage": usage}


class _Anthropic:
    def __init__(self, request, number):
        self.reply = request.reply
        model = self.reply.model or request.model
        self.head = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": model}
        self.calls = [
            {"type": "tool_use", "id": f"toolu_{number}_{at}", "name": name, "input": args}
            for at, (name, args) in enumerate(self.reply.calls)
        ]
        self.stop = {"stop_reason": "tool_use" if self.calls else "end_turn", "stop_sequence": None}
        self.tokens = self.reply.usage or Tokens(0, 0, 0)
        self.thinking = [{"type": "thinking", "thinking": "", "signature": ""}] if self.reply.thoughts else []
        self.searches = []
        for at in range(self.tokens.searches):
            id = f"srvtoolu_{number}_{at}"
            self.searches.append({"type": "server_tool_use", "id": id, "name": "web_search", "input": {"query": "q"}})
            self.searches.append({"type": "web_search_tool_result", "tool_use_id": id, "content": []})

    def totals(self):
        """What the end of a stream repeats. The lifetimes of cache writes come only at its start."""
        tokens = self.tokens
        totals = {
            "input_tokens": tokens.input - tokens.cache_read - tokens.cache_write,
            "output_tokens": tokens.output,
            "cache_read_input_tokens": tokens.cache_read,
            "cache_creation_input_tokens": tokens.cache_write,
        }
        if tokens.searches:
            totals["server_tool_use"] = {"web_search_requests": tokens.searches, "web_fetch_requests": 0}
        return totals

    def usage(self):
        lifetimes = {
            "ephemeral_5m_input_tokens": self.tokens.cache_write - self.tokens.cache_write_1h,
            "ephemeral_1h_input_tokens": self.tokens.cache_write_1h,
        }
        return {**self.totals(), "cache_creation": lifetimes, "service_tier": self.reply.service_tier or "standard"}

    def error(self):
        return {"type": "error", "error": {"type": "overloaded_error", "message": "overloaded"}}

    def whole(self):
        said = self.calls or [{"type": "text", "text": "".join(self.reply.words)}]
        return {**self.head, **self.stop, "content": [*self.searches, *said], "usage": self.usage()}

    def opening(self):
        so_far = {**self.usage(), "output_tokens": min(1, self.tokens.output), "server_tool_use": None}
        yield self._event("message_start", message={**self.head, "content": [], "stop_reason": None, "usage": so_far})
        for index, block in enumerate([*self.thinking, *self.searches, *self.calls]):
            if "input" in block:
                yield self._event("content_block_start", index=index, content_block={**block, "input": {}})
                for piece in _pieces(json.dumps(block["input"]), self.reply.argument_piece):
                    delta = {"type": "input_json_delta", "partial_json": piece}
                    yield self._event("content_block_delta", index=index, delta=delta)
            else:
                yield self._event("content_block_start", index=index, content_block=block)
            if block["type"] == "thinking":
                deltas = [{"type": "thinking_delta", "thinking": thought} for thought in self.reply.thoughts]
                for delta in [*deltas, {"type": "signature_delta", "signature": "signed"}]:
                    yield self._event("content_block_delta", index=index, delta=delta)
            yield self._event("content_block_stop", index=index)
        if not self.calls:
            index = len(self.thinking) + len(self.searches)
            yield self._event("content_block_start", index=index, content_block={"type": "text", "text": ""})
            for word in self.reply.words:
                yield self._event("content_block_delta", index=index, delta={"type": "text_delta", "text": word})

    def closing(self):
        if not self.calls:
            yield self._event("content_block_stop", index=len(self.thinking) + len(self.searches))
        yield self._event("message_delta", delta=self.stop, usage=self.totals())
        yield self._event("message_stop")

    def failing(self):
        yield _event(self.error(), "error")

    def _event(self, name, **parts):
        return _event({"type": name, **parts}, name)


_ROUTES = {
    "completions": ("openai", _OpenAI),
    "responses": ("responses", _Responses),
    "embeddings": ("embeddings", _Embeddings),
    "messages": ("anthropic", _Anthropic),
}


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        key = self.headers["x-api-key"] or self.headers["authorization"].removeprefix("Bearer ")
        format, writer = _ROUTES[self.path.partition("?")[0].rpartition("/")[2]]
        request = Request(format, key, body)
        with self.server.changed:
            self.server.requests.append(request)
            number = len(self.server.requests)
            self.server.changed.notify_all()
        request.reply = self.server.script(request)
        try:
            self._answer(request, writer(request, number))
        except ConnectionError:
            request.disconnected.set()

    def _answer(self, request, writer):
        reply = request.reply
        if reply.status != 200:
            self._send_json(reply.status, writer.error())
        elif request.streamed:
            self._start(200, {"content-type": "text/event-stream"})
            self._write(writer.opening())
            if reply.then == "stall":
                self._stall(request)
            request.finished = reply.then != "fail"
            self._write(writer.closing() if request.finished else writer.failing())
        elif reply.then == "fail":
            self._send_json(500, writer.error())
        else:
            if reply.then == "stall":
                self._stall(request)
            request.finished = True
            self._send_json(200, writer.whole())

    def _stall(self, request):
        """The client has sent all that it will, so the socket becomes readable only when it is closed."""
        request.stalled.set()
        closed, _, _ = select.select([self.connection, self.server.stopping], [], [], PATIENCE)
        if self.connection in closed:
            raise ConnectionAbortedError

    def _send_json(self, status, data):
        text = json.dumps(data)
        self._start(status, {"content-type": "application/json", "content-length": str(len(text))})
        self._write([text])

    def _start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _write(self, texts):
        for text in texts:
            self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    """`script` gives the `Reply` to a `Request`, and may be replaced at any time. `requests` records them all."""

    daemon_threads = False
    request_queue_size = 256

    def __init__(self, script, stopping):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.stopping = script, stopping
        self.requests, self.changed = [], threading.Condition()
        self.anthropic_url = f"http://127.0.0.1:{self.server_port}"
        self.openai_url = f"{self.anthropic_url}/v1"

    def request(self, index=0):
        """Wait for that request to arrive. It blocks, so async tests call it in a thread."""
        with self.changed:
            assert self.changed.wait_for(lambda: len(self.requests) > index, PATIENCE), "no such request came"
            return self.requests[index]


@contextmanager
def serving(script=by_name):
    stop, stopping = socket.socketpair()
    with stop, stopping, Server(script, stopping) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            stop.send(b"!")
            server.shutdown()
