"""What the page says that things cost, and to whom."""

from playwright.sync_api import expect

from tests.web.browsing import ask, is_live, open_view, row, runs

SLOW_REPORTS = """{
    const send = fetch;
    window.reports = 0;
    window.fetch = async (url, options) => {
        if (String(url).includes("by=day")) await new Promise((resolve) => setTimeout(resolve, 2000, window.reports++));
        return send(url, options);
    };
}"""


def test_a_charge_is_in_the_runs_cost_as_it_is_in_the_ledger(page, visit, shop):
    shop.registry.agents.register("costly", lambda input: shop.registry.usage.charge("1.25"))
    visit(shop.registry, "tenant=acme")
    ask(page, "Hi", "agent:costly")
    expect(row(page, "charged $1.25")).to_be_visible()
    expect(page.locator("#totals")).to_contain_text("Cost$1.25")
    expect(runs(page).first).to_contain_text("$1.25")


def test_the_tree_and_the_list_agree_that_an_estimate_is_not_exact(page, visit, shop):
    shop.registry.agents.register(
        "vague", lambda input: shop.registry.emit("search.paid", payload={"cost": "2", "estimated": True})
    )
    visit(shop.registry, "tenant=acme")
    ask(page, "Hi", "agent:vague")
    expect(runs(page).first).to_contain_text("≥ $2.00")
    expect(page.locator("#totals")).to_contain_text("≥ $2.00")


def test_each_of_a_tenants_callers_is_told_whose_spend_it_sees(page, visit, shop):
    shop.spend("1", "acme", user="u-1")
    shop.spend("2", "acme", user="u-2")
    shop.spend("4", "acme")
    url = visit(shop.registry)
    shown = {"admin": ("all users", "$7.00"), "customer": ("u-1", "$1.00"), "acme": ("no user", "all_users=True")}
    for token, (whose, spend) in shown.items():
        page.goto("about:blank")
        page.goto(f"{url}#token={token}&view=usage")
        expect(page.locator("#caller")).to_have_text(f"acme · {whose}")
        expect(page.locator("#by-day")).to_contain_text(spend)


def test_a_report_that_took_two_seconds_is_not_asked_for_again_for_twenty(page, visit, shop):
    page.clock.install(time=0)
    page.add_init_script(SLOW_REPORTS)
    visit(shop.registry)
    is_live(page)
    page.clock.pause_at(86_400)
    open_view(page, "Usage")
    page.clock.run_for(2000)
    expect(page.locator("#by-day .sum")).to_be_visible()
    shop.spend("1", "acme")
    expect(page.locator("#budgets")).to_contain_text("acme")
    page.clock.run_for(19_000)
    assert page.evaluate("reports") == 1
    page.clock.run_for(12_000)  # by now the view has also looked for other workers' rows
    assert page.evaluate("reports") == 2
