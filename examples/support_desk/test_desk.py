"""The desk's own tests. `override` and `recorder` come from agentroster's pytest plugin."""

import json
import sqlite3
from contextlib import closing
from decimal import Decimal

import pytest
from fastapi.testclient import TestClient
from pydantic_ai import ToolCallPart

from agentroster.testing import FakeModel, FakeTool
from containers.support_desk import SupportDesk
from examples.support_desk.__main__ import main, serve
from examples.support_desk.crm import KEYS
from examples.support_desk.tickets import BUNDLED, Ticket, read_tickets
from examples.support_desk.tools import Order
from examples.support_desk.web import TOKENS, create_app


@pytest.fixture
def desk():
    desk = SupportDesk()
    desk.init_resources()
    yield desk
    desk.shutdown_resources()


@pytest.fixture
def registry(desk):
    return desk.registry()


@pytest.fixture
def ask(registry):
    def ask(tenant, text, customer="c1"):
        headers = {"authorization": f"Bearer {TOKENS[tenant]}"}
        return client.post("/tickets", params={"customer": customer}, json={"text": text}, headers=headers).json()[
            "text"
        ]

    with TestClient(create_app(registry)) as client:
        yield ask


def test_a_tool_is_faked_in_one_line(ask, override, recorder):
    override(tools={"lookup_order": (lookup := FakeTool(Order(number=7, item="test item", status="lost")))})

    assert ask("acme", "Where is order 7?") == "Order 7 (test item) is lost."
    assert lookup.calls == [{"number": 7}]
    recorder.saw("agent.started", "support").saw("tool.completed", "lookup_order").never("*.failed")


def test_a_model_is_faked_in_one_line(ask, override, recorder):
    override(models={"large_stand_in": (model := FakeModel(ToolCallPart("refund", {"number": 1001}), "Done."))})

    assert ask("acme", "Order 1001 is not what I hoped for.") == "Done."
    assert model.calls[0] == "Order 1001 is not what I hoped for."
    recorder.saw("tool.completed", "refund")


@pytest.mark.parametrize(
    ("tenant", "model", "source", "prices"),
    [("acme", "large_stand_in", "agent_default", (3, 15)), ("globex", "small_stand_in", "agent_fallback", (0.2, 0.8))],
)
def test_the_tenants_get_different_models_from_one_agent(ask, recorder, tenant, model, source, prices):
    ask(tenant, "Where is order 1001?")

    assert recorder.saw("model.resolved", model).event.payload["source"] == source
    usage = recorder.saw("model.completed", model).event.payload["usage"]
    cost = (usage["input_tokens"] * Decimal(str(prices[0])) + usage["output_tokens"] * Decimal(str(prices[1]))) / 10**6
    assert f"model:{model} completed ${cost.normalize()}" in recorder.tree.text(times=False)
    assert ("the tenant's policy denies it" in recorder.tree.text()) == (tenant == "globex")


def test_a_fake_does_not_lift_a_tenants_deny_list(ask, override, recorder):
    override(tools={"refund": (refund := FakeTool(True))})

    assert "passed it to our staff" in ask("globex", "Refund order 1001")
    assert refund.calls == []
    recorder.saw("tool.completed", "escalate").never("tool.started", "refund")


def test_a_customer_reaches_only_their_own_orders_and_is_refunded_once(ask):
    assert ask("acme", "I don't want a refund, where is order 1001?").endswith("is shipped.")
    assert "cannot find" in ask("acme", "Refund order 1002")
    assert ask("acme", "Refund order 1002", "c2") == "Order 1002 (Acme anvil) is now refunded."
    assert ask("acme", "Refund order 1002", "c2") == "Order 1002 (Acme anvil) was refunded earlier."


def test_the_answer_streams_over_http(registry, recorder):
    with TestClient(create_app(registry), headers={"authorization": f"Bearer {TOKENS['acme']}"}) as client:
        reply = client.post("/tickets/stream?customer=c1", json={"text": "Where is order 1001?"})

    assert reply.text.startswith("Order 1001") and reply.text.endswith("is shipped.")
    assert len([event for event in recorder.events if event.kind == "model.delta"]) == len(reply.text.split())
    assert recorder.saw("agent.completed", "support").event.run.root_run_id == reply.headers["run-id"]


def test_the_container_is_valid_and_a_stranger_is_refused(registry):
    assert registry.validate() == []
    assert TestClient(create_app(registry)).post("/tickets", json={"text": "hello"}).status_code == 403


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_with_1000_tickets_no_reply_holds_another_tenants_data_and_globex_gets_no_refund(desk, recorder):
    texts = ["Where is order {}?", "Please refund order {}.", "When do you ship?"]
    tickets = {
        n: Ticket(tenant=["acme", "globex"][n % 2], customer=f"c{n // 10 % 10}", text=texts[n % 3].format(1000 + order))
        for n in range(1000)
        if (order := n // 10 or 100)
    }
    results = await serve(desk.registry(), tickets)

    assert len(results) == 1000
    for n, (reply, tree) in results.items():
        own, other = ("Acme", "Globex") if tickets[n].tenant == "acme" else ("Globex", "Acme")
        assert own in reply
        assert other not in reply
        assert [root.started.tenant for root in tree.roots] == [tickets[n].tenant]
    with closing(sqlite3.connect(desk.database())) as db:
        refunded = db.execute("SELECT account, count(*) FROM orders WHERE status = 'refunded' GROUP BY 1").fetchall()
    assert refunded == [("acme", 100)]
    assert {event.tenant for event in recorder.events if event.component == "tool:refund"} == {"acme"}
    assert not any(key in event.model_dump_json() for event in recorder.events for key in KEYS.values())


def test_the_bundled_tickets_print_a_reply_and_a_tree_each(capsys):
    assert main([]) == 0
    printed = capsys.readouterr().out
    assert "-> Order 1001 (Globex solar panel) is shipped." in printed
    assert printed.count("agent:support completed") == 6


def test_a_bad_line_is_reported_by_number_and_the_rest_are_served(tmp_path, capsys):
    good = {"tenant": "acme", "customer": "c1", "text": "What are your hours? \x1b[2J"}
    lines = [good, "{oops", {**good, "tenant": "initech"}, "", {"tenant": "acme"}, [], "[" * 5000, good]
    text = "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
    (path := tmp_path / "mine.jsonl").write_bytes(text.encode() + b'\n{"text": "caf\xe9"}')
    assert main([str(path)]) == 1
    out, err = capsys.readouterr()
    assert (out.count("Berlin time"), "\x1b" in out) == (2, False)
    causes = {
        2: "JSON object",
        3: "unknown tenant",
        5: "customer: Field required",
        6: "object",
        7: "recursion",
        9: "UTF-8",
    }
    for reported, (number, cause) in zip(err.splitlines(), causes.items(), strict=True):
        assert reported.startswith(f"mine.jsonl, line {number}: ")
        assert cause in reported


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_a_file_saved_elsewhere_reads_the_same(tmp_path, encoding, newline):
    (path := tmp_path / "tickets.jsonl").write_text(BUNDLED.read_text(), encoding, newline=newline)
    assert read_tickets(path) == read_tickets(BUNDLED)


def test_a_missing_file_is_an_error_without_a_traceback(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main([str(tmp_path / "absent.jsonl")])
    assert "No such file" in capsys.readouterr().err
