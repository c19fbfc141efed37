import signal

import pytest

from agentroster import Registry, Tenant
from agentroster.integrations.redis import share_invalidations
from tests.integrations.redis_server import PASSWORD, running, threads, until

CHANNEL = "agentroster:invalidations:0"


@pytest.fixture
def server(tmp_path):
    with running(tmp_path) as server:
        yield server


@pytest.fixture
def keys():
    return {"acme": "old", "globex": "old", "initech": "old"}


@pytest.fixture
def one(keys):
    return Registry(tenants=lambda id: Tenant(credentials={"key": keys[id]}))


@pytest.fixture
def two(keys):
    return Registry(tenants=lambda id: Tenant(credentials={"key": keys[id]}))


def key(registry, tenant):
    with registry.run(tenant=tenant):
        return registry.credentials.get("key")


def load(*registries):
    return [key(registry, tenant) for registry in registries for tenant in ("acme", "globex", "initech")]


def test_an_invalidation_reaches_every_worker_and_only_that_tenant(server, keys, one, two):
    with share_invalidations(one, server.url), share_invalidations(two, server.url):
        load(one, two)
        keys["acme"] = "new"
        assert key(two, "acme") == "old"
        one.tenants.invalidate("acme")
        assert key(one, "acme") == "new"
        until(lambda: two.tenants.loaded() == ["globex", "initech"])
        assert key(two, "acme") == "new"
        two.tenants.invalidate("globex")
        until(lambda: one.tenants.loaded() == ["acme", "initech"])  # it has passed over its own message
        one.tenants.invalidate()
        until(lambda: two.tenants.loaded() == [])
    one.tenants.invalidate("acme")
    assert server.client.info("commandstats")["cmdstat_publish"]["calls"] == 3


@pytest.mark.parametrize(("database", "name"), [("/1", "agentroster"), ("", "other")])
def test_another_app_on_the_same_server_is_left_alone(server, one, two, database, name):
    with share_invalidations(two, server.url):
        load(two)
        with share_invalidations(one, server.url + database, name=name):
            one.tenants.invalidate("acme")
        with share_invalidations(one, server.url):
            one.tenants.invalidate("globex")
        until(lambda: "globex" not in two.tenants.loaded())
        assert two.tenants.loaded() == ["acme", "initech"]


def test_a_worker_that_was_cut_off_reloads_all_of_its_tenants(server, keys, one):
    with share_invalidations(one, server.url):
        load(one)
        keys.update(acme="new", globex="new", initech="new")
        server.client.client_kill_filter(_type="pubsub")
        until(lambda: one.tenants.loaded() == [])
        assert load(one) == ["new"] * 3


def test_a_connection_that_falls_silent_counts_as_cut(server, one, caplog):
    with share_invalidations(one, server.url + "?socket_timeout=0.2"):
        until(lambda: server.client.pubsub_numsub(CHANNEL)[0][1])
        load(one)
        server.process.send_signal(signal.SIGSTOP)
        until(lambda: "TimeoutError" in caplog.text)
        server.process.send_signal(signal.SIGCONT)
        until(lambda: one.tenants.loaded() == [])
        assert load(one) == ["old"] * 3


def test_an_invalidation_that_redis_refuses_is_sent_later(server, one, two, caplog):
    with share_invalidations(one, server.url), share_invalidations(two, server.url):
        load(two)
        server.client.execute_command("ACL SETUSER default -publish")
        one.tenants.invalidate("acme")
        until(lambda: "publishing" in caplog.text)
        assert len(two.tenants.loaded()) == 3
        server.client.execute_command("ACL SETUSER default +publish")
        until(lambda: two.tenants.loaded() == ["globex", "initech"])


def test_workers_start_and_serve_while_redis_is_down_and_catch_up_afterwards(server, keys, one, two, caplog):
    server.kill()
    with share_invalidations(one, server.url), share_invalidations(two, server.url):
        load(one, two)
        keys["acme"] = "new"
        one.tenants.invalidate("acme")
        assert (key(one, "acme"), key(two, "acme")) == ("new", "old")
        server.start()
        until(lambda: key(two, "acme") == "new")
    assert server.client.info("commandstats")["cmdstat_publish"]["calls"] == 1
    assert PASSWORD not in caplog.text


def test_leaving_with_unsent_invalidations_is_logged(server, one, caplog):
    server.kill()
    with share_invalidations(one, server.url, close_timeout=0.01):
        one.tenants.invalidate("acme")
    assert "left unsent" in caplog.text
    until(lambda: not threads())


def test_a_message_that_cannot_be_read_reloads_every_tenant(server, one):
    with share_invalidations(one, server.url):
        load(one)
        assert server.client.publish(CHANNEL, b"\xff") == 1
        until(lambda: one.tenants.loaded() == [])


@pytest.mark.parametrize("who", [{"user": "ada"}, {"user": "ada", "thread_id": "1"}])
def test_invalidating_a_user_or_a_thread_reaches_every_worker_and_leaves_the_rest(server, one, two, who):
    def notes(tenant, user):
        with two.run(tenant=tenant, user=user, thread_id="1"):
            return two.stores.get("notes")

    two.stores.register_factory("notes", object, lifetime="thread")
    with share_invalidations(one, server.url), share_invalidations(two, server.url):
        of_ada, *others = notes("acme", "ada"), notes("acme", "bob"), notes("globex", "ada")
        one.tenants.invalidate("acme", **who)
        until(lambda: notes("acme", "ada") is not of_ada)
        assert [notes("acme", "bob"), notes("globex", "ada")] == others
