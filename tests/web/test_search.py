"""Finding runs over HTTP, and reading one."""

import random
from datetime import UTC, datetime, timedelta

import pytest
from fastapi.testclient import TestClient

from agentroster.events import MemoryLog
from agentroster.web import create_app
from tests.web.servers import as_caller, authorize


def client_of(registry, **options):
    return TestClient(create_app(registry, authorize, **options), headers=as_caller("operator"))


def pages(client, who="operator", **query):
    while True:
        page = client.get("/runs", params=query, headers=as_caller(who)).json()
        yield page
        if page["next"] is None:
            return
        query["before"] = page["next"]


def found(client, who="operator", **query):
    return [run["run_id"] for page in pages(client, who, **query) for run in page["items"]]


def invoke(client, input, who="operator", agent="support", **query):
    answer = client.post(f"/agents/{agent}/invoke", json={"input": input}, params=query, headers=as_caller(who))
    return answer.json()["run_id"]


def test_any_mix_of_filters_finds_what_a_plain_list_would(shared):
    choose, made = random.Random(1), []
    client = client_of(shared, content=True)
    for _ in range(60):
        tenant, user = choose.choice(["acme", "globex"]), choose.choice(["u-1", "u-2"])
        run = {"thread_id": choose.choice(["t1", "t2"]), "tenant": tenant, "user": user}
        about = {"agent": choose.choice(["one", "two"]), "search": choose.choice(["red", "Grün"])}
        with shared.run(**run) as opened, shared.span(f"agent:{about['agent']}@1", {"input": about["search"].upper()}):
            made.insert(0, (opened.config.run_id, run | about))
    for _ in range(40):
        query = dict(choose.sample(sorted(choose.choice(made)[1].items()), choose.randint(0, 3)))
        assert found(client, limit=7, **query) == [id for id, run in made if query.items() <= run.items()]
    own = {"tenant": "acme", "user": "u-1", "search": "red"}
    assert found(client, "reader", search="red") == [id for id, run in made if own.items() <= run.items()]


def test_status_and_time(registry):
    registry.agents.register("support", lambda number: 1 / number)
    with client_of(registry) as client:
        failed, completed = invoke(client, 0), invoke(client, 1)
        started = client.get(f"/runs/{completed}").json()["started"]
        assert (found(client, status="failed"), found(client, status="completed")) == ([failed], [completed])
        assert (found(client, until=started), found(client, since=started)) == ([failed], [completed])
        assert found(client, since=(datetime.now(UTC) + timedelta(days=1)).isoformat()) == []
        bad = ("status=odd", "since=yesterday", "since=2027-01-01T00:00", f"search={'x' * 201}")
        assert {client.get(f"/runs?{query}").status_code for query in bad} == {422}
        assert found(client, agent="<not a name>") == []


def test_a_search_tells_a_caller_nothing_of_anothers_runs(desk):
    with client_of(desk, content=True) as client:
        theirs = invoke(client, "secret", "globex")
        own = invoke(client, "anvils", "acme")
        for query in ({"search": "secret"}, {"search": theirs}, {"before": theirs}):
            assert list(pages(client, "acme", **query)) == [{"items": [], "next": None}]
        event = client.get(f"/runs/{theirs}/events").json()["items"][1]
        for path in (theirs, f"{theirs}/events/{event['id']}/messages", f"{own}/events/{event['id']}/messages"):
            assert client.get(f"/runs/{path}", headers=as_caller("acme")).status_code == 404
        assert found(client, search=event["run"]["run_id"]) == [theirs]  # the id of a run inside it


def test_without_content_there_is_no_text_to_show_or_to_find(desk):
    with client_of(desk) as client:
        run = client.get(f"/runs/{invoke(client, 'anvils', 'acme')}").json()
        assert (run["question"], run["answer"]) == (None, None)
        assert found(client, search="anvils") == found(client, search="str") == []


def test_a_list_has_the_start_of_a_question_and_the_run_has_all_of_it(desk):
    with client_of(desk, content=True) as client:
        run = client.get(f"/runs/{invoke(client, 'x' * 500, 'acme')}").json()
        assert (run["question"], run["answer"]) == ("x" * 500, "Sorry about " + "x" * 500)
        assert client.get("/runs").json()["items"][0]["question"] == "x" * 200


def test_what_has_left_the_log_is_neither_shown_nor_found(registry):
    registry.agents.register("support", lambda input: "done")
    with client_of(registry, content=True, log=MemoryLog(6)) as client:
        old = invoke(client, "anvils")
        assert found(client, search="anvils") == [old]
        invoke(client, "magnets")
        assert (found(client, search="anvils"), client.get(f"/runs/{old}").json()["question"]) == ([], None)


def test_one_request_searches_only_a_stretch_of_a_long_history(registry):
    client = client_of(registry)
    for thread in ("needle", *["hay"] * 1500):
        with registry.run(thread_id=thread):
            pass
    assert [len(page["items"]) for page in pages(client, search="needle")] == [0, 1]
    assert [len(page["items"]) for page in pages(client, thread_id="needle")] == [1]


@pytest.mark.parametrize(
    ("input", "roles"),
    [
        ("Hello", ["user"]),
        ([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}], ["system", "user"]),
        ({"messages": [{"type": "human", "content": "Hello"}]}, ["user"]),
        ({"no": "messages"}, []),
    ],
)
def test_a_models_messages_come_in_one_form(registry, input, roles):
    client = client_of(registry, content=True)
    with registry.run() as run, registry.span("model:main", {"input": input}) as span:
        span.payload["output"] = "Hi"
    path = f"/runs/{run.config.run_id}/events"
    _, asked, answered, _ = (client.get(f"{path}/{e['id']}/messages").json() for e in client.get(path).json()["items"])
    assert [message["role"] for message in asked] == roles
    assert answered[0]["parts"] == [{"type": "text", "content": "Hi"}]
