"""What a tenant's history and stream show while another tenant fills the log."""

from itertools import takewhile

from fastapi.testclient import TestClient

from agentroster.events import MemoryLog
from agentroster.web import Access, create_app
from tests.web.test_api import messages, serving


def authorize(request):
    who = request.headers["x-who"]
    return Access.operator() if who == "operator" else Access(tenant=who)


def run(registry, tenant, events=0):
    with registry.run(tenant=tenant) as opened:
        for _ in range(events):
            registry.emit("my.event")
        return opened.config.run_id


def test_a_busy_tenant_shortens_only_its_own_history(shared):
    def listed(who):
        return [each["run_id"] for each in client.get("/runs", headers={"x-who": who}).json()["items"]]

    with TestClient(create_app(shared, authorize, log=MemoryLog(40))) as client:
        quiet = run(shared, "acme")
        for _ in range(5):
            noisy = [run(shared, "globex", 17) for _ in range(2)]
            assert (listed("acme"), listed("globex")) == ([quiet], noisy[::-1])
        assert listed("operator") == [*noisy[::-1], quiet]


def test_a_stream_tells_of_a_gap_only_those_who_have_lost_something(shared):
    def resumed(who):
        with client.stream("GET", "/events/stream", headers={"x-who": who, "last-event-id": cursor}) as response:
            before_position = takewhile(lambda message: message.get("event") != "position", messages(response))
            return [message.get("event", "event") for message in before_position]

    with serving(create_app(shared, authorize, log=MemoryLog(10))) as client:
        run(shared, "acme")
        with client.stream("GET", "/events/stream", headers={"x-who": "acme"}) as response:
            cursor = next(messages(response))["id"]
        run(shared, "acme")
        run(shared, "globex", 50)
        assert resumed("acme") == ["event"] * 2
        assert resumed("globex") == ["gap", *["event"] * 6]
        assert resumed("operator") == ["gap", *["event"] * 8]


def test_a_log_of_your_own_needs_only_the_protocol(shared):
    class Plain:
        dropped = 0

        def __init__(self):
            inner = MemoryLog(4)
            self.append, self.read, self.head = inner.append, inner.read, inner.head

    with TestClient(create_app(shared, authorize, log=Plain()), headers={"x-who": "acme"}) as client:
        ids = []
        for _ in range(4):
            ids.insert(0, run(shared, "acme"))
            assert [each["run_id"] for each in client.get("/runs").json()["items"]] == ids[:2]
