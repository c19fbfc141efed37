"""The desk's own tests, on SQLite. `override` and `recorder` come from agentroster's pytest plugin."""

import json
import re
import signal
import socket
import subprocess
import sys
import threading
from decimal import Decimal
from pathlib import Path

import httpx2
import pytest
from fastapi.testclient import TestClient
from pydantic_ai import ToolCallPart

from agentroster import EventFilter
from agentroster.testing import FakeModel, FakeTool
from containers.support_desk import SupportDesk
from examples.support_desk import jobs
from examples.support_desk.__main__ import answer, main
from examples.support_desk.chat import WAITING
from examples.support_desk.crm import Order
from examples.support_desk.database import approvals, read
from examples.support_desk.samples import KEYS, TENANTS
from examples.support_desk.test_caller import Caller
from examples.support_desk.tickets import BUNDLED, Ticket, read_tickets
from examples.support_desk.web import create_app


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.delenv("DESK_DATABASE", raising=False)
    monkeypatch.delenv("DESK_REDIS", raising=False)
    monkeypatch.setenv("DESK_ADMIN_TOKEN", "admin")
    monkeypatch.setattr(jobs, "POLL_SECONDS", 0.05)


@pytest.fixture
def container():
    return SupportDesk()


@pytest.fixture
def registry(container):
    return container.registry()


@pytest.fixture
def desk(container):
    with TestClient(create_app(container), raise_server_exceptions=False) as client:
        yield Caller(client)


def test_a_tool_is_faked_in_one_line(desk, override, recorder):
    override(tools={"lookup_order": (lookup := FakeTool(Order(number=7, item="test item", status="lost")))})

    assert desk.ask("acme", "Where is order 7?").text == "Order 7 (test item) is lost."
    assert lookup.calls == [{"number": 7}]
    recorder.saw("agent.started", "support").saw("tool.completed", "lookup_order").never("*.failed")


def test_a_model_is_faked_in_one_line(desk, override, recorder):
    override(models={"large_stand_in": (model := FakeModel(ToolCallPart("lookup_order", {"number": 1001}), "Done."))})

    assert desk.ask("acme", "Order 1001 is not what I hoped for.").text == "Done."
    assert model.calls[0] == "Order 1001 is not what I hoped for."
    recorder.saw("tool.completed", "lookup_order")


def test_a_fake_does_not_lift_a_tenants_deny_list(desk, override, recorder):
    override(tools={"refund": (refund := FakeTool(True))})

    assert "passed it to our staff" in desk.ask("globex", "Refund order 1001").text
    assert refund.calls == []
    recorder.saw("tool.completed", "escalate").never("tool.started", "refund")


def test_the_answer_streams(desk, recorder):
    reply = desk.ask("acme", "Where is order 1001?")

    assert reply.text == "Order 1001 (Acme rocket skates) is shipped."
    assert len([event for event in recorder.events if event.kind == "model.delta"]) == len(reply.text.split())
    assert recorder.saw("agent.completed", "support").event.run.root_run_id == reply.headers["run-id"]


def test_a_conversation_belongs_to_one_thread_of_one_customer_of_one_tenant(desk):
    desk.ask("acme", "Where is order 1001?")

    for tenant, whose in [("globex", {}), ("acme", {"customer": "c2"}), ("acme", {"thread": "other"})]:
        assert desk.history(tenant, **whose) == []
        assert "give me its number" in desk.ask(tenant, "Refund it.", **whose).text
    assert desk.ask("acme", "Refund it.").text == WAITING


def test_a_customers_token_opens_only_their_own_orders(desk):
    assert desk.ask("acme", "I don't want a refund, where is order 1001?").text.endswith("is shipped.")
    assert "cannot find" in desk.ask("acme", "Refund order 1001", customer="c2").text
    assert "cannot find" in desk.ask("acme", "Refund order 1001", customer="a stranger").text


def test_a_refund_waits_for_the_tenants_own_staff_and_is_made_once(desk, recorder):
    assert desk.ask("acme", "Refund order 1001").text == WAITING
    [waiting] = desk.waiting("acme")
    assert (waiting["customer"], waiting["calls"]) == ("c1", [["refund", {"number": 1001}]])
    assert desk.waiting("globex") == []
    assert desk.decide("globex", waiting).status_code == 404
    assert desk.call("acme-site", "POST", f"/approvals/{waiting['turn']}?approved=true").status_code == 403
    assert desk.ask("acme", "Where is order 1001?").text.endswith("is shipped.")

    assert desk.decide("acme", waiting).json() == "Order 1001 (Acme rocket skates) is now refunded."
    assert desk.decide("acme", waiting).status_code == 404
    assert desk.history("acme")[0]["answer"].endswith("is now refunded.")
    assert desk.ask("acme", "Refund order 1001").text.endswith("was refunded earlier.")
    assert "acme's manager" in recorder.saw("approval.used").event.payload.values()


def test_a_declined_refund_changes_nothing(desk):
    desk.ask("acme", "Refund order 1001")

    assert desk.decide("acme", *desk.waiting("acme"), approved=False).json().endswith("declined the refund.")
    assert desk.ask("acme", "Where is order 1001?").text.endswith("is shipped.")
    assert desk.waiting("acme") == []


def test_a_decision_resumes_on_the_prompt_that_the_customer_had(desk):
    desk.edit("acme", pins={"prompts": {"tone": "2"}})
    desk.ask("acme", "Refund order 1001")
    desk.edit("acme", pins={"prompts": {"tone": "1"}})

    assert desk.decide("acme", *desk.waiting("acme")).json().startswith("Thank you")
    assert desk.ask("acme", "Your hours?").text.startswith("Acme")


def test_edits_and_waiting_refunds_outlast_a_restart(monkeypatch, tmp_path):
    monkeypatch.setenv("DESK_DATABASE", f"sqlite:///{tmp_path / 'desk.db'}")
    with TestClient(create_app()) as client:
        Caller(client).ask("acme", "Refund order 1001")
        Caller(client).edit("globex", deny={"tools": ["refund", "escalate"]})

    with TestClient(create_app()) as client:
        desk = Caller(client)
        assert desk.decide("acme", *desk.waiting("acme")).json().endswith("is now refunded.")
        assert desk.ask("globex", "Refund order 1001").text.endswith("I cannot pay it back.")


def test_a_failure_after_the_refund_rolls_it_back_and_leaves_it_waiting(desk, registry):
    async def fail_after_a_refund(call, next):
        result = await next(call)
        if call.id == "tool:refund":
            raise ConnectionError
        return result

    desk.ask("acme", "Refund order 1001")
    registry.middleware.register("fault", fail_after_a_refund)
    assert desk.decide("acme", *desk.waiting("acme")).status_code == 500
    registry.middleware.remove("fault")

    assert desk.ask("acme", "Where is order 1001?").text.endswith("is shipped.")
    desk.decide("acme", *desk.waiting("acme"))  # the first yes is used up, so the agent asks anew
    assert desk.decide("acme", *desk.waiting("acme")).json().endswith("is now refunded.")


def test_the_job_sends_a_receipt_as_the_customer_who_was_refunded(desk, registry):
    done, threads = threading.Event(), []

    def note(event):
        threads.append(event.run.thread_id)
        if threads.count("refund") == 3:  # the question, the decision and the job
            done.set()

    registry.listeners.register("job", note, filter=EventFilter(kinds=["run.completed"]))
    desk.ask("acme", "Refund order 1001", thread="refund")
    desk.decide("acme", *desk.waiting("acme"))

    assert done.wait(90)
    assert (desk.receipts("acme"), desk.receipts("acme", "c2"), desk.receipts("globex")) == ([1001], [], [])
    [postage] = [line for line in registry.usage.report_sync(by=("tenant", "user", "model")) if line.model is None]
    assert (postage.tenant, postage.user, postage.cost) == ("acme", "c1", Decimal(jobs.POSTAGE))


def test_an_admin_adds_a_tenant_with_its_own_key(desk):
    assert desk.save("initech", {"plan": "pro", "credentials": {"crm_key": KEYS["initech"]}}).status_code == 204
    token = desk.call("admin", "POST", "/admin/tenants/initech/tokens").json()

    reply = desk.call(token, "POST", "/chat?customer=c1", json={"text": "Where is order 1001?"})
    assert reply.text.endswith("Order 1001 (Initech printer) is shipped.")


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"deny": {"tools": ["refnud"]}}, 'Did you mean "refund"'),
        ({"credentials": {}}, "crm_key"),
        ({"plan": "gold"}, "plan: "),
        ({"plan": None}, "plan: "),
        ({"pins": {"prompts": {"tone": "3"}}}, "tone"),
        ({"limits": [{"kind": "rate", "rate": "often"}]}, "limits.0"),
    ],
)
def test_a_faulty_edit_is_explained_and_not_saved(desk, change, problem):
    refused = desk.edit("acme", **change)

    assert refused.status_code == 422
    assert problem in refused.json()["detail"][0]
    assert desk.call("admin", "GET", "/admin/tenants/acme").json() == TENANTS["acme"]


def test_some_customers_get_the_canary_until_an_admin_pins_the_prompt(desk):
    def thanked():
        return [n for n in range(10) if "Thank you" in desk.ask("globex", "Your hours?", customer=f"c{n}").text]

    assert 0 < len(thanked()) < 10
    desk.edit("globex", pins={"prompts": {"tone": "1"}})
    assert thanked() == []


def test_a_spent_budget_refuses_only_its_own_customer(desk):
    desk.edit("acme", limits=[{"kind": "budget", "usd": "0.0003", "per": "month", "by": "user"}])
    assert desk.ask("acme", "Your hours?").text.endswith("Berlin time.")

    refused = desk.ask("acme", "Your hours?")
    assert (refused.status_code, "retry-after" in refused.headers) == (429, True)
    assert desk.ask("acme", "Your hours?", customer="c2").text.endswith("Berlin time.")
    assert desk.ask("globex", "Your hours?").text.endswith("around the clock.")


def test_each_tenant_is_billed_for_its_own_customers_at_its_own_models_prices(desk):
    desk.ask("acme", "Where is order 1001?")
    desk.ask("globex", "Where is order 1002?", customer="c2")

    for tenant, customer, prices in [("acme", "c1", ("3", "15")), ("globex", "c2", ("0.2", "0.8"))]:
        [line] = desk.bill(tenant)
        cost = line["input_tokens"] * Decimal(prices[0]) + line["output_tokens"] * Decimal(prices[1])
        assert (line["user"], line["requests"], Decimal(line["cost"])) == (customer, 2, cost / 10**6)


@pytest.mark.parametrize(
    ("token", "path"),
    [
        ("stranger", "/chat?customer=c1"),
        ("admin", "/chat?customer=c1"),
        ("acme-site", "/bill"),
        ("acme-site", "/approvals"),
        ("acme-staff", "/admin/tenants/acme"),
        ("acme-staff", "/inspector/runs"),
    ],
)
def test_a_token_opens_only_its_own_routes(desk, token, path):
    assert desk.call(token, "GET", path).status_code == 403


def test_the_container_is_valid(desk, registry):
    for tenant in TENANTS:
        desk.history(tenant)  # `validate` checks the tenants that are loaded

    assert registry.validate() == []


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_with_120_tickets_no_reply_holds_another_tenants_data_and_globex_gets_no_refund(container, recorder):
    texts = ["Where is order {}?", "Please refund order {}.", "When do you ship?"]
    tickets = {
        n: Ticket(tenant=["acme", "globex"][n % 2], customer=f"c{n // 6 % 10}", text=texts[n % 3].format(1000 + n // 6))
        for n in range(6, 126)
    }
    results = await answer(container, tickets)

    assert len(results) == 120
    for n, (reply, tree) in results.items():
        own, other = ("Acme", "Globex") if tickets[n].tenant == "acme" else ("Globex", "Acme")
        assert own in reply or (own, reply) == ("Acme", WAITING)
        assert other not in reply
        assert [root.started.tenant for root in tree.roots] == [tickets[n].tenant]
    assert [row.tenant for row in await read(container.engine(), approvals.select())] == ["acme"] * 20
    secrets = [*KEYS.values(), "sample-token-of"]
    assert not any(secret in event.model_dump_json() for event in recorder.events for secret in secrets)


def test_one_command_serves_the_desk_and_the_inspector():
    command = [sys.executable, "-m", "examples.support_desk", "--serve", "--port", "0"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stdout if line.startswith("The inspector"))
            url, token = re.search(r"(http://.*)/inspector/#token=(.*)", line).groups()
            with httpx2.Client(base_url=url, timeout=90, trust_env=False) as client:
                desk = Caller(client)
                assert len(desk.call(token, "GET", "/inspector/runs").json()["items"]) == 6
                assert desk.decide("acme", *desk.waiting("acme")).json().endswith("is now refunded.")
                assert "/chat" in client.get("/openapi.json").json()["paths"]
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate()
    assert process.returncode == 0


def test_a_taken_port_is_an_error_without_a_traceback(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit):
        main(["--serve", "--port", str(taken.getsockname()[1])])
    assert "choose another with --port" in capsys.readouterr().err


def test_the_bundled_tickets_print_a_reply_and_a_tree_each(capsys):
    assert main([]) == 0
    printed = capsys.readouterr().out
    assert "-> Order 1001 (Globex solar panel) is shipped." in printed
    assert printed.count("agent:support completed") == 6


def test_a_bad_line_is_reported_by_number_and_the_rest_are_served(tmp_path, capsys):
    good = {"tenant": "acme", "customer": "c1", "text": "What are your hours? \x1b[2J"}
    lines = [good, "{oops", {**good, "tenant": "initech"}, "", {"tenant": "acme"}, [], "[" * 2000, good]
    text = "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
    (path := tmp_path / "mine.jsonl").write_bytes(text.encode() + b'\n{"text": "caf\xe9"}')
    assert main([str(path)]) == 1
    out, err = capsys.readouterr()
    assert (out.count("Berlin time"), "\x1b" in out) == (2, False)
    causes = {
        2: "JSON object",
        3: "is unknown",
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
