"""The inspector in Chromium, against a real server on loopback."""

import pytest
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse
from playwright.sync_api import expect

from agentroster import EventFilter, Registry
from agentroster.events.log import MemoryLog
from agentroster.web import Access, create_app
from tests.web.browsing import MARKUP, ask, button, details, is_live, open_view, pick, row, runs, tenant_menu
from tests.web.servers import serving_at
from tests.web.test_api import messages, serving


def test_tree_grows_while_an_agent_runs_and_a_failed_tool_opens(page, visit, desk, proceed):
    proceed.clear()
    visit(desk)
    pick(page, "acme")
    ask(page, "anvils")
    expect(row(page, "completed tool:search")).to_be_visible()
    expect(row(page, "running agent:support")).to_be_visible()
    expect(row(page, "tool:refund")).to_have_count(0)

    proceed.set()
    row(page, "failed tool:refund").click()
    expect(details(page)).to_contain_text("ConnectionError")
    expect(details(page)).to_contain_text("the bank refused anvils")
    expect(page.locator("#result")).to_have_text("Sorry about anvils")
    expect(runs(page).get_by_role("img", name="completed")).to_be_visible()


def test_no_run_or_component_of_a_tenant_stays_after_another_is_picked(page, visit, desk, proceed):
    visit(desk, "tenant=globex&user=globex-user")
    ask(page, "globex-secret")
    row(page, "tool:refund").click()
    open_view(page, "Components")
    expect(page.get_by_role("table")).to_contain_text("escalate")
    open_view(page, "Runs")
    proceed.clear()
    ask(page, "globex-late")
    expect(row(page, "running agent:support")).to_be_visible()

    pick(page, "acme")
    expect(page.get_by_label("User")).to_have_value("")
    proceed.set()
    expect(page.locator("#result")).to_contain_text("globex-late")
    expect(page.get_by_text("No runs yet.")).to_be_visible()
    ask(page, "anvils")
    expect(page.locator("#result")).to_contain_text("anvils")
    expect(runs(page)).to_have_count(1)
    shown = page.locator("main").inner_html()
    assert "globex" not in shown
    assert "escalate" not in shown


@pytest.mark.parametrize("noticed_by", ["running", "focus", "time"])
@pytest.mark.parametrize(("first", "then"), [("globex", "acme"), ("globex", "nobody"), ("operator", "acme")])
def test_nothing_of_a_caller_stays_or_runs_once_the_cookie_is_anothers(page, servers, desk, first, then, noticed_by):
    callers = {id: Access(tenant=id, can_invoke=True) for id in ("acme", "globex")} | {"operator": Access.operator()}
    url = servers.enter_context(serving_at(create_app(desk, lambda r: callers.get(r.cookies["who"]), content=True)))
    asked = []
    desk.listeners.register("ear", lambda event: asked.append(event.tenant), filter=EventFilter("agent.started"))
    page.context.add_cookies([{"name": "who", "value": first, "url": url}])
    page.clock.install()
    page.goto(url)
    if first == "operator":
        pick(page, "globex")
    ask(page, "globex-secret")
    expect(page.locator("#result")).to_contain_text("globex-secret")
    expect(runs(page).get_by_role("img", name="completed")).to_be_visible()
    page.get_by_label("Input").fill("globex-late")
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 3600)  # so that no timer notices first

    page.context.add_cookies([{"name": "who", "value": then, "url": url}])
    for pause in range(50, 3000, 50):  # again and again, as a check from before the change may still be on its way
        if "globex" not in page.locator("body").text_content():
            break
        if noticed_by == "running":
            page.evaluate("document.getElementById('try')?.requestSubmit()")
        elif noticed_by == "focus":
            page.evaluate("dispatchEvent(new Event('focus'))")
        else:
            page.clock.run_for(5000)
        page.wait_for_timeout(pause)
    expect(page.locator("body")).to_contain_text("acme" if then == "acme" else "You are signed out")
    assert "globex" not in page.content()
    assert asked == ["globex"]


def test_a_refusal_that_leaves_the_caller_the_same_does_not_restart_the_page(page, visit):
    visit(Registry(tenants={}), token="customer")
    expect(page.locator("#try-hint")).to_contain_text("unknown tenant")
    main = page.locator("main > *").first.element_handle()
    for _ in range(3):
        with page.expect_response("**/access"):
            page.evaluate("dispatchEvent(new Event('focus'))")
    expect(page.locator("#try-hint")).to_contain_text("unknown tenant")
    assert main.evaluate("element => element.isConnected")


def test_model_call_shows_its_cost_and_why_its_model_was_chosen(page, visit, registry):
    visit(registry)
    with registry.run():
        rejection = {"source": "agent_default", "detail": "the tenant's policy denies it"}
        registry.emit("model.resolution_candidate_rejected", "model:large", rejection)
        registry.emit("model.resolved", "model:small", {"source": "agent_fallback"})
        for cost in ("0.25", None):
            with registry.span("model:small") as span:
                span.payload.update(usage={"input_tokens": 10, "output_tokens": 2}, cost=cost)
    row(page, "model:small").first.click()
    expect(details(page)).to_contain_text("Passed over (agent default): the tenant's policy denies it")
    expect(details(page)).to_contain_text("Chosen (agent fallback)")
    expect(page.locator("#totals")).to_contain_text("≥ $0.25")
    expect(page.locator("#totals")).to_contain_text("20 / 4")


def test_markup_shows_as_text(page, visit, desk):
    visit(desk)
    pick(page, "acme")
    page.get_by_label("Thread", exact=True).fill(MARKUP)
    ask(page, MARKUP)
    row(page, "tool:refund").click()
    for place in (page.locator("#result"), details(page), runs(page)):
        expect(place).to_contain_text(MARKUP)
    with desk.run(tenant="acme"), desk.span("graph:flow", {"node": MARKUP}, kind="graph.node"):
        pass
    page.get_by_label("Follow newest").check()
    expect(row(page, f"node:{MARKUP}")).to_be_visible()
    open_view(page, "Components")
    page.get_by_role("table").get_by_role("button", name="agent:support").click()
    expect(page.locator("#component")).to_contain_text(MARKUP)
    expect(page.locator("main img, #injected")).to_have_count(0)


def test_keyboard_alone_runs_an_agent_and_walks_its_tree(page, visit, desk):
    def tab_to(id):
        for _ in range(20):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.id") == id:
                return
        pytest.fail(f"Tab does not reach {id}")

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    visit(desk)
    is_live(page)
    tab_to("tenant")
    press("ArrowDown")
    expect(page.get_by_label("Agent or graph")).to_have_value("agent:support")
    tab_to("input")
    page.keyboard.type("anvils")
    press("Control+Enter")
    expect(row(page, "completed run")).to_be_visible()
    tab_to("tree")
    press("End")
    expect(details(page)).to_contain_text("the bank refused anvils")
    press("ArrowLeft", "ArrowLeft")
    expect(row(page, "agent:support")).to_have_attribute("aria-expanded", "false")
    expect(row(page, "tool:")).to_have_count(0)
    press("ArrowRight", "ArrowRight")
    expect(row(page, "tool:search")).to_have_attribute("aria-selected", "true")


def test_empty_registry_says_so_in_each_pane(page, visit, registry):
    visit(registry)
    for text in ("No runs yet.", "There is no agent or graph", "Pick a run"):
        expect(page.get_by_text(text)).to_be_visible()
    open_view(page, "Components")
    expect(page.get_by_text("No components are registered")).to_be_visible()


def test_token_leaves_the_address_and_decides_what_is_offered(page, visit, desk):
    url = visit(desk, token="wrong")
    expect(page.get_by_role("alert")).to_contain_text("not authorised")
    page.goto(f"{url}#token=reader")
    expect(page.locator("#caller")).to_have_text("acme · u-1")
    assert page.url == url
    page.reload()
    expect(page.get_by_text("Your access does not allow invoking.")).to_be_visible()
    expect(tenant_menu(page)).to_be_hidden()


def test_bad_input_and_a_failed_run_are_explained_without_content(page, visit, registry):
    @registry.graphs.register
    def flow(state: dict) -> None:
        raise ValueError("private words")

    visit(registry, content=False)
    page.get_by_label("Parse as JSON").check()
    ask(page, "{")
    expect(page.get_by_role("alert")).to_contain_text("The input is not JSON.")
    ask(page, "{}")
    expect(page.get_by_role("alert")).to_contain_text("ValueError")
    expect(row(page, "failed graph:flow")).to_be_visible()
    button(page, "Next failure").click()
    expect(details(page).get_by_role("heading", level=2)).to_contain_text("graph:flow")
    expect(details(page)).to_contain_text("Content is withheld")
    assert "private words" not in page.content()


def test_failed_request_can_be_retried(page, visit, registry):
    page.route("**/runs?*", lambda route: route.fulfill(status=503, json={"detail": "the log is away"}))
    visit(registry)
    expect(page.get_by_role("alert")).to_contain_text("the log is away")
    page.unroute("**/runs?*")
    page.evaluate("document.querySelector('#runs-state button')?.click()")  # a refresh may get there first
    expect(page.get_by_text("No runs yet.")).to_be_visible()


def test_broken_stream_resumes_from_its_position_and_tells_of_a_gap(page, visit, registry):
    log, held = MemoryLog(max_events=4), []
    with serving(create_app(Registry(), lambda _: Access.operator(), log=log)) as client:
        with client.stream("GET", "/events/stream") as response:
            head = next(messages(response))["id"]

    def next_stream():
        while not held:
            page.evaluate("0")  # routes are handed over only during a call
        return held.pop()

    page.route("**/events/stream", lambda route: held.append(route))
    visit(registry, log=log)
    expect(page.get_by_text("No runs yet.")).to_be_visible()
    next_stream().fulfill(content_type="text/event-stream", body=f"event: position\r\nid: {head}\r\ndata: {{}}\r\n\r\n")
    again = next_stream()
    assert again.request.headers["last-event-id"] == head
    expect(page.locator("#connection")).to_have_text("Reconnecting…")

    for _ in range(5):
        with registry.run():
            pass
    again.continue_()
    expect(page.locator("#connection")).to_have_text("Live")
    expect(page.get_by_role("alert")).to_contain_text("Some events were lost")
    expect(runs(page)).to_have_count(2)


def test_older_runs_come_in_pages(page, visit, registry):
    visit(registry)
    for number in range(51):
        with registry.run(thread_id=f"thread-{number}"):
            pass
    expect(runs(page).first).to_contain_text("thread-50")
    button(page, "Older").click()
    expect(runs(page)).to_have_count(1)
    page.get_by_role("button", name="Newest").click()
    expect(runs(page).first).to_contain_text("thread-50")


def test_ten_thousand_events_leave_few_elements(page, visit, registry):
    visit(registry)
    with registry.run():
        for number in range(4999):
            with registry.span(f"tool:step_{number}"):
                pass
    expect(page.locator("#totals b").last).to_have_text("10,000")
    page.get_by_role("tree").press("End")
    expect(row(page, "tool:step_4998")).to_be_in_viewport()
    assert page.locator("*").count() < 1000


def test_page_on_another_origin_can_neither_read_nor_invoke(page, servers, registry):
    calls = []
    registry.agents.register("support", lambda question: calls.append(question))
    # The worst case: the browser's requests are all authorised, as by a cookie, and CORS allows everything.
    api = create_app(registry, lambda request: Access.operator())
    generous = CORSMiddleware(api, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"])
    url = servers.enter_context(serving_at(generous))
    other = FastAPI()
    other.get("/")(lambda: HTMLResponse("<title>Another site</title>"))
    attempts = """async (url) => {
        const post = { method: "POST", body: '{"input": "hello"}' };
        const answers = await Promise.all([
            ...["access", "registry/components", "runs", "events/stream"].map((path) => fetch(`${url}/${path}`)),
            fetch(`${url}/agents/support/invoke`, post),
            fetch(`${url}/agents/support/invoke`, { ...post, headers: { "Content-Type": "application/json" } }),
        ]);
        return answers.map((answer) => answer.status);
    }"""

    page.goto(servers.enter_context(serving_at(other)))
    assert page.evaluate(attempts, url) == [403] * 6
    assert not calls

    page.goto(f"{url}/access")
    assert page.evaluate(attempts, url) == [200, 200, 200, 200, 415, 200]
    assert calls == ["hello"]
