import json
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

import httpx2
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from agentroster import EventFilter, Registry, Tenant
from agentroster.events import MemoryLog
from agentroster.integrations.asgi import RegistryMiddleware
from agentroster.web import Access, create_app
from tests.web.servers import serving_at

CALLERS = {
    "acme": Access(tenant="acme", can_invoke=True, can_stream=True),
    "acme/u1": Access(tenant="acme", user="u1", can_invoke=True),
    "acme/u2": Access(tenant="acme", user="u2", can_invoke=True),
    "globex/u1": Access(tenant="globex", user="u1", can_invoke=True),
}
OTHERS = {
    "operator": Access.operator(),
    "reader": Access(tenant="acme"),
    "nobody": Access(),
    "gone": Access(tenant="x"),
}


def authorize(request):
    return (CALLERS | OTHERS).get(request.headers.get("x-who"))


@pytest.fixture
def registry():
    async def echo(input):
        if input == "fail":
            raise ValueError(f"private, with {registry.credentials['key']}")
        return {"said": input, "with": registry.credentials["key"]}

    async def load(id):
        own = {"credentials": {"key": f"{id}-key-123"}, "agents": {f"{id}/own": echo}}
        return Tenant(**own) if id in ("acme", "globex") else None

    registry = Registry(tenants=load)
    registry.agents.register(echo)
    registry.agents.alias("old", "echo", reason="renamed")
    registry.graphs.register("flow", echo, hidden=True)
    registry.listeners.register("audit", lambda event: None, filter=EventFilter(tenant="globex"))
    return registry


@pytest.fixture
def call(registry):
    def call(who, path, body=None, **options):
        headers = {"x-who": who, **options.pop("headers", {})}
        method = "GET" if body is None and not options else "POST"
        return client.request(method, path, json=body, headers=headers, **options)

    with TestClient(create_app(registry, authorize, content=True, max_body=1000)) as client:
        yield call


def test_each_caller_sees_its_own_runs_and_no_others(call):
    ids = {who: call(who, "/agents/echo/invoke", {"input": who, "thread_id": "t"}).json()["run_id"] for who in CALLERS}
    for who, own in ids.items():
        for path in ("/runs", "/threads/t/runs"):
            (run,) = call(who, path).json()["items"]
            assert (run["run_id"], run["name"], run["status"]) == (own, "agent:echo", "completed")
        assert len(call(who, f"/runs/{own}/events").json()["items"]) == 4
        for other in set(ids.values()) - {own}:
            theirs, absent = call(who, f"/runs/{other}/events"), call(who, "/runs/absent/events")
            assert (theirs.status_code, theirs.text) == (404, absent.text)
    assert [call("acme/u1", f"/runs?{query}").status_code for query in ("tenant=globex", "user=u2")] == [403, 403]
    assert [len(call("operator", f"/runs{query}").json()["items"]) for query in ("", "?tenant=acme")] == [4, 3]


def test_a_caller_sees_its_tenants_components_and_looking_is_no_run(call):
    listed = call("acme", "/registry/components")
    assert [(item["id"], item["layer"]) for item in listed.json()["items"]] == [
        ("agent:acme/own", "tenant"),
        ("agent:echo", "app"),
        ("credential:key", "tenant"),
    ]
    assert not re.search("globex|key-123", listed.text + call("acme", "/access").text)
    assert call("acme", "/registry/components/agent/acme/own").json()["shared_by"] == "tenant"
    paths = ["agent/globex/own", "agent/absent", "listener/audit", "odd/x", "agent/<b>"]
    assert {call("acme", f"/registry/components/{path}").text for path in paths} == {'{"detail":"no such component"}'}
    assert call("acme", "/agents/globex/own/invoke", {"input": 1}).status_code == 404
    assert "globex/own" in call("operator", "/registry/components?tenant=globex").text
    assert call("operator", "/runs").json()["items"] == []


def test_only_the_operator_sees_events_about_listeners_and_middleware(call, registry):
    def fail(event):
        raise OSError

    registry.listeners.register("for_globex", fail, filter=EventFilter("agent.started"))
    registry.events.signal("agent.started").connect(lambda sender, event: fail(event), weak=False)
    path = f"/runs/{call('acme', '/agents/echo/invoke', {'input': 1}).json()['run_id']}/events"
    assert not re.search("listener|for_globex", call("acme", path).text)
    assert call("operator", path).text.count('"kind":"listener.failed"') == 2


@pytest.mark.parametrize("component", ["middleware:for_globex", "listener:for_globex"])
def test_what_middleware_or_a_listener_reports_in_a_tenants_run_is_the_operators(call, registry, component):
    registry.agents.register("checked", lambda input: registry.emit("quota.checked", component))
    path = f"/runs/{call('acme', '/agents/checked/invoke', {'input': 1}).json()['run_id']}/events"
    assert [event["component"] for event in call("acme", path).json()["items"]] == [None, *["agent:checked"] * 2, None]
    assert component in call("operator", path).text


def test_a_request_that_was_meant_for_another_caller_is_refused_before_it_runs(call):
    everyone = [*CALLERS, "operator", "reader"]
    for before in everyone:
        headers = {"agentroster-caller": call(before, "/access").json()["fingerprint"]}
        assert call(before, "/runs", headers=headers).status_code == 200
        for now in set(everyone) - {before}:
            assert call(now, "/agents/echo/invoke", {"input": 1}, headers=headers).status_code == 409
    assert call("operator", "/runs").json()["items"] == []


def test_lists_are_paged(call):
    def all_of(path, cursor):
        page = call("acme", f"{path}?limit=2").json()
        yield from page["items"]
        while page["next"]:
            page = call("acme", f"{path}?limit=2&{cursor}={page['next']}").json()
            yield from page["items"]

    ids = [call("acme", "/graphs/flow/invoke", {"input": number}).json()["run_id"] for number in range(5)]
    assert [run["run_id"] for run in all_of("/runs", "before")] == ids[::-1]
    for path in ("/registry/components", f"/runs/{ids[0]}/events"):
        assert list(all_of(path, "after")) == call("acme", path).json()["items"]


def test_history_holds_what_the_log_does_and_no_more(registry):
    with TestClient(create_app(registry, authorize, log=MemoryLog(8)), headers={"x-who": "acme"}) as client:
        for at_once in (1, 1, 1, 5, 1):  # of four events each
            ids = [client.post("/agents/echo/invoke", json={"input": 1}).json()["run_id"] for _ in range(at_once)]
            listed = [run["run_id"] for run in client.get("/runs").json()["items"]]
            assert (listed[0], len(listed) <= 2) == (ids[-1], True)
        assert len(listed) == 2


def test_a_run_that_has_partly_left_the_log_has_no_complete_cost(registry):
    with TestClient(create_app(registry, authorize, log=MemoryLog(6)), headers={"x-who": "acme"}) as client:
        for _ in range(2):
            client.post("/agents/echo/invoke", json={"input": 1})
        assert [run["cost_complete"] for run in client.get("/runs").json()["items"]] == [True, False]


def test_every_route_refuses_a_stranger_and_another_origin(call):
    paths = call("operator", "/openapi.json").json()["paths"]
    assert len(paths) == 17
    for path, methods in {**paths, "/openapi.json": {}}.items():
        request = re.sub("{.*?}", "echo", path), {"input": 1} if "post" in methods else None
        assert [call(who, *request).status_code for who in ("stranger", "nobody")] == [403, 403]
        for headers in ({"origin": "http://127.0.0.1:1"}, {"origin": "null"}, {"sec-fetch-site": "same-site"}):
            assert call("operator", *request, headers=headers).status_code == 403
    assert call("reader", "/agents/echo/invoke", {"input": 1}).status_code == 403
    assert call("gone", "/agents/echo/invoke", {"input": 1}).status_code == 403


def test_results_and_errors_are_json_without_secrets(call):
    assert call("acme", "/agents/echo/invoke", {"input": "hi"}).json()["output"] == {"said": "hi", "with": "[redacted]"}
    said = ["sorted(xs, key=len)", {"token": 1}, "x" * 500]
    assert call("acme", "/agents/echo/invoke", {"input": said}).json()["output"]["said"] == said
    assert call("operator", "/agents/echo/invoke", {"input": 1}).status_code == 422
    assert call("acme", "/events/stream?kind=a,b").status_code == 422
    failed = call("acme", "/agents/echo/invoke", {"input": "fail"})
    assert (failed.status_code, failed.json()["detail"]) == (500, "the run failed with ValueError")
    assert "key-123" not in call("acme", f"/runs/{failed.json()['run_id']}/events").text


@pytest.mark.parametrize(
    ("content", "media_type", "status"),
    [
        (b'\xef\xbb\xbf{"input": 1}', "application/json; charset=utf-8", 200),
        (b'{"input": 1}', "text/plain", 415),
        (b"{oops", "application/json", 422),
        (b'{"input": 1, "tenant": "globex"}', "application/json", 422),
        (b'{"input": ' + b"[" * 900, "application/json", 422),
        (iter([b" " * 600] * 2), "application/json", 413),
    ],
)
def test_bad_bodies_are_refused(call, content, media_type, status):
    response = call("acme", "/agents/echo/invoke", content=content, headers={"content-type": media_type})
    assert (response.status_code, "detail" in response.json()) == (status, status != 200)


def test_mounted_in_a_tenants_request_it_still_follows_authorize_alone(registry):
    app = FastAPI()
    app.add_middleware(RegistryMiddleware, registry=registry, tenant=lambda request: "globex")
    app.mount("/api", create_app(registry, authorize))
    with TestClient(app, headers={"x-who": "acme"}) as client:
        run_id = client.post("/api/agents/echo/invoke", json={"input": "private"}).json()["run_id"]
        assert not re.search("globex|private", client.get(f"/api/runs/{run_id}/events").text)
        assert "acme/own" in client.get("/api/registry/components").text


@contextmanager
def serving(app):
    with serving_at(app) as url, httpx2.Client(base_url=url, trust_env=False, timeout=None) as client:
        yield client


def messages(response):
    fields = {}
    for line in response.iter_lines():
        if line:
            fields.update([line.split(": ", 1)])
        elif fields:
            yield fields
            fields = {}


def test_the_stream_is_the_callers_own_resumes_and_tells_of_a_gap(registry):
    def invoke(who):
        return client.post("/agents/echo/invoke", json={"input": 1}, headers={"x-who": who}).json()["run_id"]

    def listen(**headers):
        return client.stream("GET", "/events/stream?kind=run.*", headers={"x-who": "acme/u1", **headers})

    def take(stream, count):
        events = (message for message in stream if "event" not in message)
        taken = [next(events) for _ in range(count)]
        return [json.loads(message["data"])["run"]["run_id"] for message in taken], taken[-1]["id"]

    with serving(create_app(registry, authorize, log=MemoryLog(30))) as client:
        with listen() as response:
            stream = messages(response)
            assert next(stream)["event"] == "position"
            first = {who: invoke(who) for who in reversed(CALLERS)}["acme/u1"]
            ids, cursor = take(stream, 1)
        second = invoke("acme/u1")
        with listen(**{"last-event-id": cursor}) as response:
            assert ids + take(messages(response), 3)[0] == [first, first, second, second]
        for _ in range(10):
            invoke("acme")
        for stale in (cursor, "nonsense"):
            with listen(**{"last-event-id": stale}) as response:
                assert next(messages(response))["event"] == "gap"


def test_a_stream_of_one_run_has_its_grandchildren_too(registry):
    async def nest(depth):
        return [registry.config.run_id, *(await registry.agents.invoke("nest", depth - 1) if depth else ())]

    registry.agents.register(nest)
    with serving(create_app(registry, authorize)) as client:
        client.headers["x-who"] = "acme"
        ids = client.post("/agents/nest/invoke", json={"input": 3}).json()["output"]
        with client.stream("GET", f"/events/stream?since=start&kind=agent.started&run_id={ids[1]}") as response:
            events = takewhile(lambda message: "event" not in message, messages(response))
            assert [json.loads(message["data"])["run"]["run_id"] for message in events] == ids[1:]


def test_a_stream_ends_when_its_caller_loses_access(registry, monkeypatch):
    monkeypatch.setattr("agentroster.web.stream.RECHECK", 0.05)
    answers = [Access(tenant="acme"), Access(tenant="globex")]
    with serving(create_app(registry, lambda request: answers.pop(0))) as client:
        assert client.get("/events/stream").status_code == 200
    assert answers == []


APP = """
from agentroster import Registry
registry = Registry()
registry.agents.register("echo", lambda input: input)
"""


def test_serving_prints_a_loopback_url_with_a_token_and_explains_a_port_that_is_taken(tmp_path):
    (tmp_path / "echoing.py").write_text(APP)
    command = [Path(sys.executable).with_name("agentroster"), "serve", "--app", "echoing:registry"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path) as server:
        try:
            line = next(line for line in server.stdout if "#token=" in line)
            url, port, token = re.search(r"(http://127\.0\.0\.1:(\d+)/)#token=(\S{30,})", line).groups()
            with httpx2.Client(base_url=url, trust_env=False, timeout=None) as client:
                assert (client.get("/").status_code, client.get("/runs").status_code) == (200, 403)
                client.headers["authorization"] = f"Bearer {token}"
                assert client.post("/agents/echo/invoke", json={"input": "Hello"}).json()["output"] == "Hello"
                assert len(client.get("/runs").json()["items"]) == 1
            second = subprocess.run([*command, "--port", port], capture_output=True, text=True, cwd=tmp_path)
            assert f"cannot listen on port {port}: address already in use" in second.stderr
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0


def test_a_denied_component_is_not_named_as_a_dependency():
    registry = Registry({"acme": Tenant(deny={"tools": ["refund"]})})
    registry.tools.register("refund", dict)
    registry.agents.register("a", str, dependencies=["tool:refund"])
    with TestClient(create_app(registry, authorize)) as client:
        assert "refund" not in client.get("/registry/components", headers={"x-who": "acme"}).text
        assert "refund" in client.get("/registry/components", headers={"x-who": "operator"}).text


def test_two_apps_on_one_log_record_each_event_once(registry):
    create_app(registry, authorize, log=(log := MemoryLog()))
    with TestClient(create_app(registry, authorize, log=log), headers={"x-who": "acme"}) as client:
        run_id = client.post("/agents/echo/invoke", json={"input": 1}).json()["run_id"]
        assert len(client.get(f"/runs/{run_id}/events").json()["items"]) == 4


@pytest.mark.parametrize(
    ("needed", "module", "extra"), [("fastapi", "web", "web"), ("opentelemetry", "integrations.otel", "otel")]
)
def test_importing_without_the_extra_says_what_to_install(needed, module, extra):
    code = f"import sys; sys.modules[{needed!r}] = None; import agentroster.{module}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f"agentroster[{extra}]" in result.stderr


def streamed(response):
    return [(message["event"], json.loads(message["data"])) for message in messages(response)]


def test_an_answer_streams_without_the_runs_credentials(registry, call):
    async def spells(input):
        for piece in ("it is acme-", "key-123, ", "said a"):
            yield piece

    registry.root.agents.register(spells)
    (_, start), *texts, last = streamed(call("acme", "/agents/spells/stream", {"input": None}))
    assert texts == [("text", {"text": "it is [redacted], "}), ("text", {"text": "said a"})]
    assert last == ("result", {**start, "output": None})
    _, (kind, result) = streamed(call("acme", "/graphs/flow/stream", {"input": 1}))
    assert (kind, result["output"]) == ("result", {"said": 1, "with": "[redacted]"})


def test_a_stream_refuses_as_invoke_does_and_ends_with_the_type_of_its_error(call):
    for who, name, status in (("reader", "echo", 403), ("acme", "globex/own", 404), ("operator", "echo", 422)):
        assert call(who, f"/agents/{name}/stream", {"input": 1}).status_code == status
    (_, start), last = streamed(call("acme", "/agents/echo/stream", {"input": "fail"}))
    assert last == ("error", {**start, "detail": "the run failed with ValueError"})


@pytest.mark.parametrize("view", ["agents", "graphs"])
def test_a_caller_who_may_only_invoke_cannot_stream_past_middleware_that_edits_answers(registry, call, view):
    async def withhold(call, next):
        await next(call)
        return "withheld"

    registry.root.middleware.register(withhold)
    getattr(registry.root, view).register("tells", lambda input: "private")
    assert call("acme/u1", f"/{view}/tells/invoke", {"input": 1}).json()["output"] == "withheld"
    refused = call("acme/u1", f"/{view}/tells/stream", {"input": 1})
    assert (refused.status_code, refused.json()) == (403, {"detail": "this caller may not stream"})


def test_a_client_that_hangs_up_cancels_its_run(registry):
    async def endless(input):
        while True:
            yield "word "

    ended = threading.Event()
    registry.agents.register(endless)
    registry.listeners.register("end", lambda event: ended.set(), filter=EventFilter(kinds=["run.failed"]))
    with serving(create_app(registry, authorize)) as client:
        with client.stream("POST", "/agents/endless/stream", json={"input": 1}, headers={"x-who": "acme"}) as response:
            assert any(message["event"] == "text" for message in messages(response))
        assert ended.wait(90)


def test_the_schema_of_a_mounted_api_says_where_it_is(registry):
    app = FastAPI()
    app.mount("/roster", create_app(registry, authorize))
    schema = TestClient(app).get("/roster/openapi.json", headers={"x-who": "acme"}).json()
    assert schema["servers"] == [{"url": "/roster"}]


def test_an_authorize_that_blocks_makes_no_other_caller_wait(registry):
    is_blocked, release, answers = threading.Event(), threading.Event(), []

    def slow_for_acme(request):
        if request.headers["x-who"] == "acme":
            is_blocked.set()
            answers.append("released" if release.wait(90) else "timed out")
        return authorize(request)

    with TestClient(create_app(registry, slow_for_acme)) as client:
        slow = threading.Thread(target=lambda: client.get("/access", headers={"x-who": "acme"}))
        slow.start()
        assert is_blocked.wait(90)
        assert client.get("/access", headers={"x-who": "globex/u1"}).status_code == 200
        release.set()
        slow.join()
    assert answers == ["released"]
