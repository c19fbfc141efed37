"""The components and the usage, and every view on small screens and in both themes."""

import pytest
from playwright.sync_api import expect

from agentroster import Registry, Tenant
from tests.web.browsing import MARKUP, ask, button, details, invoke_elsewhere, open_view, pick, row, runs, tenant_menu

# Every visible text that is under 12 px as drawn, or under 4.5 in contrast with what is behind it.
HARD_TO_READ = """() => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const lightness = (colours) => {
        for (const colour of colours) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); }
        const linear = (byte) => (byte <= 10 ? byte / 3294.6 : ((byte / 255 + 0.055) / 1.055) ** 2.4);
        const [red, green, blue] = [...pen.getImageData(0, 0, 1, 1).data].map(linear);
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
    };
    const hasText = (element) => [...element.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
    return [...document.body.querySelectorAll("*")].filter((element) => {
        if (!hasText(element) || !element.checkVisibility()) return false;
        if (element.closest("[aria-disabled=true], :disabled, title")) return false;
        const box = element.closest(".node")?.querySelector("rect");
        const behind = box ? [getComputedStyle(box).fill] : [];
        for (let at = element; at; at = at.parentElement) behind.unshift(getComputedStyle(at).backgroundColor);
        const style = getComputedStyle(element);
        const pair = [lightness(behind), lightness([...behind, style.color])];
        const size = parseFloat(style.fontSize) * (element.getScreenCTM?.().a ?? 1);
        return size < 12 || Math.max(...pair) / Math.min(...pair) < 4.5;
    }).map((element) => element.outerHTML);
}"""
TOO_WIDE = """() => [document.documentElement, ...document.querySelectorAll(".view, .pane, .body, .scroller, #graph")]
    .filter((box) => box.scrollWidth > box.clientWidth).map((box) => box.id || box.className)"""


def component(page, id):
    return page.get_by_role("table").get_by_role("button", name=id, exact=True)


def cells(page, id):
    return page.get_by_role("row", name=id).get_by_role("cell")


def test_all_tenants_is_a_table_of_what_each_owns_inherits_and_is_denied(page, visit, shop):
    visit(shop.registry, "view=components")
    expect(page.get_by_role("columnheader")).to_have_text(["Component", "acme", "globex"])
    expected = {
        "credential:crm_key": ["own", "own"],
        "tool:escalate": ["absent", "own"],
        "tool:refund": ["inherited", "denied"],
        "model:large": ["inherited", "denied"],
        "prompt:tone": ["inherited @1", "inherited @2 pinned"],
    }
    for id, standings in expected.items():
        expect(cells(page, id)).to_have_text(standings)

    pane = page.locator("#component")
    cells(page, "tool:refund").last.click()
    expect(pane.get_by_role("definition").filter(has_text="denied")).to_contain_text("tenant's deny")
    component(page, "prompt:tone").click()
    expect(pane).to_contain_text("The tenant pins it.")
    cells(page, "credential:crm_key").last.click()
    expect(pane).to_contain_text("As globex sees it")
    expect(pane).to_contain_text("supplied by the tenant")
    page.get_by_label("Filter components").fill("denied")
    expect(page.get_by_role("rowheader")).to_have_text(["model:large", "tool:refund"])
    page.get_by_label("Filter components").fill("no such thing")
    expect(page.get_by_text("No component matches.")).to_be_visible()


def test_picking_a_component_highlights_all_that_depends_on_it(page, visit, shop):
    visit(shop.registry, "view=components&tenant=acme")
    page.get_by_role("group", name="Dependencies").get_by_role("button", name="credential:crm_key").press("Enter")
    dependents = ["agent:support", "agent:teller", "store:crm", "tool:lookup", "tool:refund"]
    expect(page.locator("tr[data-dependent=true] th")).to_have_text(dependents)
    expect(page.locator(".node[data-dependent=true] title")).to_have_text(dependents)
    expect(page.get_by_role("group", name="Depends on it").get_by_role("button")).to_have_count(5)


def test_a_component_shows_its_lifetime_and_its_ttl(page, visit, shop):
    visit(shop.registry, "view=components&tenant=acme&component=store:session")
    expect(page.locator("#component")).to_contain_text("LifetimeuserExpiresafter 300 sShared byuser")
    component(page, "store:notes").click()
    expect(page.locator("#component")).to_contain_text("LifetimethreadShared bythread")


def test_a_tenants_own_page_names_nothing_that_it_is_denied(page, visit, shop):
    visit(shop.registry, token="globex")
    ask(page, "Where is it?", "agent:support")
    row(page, "chose small").click()
    expect(details(page)).to_contain_text("Chosen")
    assert "large" not in page.locator("main").text_content()
    open_view(page, "Components")
    component(page, "agent:support").click()
    expect(page.locator("#component")).to_contain_text("Shared by")
    shown = page.locator("main").text_content()
    assert [word for word in ("refund", "large", "denied", "acme") if word in shown] == []


def test_many_tenants_come_a_few_at_a_time_and_their_names_stay_text(page, visit):
    registry = Registry({id: Tenant() for id in (MARKUP, *"abcdefgh")})
    registry.tools.register("find", lambda: None)
    visit(registry, "view=components")
    expect(page.get_by_role("columnheader")).to_have_text(["Component", MARKUP, *"abcdefg"])
    button(page, "Next").click()
    expect(page.get_by_role("columnheader")).to_have_text(["Component", "h"])


def test_usage_shows_days_models_budgets_and_versions(page, visit, shop):
    url = visit(shop.registry, "view=usage")
    shop.spend("0.85", "globex")
    shop.spend("2.5", "acme", user="ada")
    for tenant, agent in (("acme", "support"), ("globex", "support"), ("globex", "teller")):
        invoke_elsewhere(url, agent, "Where is it?", tenant=tenant, user="ada")

    days = page.get_by_role("group", name="Spend by day").get_by_role("img")
    expect(days).to_have_count(30)
    expect(page.locator("#by-day .sum")).to_have_text("$3.35Requests: 6")
    lines = page.get_by_role("table", name="Spend by tenant and model").locator("tbody tr")
    expect(lines).to_contain_text(["acmeno model1", "globexno model1", "acmeshop/large2", "globexshop/small2"])
    expect(page.get_by_role("meter", name="globex, $1.00 a day")).to_have_attribute("aria-valuenow", "85")
    expect(page.locator("#budgets")).to_contain_text("nearly spent")
    versions = page.get_by_role("table", name="Versions of prompt:tone").locator("tbody tr")
    expect(versions).to_contain_text(["110 (0%)", "221 (50%)"])

    page.get_by_label("Period").select_option("7")
    expect(days).to_have_count(7)
    pick(page, "acme")
    page.get_by_label("User").fill("ada")
    page.get_by_label("User").press("Enter")
    expect(page.get_by_role("meter", name="acme · ada, 50,000 tokens a day")).to_be_visible()
    expect(lines).to_have_count(2)


def test_usage_without_a_ledger_says_how_to_get_one(page, visit, registry):
    visit(registry, "view=usage")
    expect(page.locator("#by-day")).to_contain_text("Registry(ledger=")


def test_on_a_phone_what_is_tapped_opens_on_the_screen_and_back_closes_it(page, visit, shop):
    page.set_viewport_size({"width": 390, "height": 800})
    invoke_elsewhere(visit(shop.registry), "support", "Where is it?", tenant="acme", user="ada")
    runs(page).first.click()
    expect(page.locator("#exchange")).to_be_in_viewport(ratio=1)
    row(page, "completed tool:lookup").click()
    expect(details(page).get_by_role("heading", name="tool:lookup")).to_be_in_viewport(ratio=1)
    expect(row(page, "tool:lookup")).to_be_in_viewport()
    page.go_back()
    expect(details(page)).to_be_hidden()
    page.get_by_role("link", name="All runs").click()
    expect(runs(page).first).to_be_in_viewport()

    open_view(page, "Components")
    component(page, "tool:refund").click()
    expect(page.locator("#component").get_by_role("heading", name="tool:refund")).to_be_in_viewport(ratio=1)
    expect(component(page, "tool:refund")).to_be_in_viewport()


@pytest.mark.parametrize("width", [390, 1280])
def test_every_view_fits_and_can_be_read_in_both_themes(page, visit, shop, width):
    def check(landmark):
        expect(landmark).to_be_visible()
        for theme in ("light", "dark"):
            page.emulate_media(color_scheme=theme)
            assert (page.evaluate(HARD_TO_READ), page.evaluate(TOO_WIDE)) == ([], [])

    page.set_viewport_size({"width": width, "height": 800})
    shop.spend("0.85", "globex")
    visit(shop.registry, "tenant=acme&user=ada")
    ask(page, "A refund, please", "agent:support")
    check(button(page, "Approve"))
    page.get_by_role("link", name="Open the run").click()
    row(page, "completed model:large").click()
    check(page.get_by_role("list", name="Conversation"))
    pick(page, "")
    open_view(page, "Components")
    component(page, "credential:crm_key").click()
    check(page.get_by_text("As acme sees it"))
    open_view(page, "Usage")
    expect(page.get_by_role("table")).to_have_count(2)
    check(page.get_by_role("meter").first)


def test_a_large_registry_shows_its_first_components_while_the_others_load(page, visit, registry):
    held = []
    for number in range(400):
        registry.tools.register(f"step_{number:03}", lambda: None)
    page.route("**/registry/table?*after=*", lambda route: held.append(route))
    visit(registry, "view=components")
    expect(component(page, "tool:step_000")).to_be_visible()
    expect(page.get_by_text("The others are loading.")).to_be_visible()
    while not held:
        page.evaluate("0")  # routes are handed over only during a call
    held[0].continue_()
    expect(page.get_by_text("Showing 300 of 400.")).to_be_visible()
    page.get_by_label("Filter components").fill("step_399")
    component(page, "tool:step_399").click()
    expect(page.locator("#graph .node")).to_have_count(1)


def test_tenants_that_a_function_loads_are_offered_from_the_history_or_can_be_named(page, visit):
    registry = Registry(lambda id: Tenant(), max_tenants=1)
    registry.agents.register("whoami", lambda input: registry.config.tenant)
    url = visit(registry)
    for tenant in ("acme", "globex"):
        invoke_elsewhere(url, "whoami", "Hi", tenant=tenant)
    page.reload()
    expect(tenant_menu(page).get_by_role("option")).to_have_text(["All tenants", "acme", "globex", "Another…"])
    page.once("dialog", lambda dialog: dialog.accept("initech"))
    tenant_menu(page).select_option(label="Another…")
    expect(tenant_menu(page)).to_have_value("initech")
    ask(page, "Hi")
    expect(page.locator("#result")).to_have_text("initech")
