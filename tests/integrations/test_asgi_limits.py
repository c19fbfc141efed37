"""A limit's refusal becomes a 429, and a request can name its conversation."""

import pytest
from fastapi import FastAPI
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.testclient import TestClient

from agentroster.errors import BudgetExceeded, LimitExceeded, LimitUnavailable, RateLimited
from agentroster.integrations.asgi import RegistryMiddleware


def client_of(app, registry, place="added", **options):
    if place == "behind a BaseHTTPMiddleware":
        app.middleware("http")(lambda request, call_next: call_next(request))
    if place == "around":
        app = RegistryMiddleware(app, registry=registry, **options)
    else:
        app.add_middleware(RegistryMiddleware, registry=registry, **options)
    return TestClient(app, raise_server_exceptions=False)


@pytest.mark.parametrize("place", ["added", "around", "behind a BaseHTTPMiddleware"])
@pytest.mark.parametrize(
    ("error", "status", "seconds"),
    [
        (BudgetExceeded("50 dollars", retry_after=59.5), 429, "60"),
        (RateLimited(retry_after=0.2), 429, "1"),
        (ExceptionGroup("tools", [RateLimited(retry_after=2), RateLimited(retry_after=10)]), 429, "10"),
        (ExceptionGroup("tools", [RateLimited(retry_after=2), KeyError()]), 500, None),
        (LimitUnavailable(), 503, None),
        (LimitExceeded("too deep"), 500, None),
    ],
)
def test_a_limit_is_answered_with_when_to_retry_and_rolls_back(registry, ledger, place, error, status, seconds):
    app = FastAPI()
    registry.stores.register_factory("db", ledger.sync("db"), lifetime="run")

    @app.get("/")
    async def index():
        registry.stores.get("db")
        raise error

    response = client_of(app, registry, place).get("/")
    assert (response.status_code, response.headers.get("retry-after")) == (status, seconds)
    assert "dollars" not in response.text
    assert ledger.errors == [("db", error)]


def test_the_apps_own_handler_comes_first(registry):
    app = FastAPI(exception_handlers={BudgetExceeded: lambda request, error: JSONResponse({}, 402)})

    @app.get("/")
    async def index():
        raise BudgetExceeded(retry_after=1)

    assert client_of(app, registry).get("/").status_code == 402


def test_a_stream_that_has_begun_breaks_off(registry):
    app = FastAPI()

    async def chunks():
        yield b"so far"
        raise BudgetExceeded(retry_after=1)

    app.get("/")(lambda: StreamingResponse(chunks()))
    app.add_middleware(RegistryMiddleware, registry=registry)
    with pytest.raises(BudgetExceeded):
        TestClient(app).get("/")


def test_each_conversation_has_its_own_instances(registry):
    app = FastAPI()
    registry.stores.register_factory("notes", list, lifetime="thread")

    @app.get("/")
    async def index():
        registry.stores["notes"].append(registry.config.thread_id)
        return registry.stores["notes"]

    client = client_of(app, registry, user=lambda _: "ada", thread_id=lambda request: request.query_params["thread"])
    assert [client.get(f"/?thread={thread}").json() for thread in "aba"] == [["a"], ["b"], ["a", "a"]]


@pytest.mark.parametrize("kinds", ["sync sync sync", "sync async sync", "awaitable sync async", "sync none sync"])
def test_the_functions_are_asked_once_and_in_order_whatever_their_kinds(shared, kinds):
    app, asked = FastAPI(), []
    app.get("/")(lambda: [shared.config.tenant, shared.config.user, shared.config.thread_id])

    def function(kind, answer):
        def now(request):
            asked.append(answer)
            return None if kind == "none" else answer

        async def later(request):
            return now(request)

        return {"async": later, "awaitable": lambda request: later(request)}.get(kind, now)

    answers = ["acme", "ada", "chat"]
    tenant, user, thread_id = map(function, kinds.split(), answers)
    seen = client_of(app, shared, tenant=tenant, user=user, thread_id=thread_id).get("/").json()
    assert (asked, seen) == (answers, ["acme", None if "none" in kinds else "ada", "chat"])
