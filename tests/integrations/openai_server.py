"""A local server that speaks enough of OpenAI's chat API for the real client. The model's name picks its behaviour."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {
    "prompt_tokens": 1000,
    "completion_tokens": 200,
    "total_tokens": 1200,
    "prompt_tokens_details": {"cached_tokens": 400},
}
WORDS = ["Hello ", "from ", "here"]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append({**body, "key": self.headers["authorization"].removeprefix("Bearer ")})
        head = {"id": "1", "created": 1, "model": body["model"]}
        if body["model"].startswith("down"):
            self._send(503, "application/json", json.dumps({"error": {"message": "overloaded"}}))
        elif body.get("stream"):
            choices = [{"index": 0, "delta": {"content": word}} for word in WORDS]
            choices.append({"index": 0, "delta": {}, "finish_reason": "stop"})
            chunks = [*({"choices": [choice]} for choice in choices), {"choices": [], "usage": USAGE}]
            lines = [json.dumps({**head, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
            self._send(200, "text/event-stream", "".join(f"data: {line}\n\n" for line in [*lines, "[DONE]"]))
        else:
            choice = {"index": 0, "message": {"role": "assistant", "content": "".join(WORDS)}, "finish_reason": "stop"}
            reply = {**head, "object": "chat.completion", "choices": [choice], "usage": USAGE}
            self._send(200, "application/json", json.dumps(reply))

    def _send(self, status, content_type, text):
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
