"""What the page does when its server goes away and comes back, and signing out."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from playwright.sync_api import expect

from agentroster import Registry
from agentroster.web import create_app
from tests.integrations.redis_server import running, until
from tests.web.browsing import ask, button, is_live, result, row, runs
from tests.web.servers import authorize, serving_at


@contextmanager
def process(redis_url, port):
    """Gives the address that it prints, and kills it at the end."""
    command = [sys.executable, Path(__file__).with_name("restarting.py"), redis_url, str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.kill()


def test_across_a_restart_on_redis_the_page_keeps_its_place_and_a_dead_run_is_lost(page, servers, tmp_path):
    redis = servers.enter_context(running(tmp_path))
    with process(redis.url, 0) as address:
        page.goto(address)
        is_live(page)
        ask(page, "anvils")
        expect(result(page)).to_contain_text("Sorry about anvils")
        ask(page, "Take for ever")
        expect(row(page, "running agent:support")).to_be_visible()
        until(lambda: redis.client.keys("agentroster:events:running:*"))
        place = page.url
    port = urlsplit(address).port
    expect(page.locator("#advice")).to_contain_text(f"Start it again at 127.0.0.1:{port}")
    expect(result(page)).to_contain_text("The connection ended before the answer.")

    new_address = servers.enter_context(process(redis.url, port))
    expect(page.get_by_text("It prints a new one each time that it starts.")).to_be_visible()
    page.get_by_label("Token").fill(new_address)
    button(page, "Sign in").click()
    is_live(page)
    expect(row(page, "lost agent:support")).to_be_visible()
    expect(runs(page).get_by_role("img")).to_have_count(2)
    expect(runs(page).first.get_by_role("img", name="lost")).to_be_visible()
    expect(runs(page).last).to_contain_text("anvils")
    assert page.url == place
    page.get_by_text("Filters").click()
    page.get_by_label("Status").select_option("running")
    expect(page.get_by_text("No run matches.")).to_be_visible()
    page.get_by_label("Status").select_option("lost")
    expect(runs(page)).to_have_count(1)


def test_with_the_same_token_it_recovers_by_itself_and_says_that_a_log_in_memory_is_gone(page, servers):
    before = Registry()
    app = create_app(before, authorize)
    with before.run() as run:
        with serving_at(app) as url:
            page.goto(f"{url}/#token=operator&run={run.config.run_id}")
            expect(row(page, "running run")).to_be_visible()
            page.get_by_label("Input").fill("A draft")
        expect(page.locator("#advice")).to_contain_text("The server cannot be reached.")

    servers.enter_context(serving_at(create_app(Registry(), authorize), urlsplit(url).port))
    is_live(page)
    expect(page.get_by_text("The server no longer holds this run.")).to_be_visible()
    expect(row(page, "lost run")).to_be_visible()
    expect(page.get_by_text("No runs yet.")).to_be_visible()
    expect(page.get_by_label("Input")).to_have_value("A draft")


def test_a_new_token_in_the_address_leaves_the_page_where_it_was(page, visit, desk):
    url = visit(desk, "view=components&tenant=globex", token="stale")
    expect(page.get_by_role("heading", name="Sign in again")).to_be_visible()
    page.goto(f"{url}#token=operator")
    expect(page.get_by_role("table")).to_contain_text("tool:escalate")


def test_signing_out_leaves_nothing_even_after_a_reload(page, visit, desk):
    url = visit(desk, "tenant=globex")
    ask(page, "globex-secret")
    expect(runs(page)).to_contain_text("globex-secret")
    button(page, "Sign out").click()
    for _ in range(2):
        expect(page.get_by_role("heading", name="You are signed out")).to_be_visible()
        assert "globex" not in page.content()
        assert (page.url, page.evaluate("sessionStorage.length")) == (url, 0)
        page.reload()
