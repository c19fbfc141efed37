"""What each tenant has and has spent, over HTTP: all of it for an operator, and only its own for a tenant."""

from decimal import Decimal

import pytest
from fastapi.testclient import TestClient
from pydantic_ai import Agent

from agentroster import AgentModelPolicy, Registry, Release, Tenant
from agentroster.integrations.pydantic_ai import adapt
from agentroster.limits import Rate
from agentroster.web import create_app
from tests.web.servers import as_caller, authorize
from tests.web.shop import POLICY


@pytest.fixture
def client(shop):
    with TestClient(create_app(shop.registry, authorize, content=True), headers=as_caller("operator")) as client:
        yield client


def items(client, path, who="operator"):
    return client.get(path, headers=as_caller(who)).raise_for_status().json()["items"]


def test_the_table_gives_the_layer_and_the_rule_of_a_denial_and_the_reason_for_a_version(client):
    rows = {row["id"]: row["cells"] for row in items(client, "/registry/table?of=acme&of=globex")}

    def globex(id):
        return tuple(rows[id][1][field] for field in ("standing", "layer", "rule", "version"))

    assert globex("tool:refund") == ("denied", "tenant", "deny", None)
    assert globex("model:large") == ("denied", "tenant", "denied_models", None)
    assert globex("prompt:tone") == ("inherited", "app", "pinned", "2")
    assert [cell["standing"] for cell in rows["tool:escalate"]] == ["absent", "own"]


@pytest.mark.parametrize("who", ["operator", "globex"])
def test_the_table_is_the_same_in_pages(client, who):
    path, paged, after = "/registry/table?of=globex", [], ""
    while after is not None:
        page = client.get(f"{path}&limit=3&after={after}", headers=as_caller(who)).json()
        paged, after = paged + page["items"], page["next"]
    assert paged == items(client, path, who)


def test_lists_follow_a_change(client, shop):
    for path in ("/registry/table?tenant=acme", "/registry/components?tenant=acme&kind=tool"):
        before = len(items(client, path))
        shop.registry.tools.register("new", lambda: None)
        assert len(items(client, path)) == before + 1
        shop.registry.tools.remove("new")
    assert [each["id"] for each in items(client, path)] == ["tool:lookup", "tool:refund"]


def test_a_tenant_that_does_not_load_hides_no_other():
    def load(id):
        if id == "broken":
            raise OSError("a password")
        return Tenant()

    registry = Registry(load)
    registry.tools.register("find", lambda: None)
    with TestClient(create_app(registry, authorize)) as client:
        (row,) = items(client, "/registry/table?of=broken&of=acme")
    assert [cell["standing"] for cell in row["cells"]] == ["unavailable", "inherited"]
    assert "password" not in str(row)


def test_no_route_tells_a_tenant_what_it_is_denied_or_why_it_has_a_version(client, shop):
    def everything(who):
        paths = ["/registry/table", "/registry/components", "/registry/components/agent/support", "/runs"]
        paths += [f"/runs/{id}/events" for id in run_ids]
        return "".join(client.get(path, params={"tenant": "globex"}, headers=as_caller(who)).text for path in paths)

    policy = AgentModelPolicy(default_model="large")
    shop.registry.agents.register("choosy", lambda input: shop.registry.models.resolve(policy))
    posts = (
        client.post(f"/agents/{name}/invoke?tenant=globex", json={"input": "Hi"}) for name in ("support", "choosy")
    )
    run_ids = [answer.json()["run_id"] for answer in posts]
    words = ["refund", "large", "denie", "pinned"]
    assert [word for word in words if word in everything("operator")] == words
    assert [word for word in words if word in everything("globex")] == []
    assert items(client, "/runs?search=large", "globex") == []

    refused = client.post("/agents/teller/invoke", json={"input": "Hi"}, headers=as_caller("globex")).json()["run_id"]
    assert "component_refused" in client.get(f"/runs/{refused}/events").text
    assert "component_refused" not in client.get(f"/runs/{refused}/events", headers=as_caller("globex")).text
    denied, absent = (
        client.get(f"/registry/components/tool/{n}", headers=as_caller("globex")) for n in ("refund", "x")
    )
    assert (denied.status_code, denied.text) == (404, absent.text)


@pytest.mark.parametrize("path", ["/registry/table?of=globex", "/usage/budgets?of=acme&of=globex", "/usage?user=u-2"])
def test_a_tenants_caller_cannot_name_another(client, path):
    assert client.get(path, headers=as_caller("customer")).status_code == 403


def test_each_caller_sees_its_own_spend(client, shop):
    shop.spend("1", "acme", user="u-1")
    shop.spend("2", "acme", user="u-2")
    shop.spend("4", "acme")
    shop.spend("0.1", "globex", user="u-1")

    def costs(who, query=""):
        return [Decimal(line["cost"]) for line in items(client, f"/usage?{query}", who)]

    assert [costs(who) for who in ("customer", "manager", "admin")] == [[1], [2], [7]]
    assert costs("admin", "by=user") == [4, 1, 2]
    assert costs("operator", "by=tenant") == [7, Decimal("0.1")]
    assert costs("operator", "tenant=acme&user=u-2") == [2]
    assert costs("operator", "until=2000-01-01") == []
    assert costs("operator", "since=2000-01-01T00:00:00Z") == [Decimal("7.1")]
    bad = ("by=password", "since=soon", "since=2027-01-01T10:00", "until=9999-12-31T23:59:59-12:00")
    assert {client.get(f"/usage?{query}").status_code for query in bad} == {422}


def test_a_user_sees_their_share_of_a_budget_and_not_the_tenants_total(client, shop):
    shop.spend("2", "acme", user="u-2")
    assert [(each["unit"], each["user"]) for each in items(client, "/usage/budgets", "customer")] == [("tokens", "u-1")]
    total = next(each for each in items(client, "/usage/budgets?of=gone&of=acme") if each["unit"] == "usd")
    assert (Decimal(total["spent"]), Decimal(total["limit"]), total["per"]) == (2, 10, "month")


@pytest.mark.parametrize("path", ["/usage", "/usage/budgets"])
def test_a_caller_without_a_user_is_shown_neither_the_bill_nor_a_part_that_passes_for_it(client, path):
    refused = client.get(path, headers=as_caller("acme"))
    assert (refused.status_code, "all_users=True" in refused.text) == (403, True)


def test_a_tenants_admin_sees_all_of_its_users_and_nothing_of_another_tenant(client, shop):
    def run_as(query):
        return client.post(f"/agents/support/invoke?{query}", json={"input": "Hi"}).json()["run_id"]

    own, foreign = [run_as("tenant=acme&user=u-1"), run_as("tenant=acme")], run_as("tenant=globex&user=u-1")
    assert [run["run_id"] for run in items(client, "/runs", "admin")] == own[::-1]
    assert items(client, f"/runs/{own[0]}/events", "admin")
    assert client.get(f"/runs/{foreign}", headers=as_caller("admin")).status_code == 404
    assert [line["tenant"] for line in items(client, "/usage?by=tenant", "admin")] == ["acme"]
    assert [(each["unit"], each["user"]) for each in items(client, "/usage/budgets", "admin")] == [
        ("usd", None),
        ("tokens", "boss"),
    ]
    for path in ("/usage?tenant=globex", "/usage/budgets?of=globex"):
        assert client.get(path, headers=as_caller("admin")).status_code == 403
    as_another = client.post("/agents/support/invoke?user=u-1", json={"input": "Hi"}, headers=as_caller("admin"))
    assert as_another.status_code == 403


def test_the_warning_of_a_tenants_budget_does_not_tell_a_user_what_the_others_spent(client, shop):
    shop.spend("7.5", "acme", user="u-2")
    shop.registry.agents.register("costly", lambda input: shop.registry.usage.charge("1"))
    run_id = client.post("/agents/costly/invoke", json={"input": "Hi"}, headers=as_caller("customer")).json()["run_id"]

    def warnings(who):
        events = items(client, f"/runs/{run_id}/events", who)
        return [event["payload"]["spent"] for event in events if event["kind"] == "budget.nearly_spent"]

    assert [warnings(who) for who in ("operator", "admin", "customer")] == [["8.5"], ["8.5"], []]


def test_a_tool_that_an_agent_names_in_vain_is_told_only_to_operators(client, shop):
    shop.registry.agents.register("hopeful", adapt(Agent(), tools=["lookup", "ghost"], model_policy=POLICY))
    run_id = client.post("/agents/hopeful/invoke?tenant=globex", json={"input": "Hi"}).json()["run_id"]
    told = ["ghost" in str(items(client, f"/runs/{run_id}/events", who)) for who in ("operator", "globex")]
    assert told == [True, False]


def test_only_an_operator_is_told_which_version_is_the_canary(client, shop):
    for percent in (0, 100):
        shop.registry.prompts.register("tone", Release("1", canary="2", percent=percent, by="tenant"), replace=True)
        client.post("/agents/support/invoke", json={"input": "Hi"}, headers=as_caller("customer"))
    assert [each["canary_runs"] for each in items(client, "/usage/versions")] == [0, 1]
    assert [each["canary_runs"] for each in items(client, "/usage/versions", "admin")] == [None, None]


def test_versions_are_compared_over_the_callers_own_runs(client):
    for who, agent in (("acme", "support"), ("acme", "support"), ("globex", "support"), ("globex", "teller")):
        client.post(f"/agents/{agent}/invoke", json={"input": "Hi"}, headers=as_caller(who))

    def compared(who):
        return [(each["id"], each["runs"], each["failures"]) for each in items(client, "/usage/versions", who)]

    assert compared("operator") == [("prompt:tone@1", 2, 0), ("prompt:tone@2", 2, 1)]
    assert (compared("acme"), compared("customer")) == ([("prompt:tone@1", 2, 0)], [])
    (own,) = items(client, "/usage/versions", "acme")
    assert Decimal(own["cost"]) == sum(Decimal(run["cost"]) for run in items(client, "/runs", "acme")) > 0


def test_a_limit_is_a_429_that_says_when_to_retry():
    registry = Registry({"acme": Tenant(limits=[Rate("1/hour", on="agent:echo")])})
    registry.agents.register("echo", lambda input: input)
    with TestClient(create_app(registry, authorize), headers=as_caller("operator")) as client:
        first, second, streamed = (
            client.post(f"/agents/echo/{route}?tenant=acme", json={"input": 1})
            for route in ("invoke", "invoke", "stream")
        )
        assert client.get("/usage").status_code == 404
    assert (first.status_code, second.status_code) == (200, 429)
    assert 0 < int(second.headers["retry-after"]) == second.json()["retry_after"] <= 3600
    assert "event: error" in streamed.text
    assert "retry_after" in streamed.text
