"""What a person does and looks at on the page."""

import httpx2
from playwright.sync_api import expect

from tests.web.servers import as_caller

MARKUP = "<img src=x onerror=alert(1)><b id=injected>bold</b>"


def tenant_menu(page):
    return page.get_by_label("Tenant", exact=True)


def is_live(page):
    expect(page.locator("#connection")).to_have_text("Live")


def pick(page, tenant):
    tenant_menu(page).select_option(tenant)
    is_live(page)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def open_view(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def draft(page, question, target=None):
    menu = page.get_by_label("Agent or graph")
    if target:
        menu.select_option(target)
    expect(menu).not_to_have_value("")
    page.get_by_label("Input").fill(question)


def ask(page, question, target=None):
    draft(page, question, target)
    button(page, "Run").click()


def result(page):
    return page.get_by_role("region", name="Result")


def row(page, name):
    return page.get_by_role("treeitem", name=name)


def details(page):
    return page.get_by_role("region", name="Details")


def runs(page):
    return page.get_by_role("listbox", name="Runs").get_by_role("option")


def invoke_elsewhere(url, agent, question, thread_id=None, **whom):
    """As another client would. Gives the run's id."""
    body = {"input": question, "thread_id": thread_id}
    with httpx2.Client(headers=as_caller("operator"), trust_env=False, timeout=None) as client:
        return client.post(f"{url}agents/{agent}/invoke", params=whom, json=body).json()["run_id"]
