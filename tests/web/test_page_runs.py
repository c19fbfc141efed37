"""Finding a run and reading it: the address, the search, and the conversation."""

from datetime import UTC, datetime, timedelta

from playwright.sync_api import expect

from tests.web.browsing import (
    MARKUP,
    details,
    invoke_elsewhere,
    is_live,
    open_view,
    pick,
    row,
    runs,
    tenant_menu,
)

TOKYO = timedelta(hours=9)


def test_a_reload_and_a_link_keep_the_tenant_the_user_the_run_and_the_row(page, visit, desk):
    url = visit(desk)
    for question in ("anvils", "magnets"):
        invoke_elsewhere(url, "support", question, tenant="acme", user="ada")
    pick(page, "acme")
    page.get_by_label("User").fill("ada")
    page.get_by_label("User").press("Enter")
    runs(page).filter(has_text="anvils").click()
    expect(page.locator("#exchange")).to_contain_text("anvils")
    row(page, "tool:refund").click()
    link = page.url

    for arrive in (page.reload, lambda: (page.goto("about:blank"), page.goto(f"{link}&token=operator"))):
        arrive()
        expect(details(page)).to_contain_text("the bank refused anvils")
        expect(tenant_menu(page)).to_have_value("acme")
        expect(page.get_by_label("User")).to_have_value("ada")
        assert page.url == link


def test_back_and_forward_go_through_the_views(page, visit, desk):
    visit(desk)
    pick(page, "globex")
    open_view(page, "Components")
    page.get_by_role("table").get_by_role("button", name="tool:escalate").click()
    open_view(page, "Usage")
    page.reload()
    expect(page.get_by_role("heading", name="Budgets")).to_be_visible()

    page.go_back()
    expect(page.locator("#component")).to_contain_text("Only globex has it.")
    page.go_back()
    expect(page.locator("#component")).to_contain_text("Pick a component")
    page.go_back()
    expect(page.get_by_text("No runs yet.")).to_be_visible()
    page.go_back()
    expect(tenant_menu(page)).to_have_value("")
    page.go_forward()
    expect(tenant_menu(page)).to_have_value("globex")


def test_an_address_with_nonsense_in_it_says_what_is_wrong(page, visit, desk):
    visit(desk, "view=odd&run=gone&span=%00&since=never&days=-1&from=x")
    expect(page.get_by_text("The server does not hold this run")).to_be_visible()
    expect(page.locator("#runs-state")).to_contain_text("since")
    open_view(page, "Usage")
    expect(page.get_by_label("Period")).to_have_value("30")


def test_runs_are_found_by_id_user_thread_agent_text_status_and_time(page, visit, desk):
    desk.agents.register("broken", lambda question: 1 / 0)
    url = visit(desk)
    first = invoke_elsewhere(url, "support", "Dented anvils", "ticket-x", tenant="acme", user="grace")
    invoke_elsewhere(url, "broken", "Weak magnets", "ticket-y", tenant="globex", user="otto")
    search = page.get_by_label("Search runs")

    def finds(*questions):
        expect(runs(page).locator(".question")).to_have_text(list(questions))

    finds("Weak magnets", "Dented anvils")
    expect(runs(page).last).to_contain_text(first[:8])
    expect(runs(page).last).to_contain_text("acme · grace · ticket-x")
    for words, other in ((first, "otto"), ("grace", "broken"), ("ticket-x", "MAGNETS"), ("bank dented", "ticket-y")):
        search.fill(words)
        finds("Dented anvils")
        search.fill(other)
        finds("Weak magnets")
    search.fill("no such words")
    expect(page.get_by_text("No run matches.")).to_be_visible()
    expect(search).to_be_focused()
    search.clear()

    page.get_by_text("Filters").click()
    page.get_by_label("Status").select_option("failed")
    finds("Weak magnets")
    page.reload()
    finds("Weak magnets")
    page.get_by_label("Status").select_option("")
    for field, words, question in (
        ("With agent", "support", "Dented anvils"),
        ("In thread", "ticket-y", "Weak magnets"),
    ):
        page.get_by_label(field).fill(words)
        finds(question)
        page.get_by_label(field).clear()
    in_an_hour = f"{datetime.now(UTC) + TOKYO + timedelta(hours=1):%Y-%m-%dT%H:%M}"
    page.get_by_label("From").fill(in_an_hour)
    expect(page.get_by_text("No run matches.")).to_be_visible()
    page.get_by_label("From").clear()
    page.get_by_label("Until").fill(in_an_hour)
    finds("Weak magnets", "Dented anvils")


def test_a_search_goes_on_through_a_long_history(page, visit, registry):
    visit(registry, "search=needle")
    for thread in ("needle", *["hay"] * 2500):
        with registry.run(thread_id=thread):
            pass
    page.reload()
    expect(runs(page)).to_have_count(1)


def test_a_run_opens_with_its_question_and_answer_and_a_model_with_its_conversation(page, visit, shop):
    url = visit(shop.registry)
    invoke_elsewhere(url, "support", MARKUP, tenant="globex")
    expect(page.locator("#exchange").get_by_role("definition")).to_have_text(
        [MARKUP, "Here is what I found: order 7 is shipped", "prompt:tone@2 (pinned)"]
    )
    expect(row(page, "completed model:small")).to_have_count(2)
    row(page, "completed model:small").last.click()
    expect(page.get_by_role("list", name="Conversation").get_by_role("listitem")).to_contain_text(
        ["Be brief and kind.", MARKUP, "calls lookup", "lookup returnedorder 7 is shipped", "Here is what I found"]
    )
    as_json = details(page).get_by_text("user-prompt").first
    expect(as_json).to_be_hidden()
    details(page).get_by_text("JSON", exact=True).click()
    expect(as_json).to_be_visible()
    expect(page.locator("main img, #injected")).to_have_count(0)


def test_a_refusal_is_in_the_operators_tree(page, visit, shop):
    url = visit(shop.registry)
    is_live(page)
    invoke_elsewhere(url, "teller", "My money, please", tenant="globex")
    expect(row(page, 'denied tool:refund: the tenant\'s deny list has "refund"')).to_be_visible()
