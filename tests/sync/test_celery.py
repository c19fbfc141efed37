"""Tasks continue the run that sent them: in eager mode, and in a real prefork worker on Redis."""

import base64
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from celery import chain, chord

from agentroster import Registry, RunConfig
from agentroster.errors import InvalidDefinition, UnknownTenant
from agentroster.integrations.celery import connect
from tests.integrations.redis_server import PATIENCE, running, until
from tests.sync.jobs import Jobs

WAIT = {"timeout": 3 * PATIENCE, "interval": 0.01}
ADA = ["acme", "ada", "chat", False]


@contextmanager
def worker(home, url):
    process = subprocess.Popen(
        [sys.executable, "-m", "tests.sync.jobs"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "APP_HOME": str(home), "APP_REDIS": url, "C_FORCE_ROOT": "1"},
    )
    try:
        yield
    finally:
        process.terminate()
        process.wait()


@contextmanager
def sender(home, url):
    jobs = Jobs(home, url)
    with jobs.registry, jobs.app:
        yield jobs


@pytest.fixture(scope="module")
def with_worker(tmp_path_factory):
    home = tmp_path_factory.mktemp("worker")
    with running(home) as server, worker(home, server.url), sender(home, server.url) as jobs:
        yield jobs


@pytest.fixture
def eager(tmp_path):
    with sender(tmp_path, "memory://") as jobs:
        jobs.app.conf.task_always_eager = True
        yield jobs


@pytest.fixture(params=["eager", "with_worker"])
def jobs(request):
    jobs = request.getfixturevalue(request.param)
    jobs.log.write_text("")
    return jobs


def as_ada(jobs, **options):
    return jobs.registry.run(tenant="acme", user="ada", thread_id="chat", deny={"tools": ["refund"]}, **options)


def test_a_task_continues_the_run_that_sent_it_and_one_sent_outside_gets_none(jobs):
    who, sent = jobs.app.tasks["who"], []
    for _ in range(4):
        with as_ada(jobs):
            sent.append(who.delay())
        sent.append(who.delay())
        with jobs.registry.run(tenant="globex"):
            sent.append(who.delay())
    assert [result.get(**WAIT) for result in sent] == [[ADA], [None], [["globex", None, None, True]]] * 4


def test_it_is_in_the_senders_tree_and_has_the_tenants_key_but_none_of_the_runs_secrets(jobs):
    secrets = {"credentials": {"token": "adas-token-123"}, "configurable": {"dsn": "the-dsn-456"}}
    with as_ada(jobs, **secrets) as root, root.run(metadata={"order": 7, "auth": "is adas-token-123"}) as child:
        result, tree = jobs.app.tasks["look"].delay(), [child.config.run_id, root.config.run_id]
    *seen, metadata = result.get(**WAIT)
    assert seen == [*tree, "acme-key-123", "missing", {}]
    assert metadata["order"] == 7 and "adas-token" not in metadata["auth"]


def test_async_components_work_in_a_task(jobs):
    with as_ada(jobs):
        results = [jobs.app.tasks["use_async_parts"].delay() for _ in range(4)]
    assert all(result.get(**WAIT) for result in results)


def test_an_async_listener_hears_a_task(with_worker):
    with as_ada(with_worker):
        with_worker.app.tasks["report"].delay().get(**WAIT)
    until(lambda: "heard acme" in with_worker.notes())


def test_what_needs_approval_in_the_senders_run_does_in_the_task(jobs):
    with jobs.registry.run(tenant="acme", approve={"tools": ["refund"]}):
        result = jobs.app.tasks["refund"].delay()
    assert result.get(**WAIT) == "needs approval"


def test_every_step_of_a_chain_and_a_chord_continues_it(jobs):
    who = jobs.app.tasks["who"]
    with as_ada(jobs):
        chained, joined = chain(who.s(), who.s(), who.s()).delay(), chord([who.s(), who.s()], who.s()).delay()
    assert chained.get(**WAIT) == [[[ADA], ADA], ADA]
    assert joined.get(**WAIT) == [[[ADA], [ADA]], ADA]


@pytest.mark.parametrize(("then", "committed"), [("return", "return 0"), ("retry", "retry 1")])
def test_only_the_try_that_succeeds_commits(jobs, then, committed):
    with as_ada(jobs):
        result = jobs.app.tasks["write"].delay(then)
    assert result.get(**WAIT) == [ADA]
    assert until(jobs.notes) == [committed]


@pytest.mark.parametrize("then", ["raise", "commit"])
def test_an_error_or_a_failed_commit_fails_the_task_and_its_errback_has_the_run(jobs, then):
    with as_ada(jobs):
        result = jobs.app.tasks["write"].apply_async([then], link_error=jobs.app.tasks["errback"].s())
    result.get(propagate=False, **WAIT)
    assert (result.state, until(jobs.notes)) == ("FAILURE", ["errback of acme"])


def test_a_task_that_replaces_itself_commits(with_worker):
    with as_ada(with_worker):
        result = with_worker.app.tasks["write"].delay("replace")
    assert result.get(**WAIT) == [ADA]
    until(lambda: "replace 0" in with_worker.notes())


def test_autoretry_sees_a_failed_commit(jobs):
    with as_ada(jobs):
        result = jobs.app.tasks["commit_twice"].delay()
    result.get(**WAIT)
    assert jobs.notes() == ["try 1 of ada"]


def test_a_task_passes_on_the_run_that_it_is_in_when_it_sends(with_worker):
    with with_worker.registry.run(tenant="acme"):
        sent = with_worker.app.send_task("send_as", ["bob"])
    assert with_worker.app.AsyncResult(sent.get(**WAIT)).get(**WAIT) == [["acme", "bob", None, True]]


def test_a_plain_call_stays_in_its_callers_run(eager):
    with as_ada(eager, credentials={"token": "adas-token"}):
        assert eager.app.tasks["look"]()[3] == "adas-token"


def test_a_task_whose_tenant_has_gone_fails_without_running(eager):
    stored = RunConfig(tenant="gone").to_json()
    with pytest.raises(UnknownTenant):
        eager.app.tasks["write"].apply(["return"], headers={"agentroster_run": stored}).get()
    assert eager.notes() == []


def test_a_message_holds_no_secret_and_waits_for_a_worker_that_closes_its_instances_when_it_ends(tmp_path):
    secrets = {"credentials": {"token": "adas-token-123"}, "configurable": {"dsn": "the-dsn-456"}}
    with running(tmp_path) as server, sender(tmp_path, server.url) as jobs:
        with as_ada(jobs, tags=["adas-token-123"], metadata={"key": "acme-key-123"}, **secrets):
            result = jobs.app.tasks["use_async_parts"].delay()
        message = json.loads(server.client.lindex("celery", 0))
        text = f"{message} {base64.b64decode(message['body'])}"
        assert not [secret for secret in ("adas-token", "the-dsn", "acme-key") if secret in text]
        assert RunConfig.from_json(message["headers"]["agentroster_run"]).user == "ada"
        with worker(tmp_path, server.url):
            assert result.get(**WAIT)
        assert jobs.notes() == ["closed"] * 2  # in the pool's process that ran the task, and in its parent


def test_a_run_that_cannot_be_stored_is_an_error_for_the_sender(tmp_path):
    with sender(tmp_path, "memory://") as jobs, as_ada(jobs, metadata={"ratio": float("nan")}):
        with pytest.raises(InvalidDefinition, match="not JSON"):
            jobs.app.tasks["who"].delay()


def test_an_app_is_connected_to_one_registry(eager):
    connect(eager.app, eager.registry)
    with pytest.raises(InvalidDefinition, match="another registry"):
        connect(eager.app, Registry())
