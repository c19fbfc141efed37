"""Trying an agent on the page."""

import threading

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from playwright.sync_api import expect

from agentroster import EventFilter
from agentroster.integrations.langgraph import adapt
from agentroster.web import create_app
from tests.web.browsing import ask, button, draft, invoke_elsewhere, is_live, pick, result, row, runs, tenant_menu
from tests.web.servers import authorize, serving_at


@pytest.fixture
def started(desk):
    """The tenant and the user of each run of the agent."""
    heard = []
    desk.listeners.register("ear", lambda e: heard.append((e.tenant, e.user)), filter=EventFilter("agent.started"))
    return heard


def status(page):
    return result(page).get_by_role("status")


def test_the_draft_the_result_and_the_focus_stay_when_the_tenant_or_the_user_changes(page, visit, desk, started):
    visit(desk, "tenant=acme")
    ask(page, "anvils")
    expect(result(page)).to_contain_text("Sorry about anvils")
    page.get_by_label("Input").fill("magnets")
    tenant_menu(page).focus()
    page.keyboard.press("ArrowDown")
    expect(page.get_by_text("Runs for globex, with no user.")).to_be_visible()
    expect(tenant_menu(page)).to_be_focused()
    expect(page.get_by_label("Input")).to_have_value("magnets")
    expect(result(page)).to_contain_text("Sorry about anvils")
    expect(result(page)).to_contain_text("for acme, with no user")

    page.get_by_label("User").fill("ada")
    button(page, "Run").click()  # which is also what ends the typing
    expect(result(page)).to_contain_text("Sorry about magnets")
    expect(button(page, "Run")).to_be_focused()
    assert started == [("acme", None), ("globex", "ada")]


def test_a_second_click_runs_nothing_whether_or_not_the_first_run_has_ended(page, visit, desk, proceed, started):
    proceed.clear()
    visit(desk, "tenant=acme")
    ask(page, "anvils")
    button(page, "Run").click(force=True)
    proceed.set()
    expect(status(page)).to_have_text("Completed")
    button(page, "Run").click(force=True)
    page.get_by_label("Input").press("Control+Enter")
    assert (status(page).text_content(), len(started)) == ("Completed", 1)

    button(page, "Run again").click()
    expect(runs(page).get_by_role("img", name="completed")).to_have_count(2)
    assert len(started) == 2


def test_running_without_a_tenant_points_at_the_menu(page, visit, desk, started):
    visit(desk)
    ask(page, "anvils")
    expect(page.get_by_role("alert")).to_contain_text("Pick one in the Tenant menu")
    expect(tenant_menu(page)).to_be_focused()
    pick(page, "acme")
    expect(page.get_by_role("alert")).to_have_count(0)
    assert started == []


def test_only_your_own_run_opens(page, visit, shop):
    url = visit(shop.registry, "tenant=acme")
    held = []
    page.route("**/agents/support/stream*", lambda route: held.append(route))
    ask(page, "Mine", "agent:support")
    invoke_elsewhere(url, "support", "Another's", tenant="acme")
    expect(runs(page)).to_contain_text("Another's")
    expect(page.locator("#run-id")).to_be_empty()

    while not held:
        page.evaluate("0")  # routes are handed over only during a call
    held[0].continue_()
    expect(page.locator("#exchange")).to_contain_text("Mine")


def test_the_answer_streams_in_the_thread_that_is_given(page, visit, shop):
    visit(shop.registry, "tenant=acme")
    page.get_by_label("Thread", exact=True).fill("ticket-9")
    ask(page, "Go", "agent:typist")
    expect(page.locator("#result")).to_have_text("First")
    expect(status(page)).to_have_text("Running…")
    shop.proceed.set()
    expect(status(page)).to_have_text("Completed")
    expect(page.locator("#result")).to_have_text("First second.")
    expect(runs(page)).to_contain_text("ticket-9")


def test_cancel_stops_the_run(page, visit, shop):
    visit(shop.registry, "tenant=acme")
    ask(page, "Go", "agent:typist")
    expect(page.locator("#result")).to_have_text("First")
    button(page, "Cancel").click()
    expect(status(page)).to_have_text("Cancelled")
    expect(row(page, "cancelled agent:typist")).to_be_visible()


def test_a_frozen_server_is_called_so_and_the_run_can_be_cancelled(page, servers, desk):
    api, thawed = create_app(desk, authorize), threading.Event()

    async def freezing(scope, receive, send):
        if scope.get("method") == "POST":
            thawed.wait()  # on the event loop, so that nothing else is answered either
        await api(scope, receive, send)

    url = servers.enter_context(serving_at(freezing))
    servers.callback(thawed.set)
    page.goto(f"{url}/#token=operator&tenant=acme")
    is_live(page)
    ask(page, "anvils")
    expect(page.locator("#connection")).to_have_text("Not answering")
    expect(result(page).get_by_text("this may not be running at all")).to_be_visible()
    button(page, "Cancel").click()
    expect(status(page)).to_have_text("Cancelled")
    thawed.set()
    is_live(page)
    expect(page.locator("#advice")).to_be_hidden()


@pytest.mark.parametrize("agent", ["agent:support", "agent:teller"])
def test_a_paused_call_is_refused_and_then_approved(page, visit, shop, agent):
    visit(shop.registry, "tenant=acme&user=ada", token="ann")
    ask(page, "A refund, please", agent)
    expect(page.get_by_role("group", name="Approve refund?")).to_contain_text('"order": 7')
    expect(runs(page).get_by_role("img", name="paused")).to_be_visible()
    expect(page.locator("#totals")).to_contain_text("paused")
    button(page, "Refuse").click()
    expect(result(page)).to_contain_text("denied" if agent == "agent:support" else "nothing more runs")
    assert shop.refunds == []

    button(page, "Run again").click()
    expect(status(page)).to_have_text("Paused")
    pick(page, "globex")  # the answer is still for the run that asked
    button(page, "Approve").click()
    expect(result(page)).to_contain_text("order 7 is refunded")
    result(page).get_by_role("link", name="Open the run").click()
    expect(row(page, "approved by Ann")).to_be_visible()
    expect(runs(page).first.get_by_role("img", name="completed")).to_be_visible()
    assert shop.refunds == [7]


def test_a_customer_gets_a_whole_answer_and_cannot_approve_their_own_refund(page, visit, shop):
    visit(shop.registry, token="customer")
    ask(page, "Where is it?", "agent:support")
    expect(result(page)).to_contain_text("order 7 is shipped")
    expect(row(page, "completed tool:lookup")).to_be_visible()
    ask(page, "A refund, please")
    expect(result(page)).to_contain_text("Your access does not allow answering this.")
    expect(button(page, "Approve")).to_have_count(0)


def test_a_budget_that_is_used_up_says_when_to_try_again(page, visit, shop):
    shop.spend("10", "acme")
    visit(shop.registry, "tenant=acme&user=ada")
    draft(page, "Where is it?", "agent:support")
    button(page, "Run").click()
    expect(result(page)).to_contain_text("the budget has no room for this request. Try again in")


def test_a_graphs_question_is_answered_and_its_run_reads_as_a_conversation(page, visit, registry):
    def reply(state):
        return {"messages": [("ai", f"Painted {interrupt('Which colour?')}.")]}

    builder = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply")
    registry.graphs.register("paint", adapt(builder.compile(InMemorySaver())))
    visit(registry)
    page.get_by_label("Thread", exact=True).fill("t-1")
    page.get_by_label("Parse as JSON").check()
    ask(page, '{"messages": [["user", "Paint it"]]}')
    expect(page.get_by_role("group", name="It asks")).to_contain_text("Which colour?")
    expect(page.locator("#exchange").get_by_role("definition")).to_have_text(
        ["Paint it", "Paused to ask: Which colour?"]
    )
    page.get_by_label("Your answer").fill("red")
    button(page, "Answer").click()
    expect(status(page)).to_have_text("Completed")
    expect(page.locator("#exchange").get_by_role("definition")).to_have_text(['Resumed: "red"', "Painted red."])
