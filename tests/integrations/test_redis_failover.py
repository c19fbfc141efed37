"""Two real servers behind one name, which moves as a managed service moves it: open connections stay where they are."""

import socket
import socketserver
import threading
from contextlib import suppress

import anyio
import pytest

from agentroster import Registry, Tenant
from agentroster.integrations.redis import RedisLog, share_invalidations
from tests.integrations.redis_server import PASSWORD, PATIENCE, event, fill, ids, running, until

pytestmark = pytest.mark.anyio
CHANNEL = "agentroster:invalidations:0"


@pytest.fixture
def anyio_backend():
    return "asyncio"


def relay(source, target):
    with suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.leads_to.port)) as redis:
            (answers := threading.Thread(target=relay, args=(redis, self.request))).start()
            relay(self.request, redis)
            answers.join()


class Service(socketserver.ThreadingTCPServer):
    """A primary and its replica. New connections to `url` go to `leads_to`."""

    daemon_threads = True

    def __init__(self, old, new):
        super().__init__(("127.0.0.1", 0), Relay)
        self.old, self.new, self.leads_to = old, new, old
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.server_address[1]}"
        follow(new, old)

    def replicate(self):
        """Wait until the replica has all that was written so far."""
        offset = self.old.client.info("replication")["master_repl_offset"]
        until(lambda: self.new.client.info("replication")["slave_repl_offset"] >= offset)

    def promote(self):
        self.new.client.replicaof("NO", "ONE")

    def fail_over(self, old_server):
        self.promote()
        self.leads_to = self.new
        if old_server == "follows":
            follow(self.old, self.new)
        elif old_server == "is cut off":  # a replica whose link is down, as the new primary refuses it
            self.old.client.config_set("masterauth", "wrong")
            self.old.client.replicaof("127.0.0.1", self.new.port)


def follow(replica, primary):
    replica.client.replicaof("127.0.0.1", primary.port)
    until(lambda: replica.client.info("replication")["master_link_status"] == "up")


@pytest.fixture
def service(tmp_path_factory):
    with running(tmp_path_factory.mktemp("old")) as old, running(tmp_path_factory.mktemp("new")) as new:
        with Service(old, new) as service:
            threading.Thread(target=service.serve_forever, args=[0.01]).start()
            yield service
            service.shutdown()


def worker():
    return Registry(tenants=lambda id: Tenant())


def load(registry, *tenants):
    for tenant in tenants:
        with registry.run(tenant=tenant):
            pass


@pytest.mark.parametrize("old_server", ["follows", "is cut off"])
async def test_writing_and_reading_move_to_a_primary_that_has_none_of_the_scripts(service, old_server):
    with RedisLog(service.url) as writer, RedisLog(service.url) as reader:
        await fill(writer, 1)
        cursor = await reader.head()
        service.replicate()
        service.fail_over(old_server)
        service.new.client.script_flush()
        writer.append(event(2))
        page = await reader.read(cursor, wait=PATIENCE)
        assert (ids(page), page.gap, writer.dropped) == (["2"], False, 0)
    assert [each.id for each in service.new.stored()] == ["1", "2"]


async def test_a_reader_that_waits_on_the_demoted_server_is_woken(service):
    def fail_over_and_write():
        until(lambda: service.old.client.pubsub_numsub("agentroster:events:0")[0][1])
        service.replicate()
        service.fail_over("is cut off")
        with RedisLog(service.url) as writer:
            writer.append(event(1))

    with RedisLog(service.url) as reader, anyio.fail_after(PATIENCE):
        cursor = await reader.head()
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.to_thread.run_sync, fail_over_and_write)
            assert ids(await reader.read(cursor, wait=1000)) == ["1"]


@pytest.mark.parametrize("later", [[], ["4"]])
async def test_a_promoted_replica_that_lacks_the_latest_writes_is_a_gap(service, later):
    with RedisLog(service.url) as log:
        await fill(log, 1, tenant="acme")
        service.replicate()
        service.promote()
        await fill(log, 2, 3, tenant="acme")
        cursor = await log.head()
        service.fail_over("is cut off")
        if later:
            await fill(log, *later, tenant="acme")
        page = await log.read(cursor)
        assert (ids(page), page.gap) == (["1", *later], True)
        assert (await log.trimmed()).concerns("acme", cursor, page)


@pytest.mark.parametrize("old_server", ["follows", "is cut off", "stays a primary"])
def test_an_invalidation_reaches_workers_on_either_server(service, old_server, monkeypatch):
    monkeypatch.setattr("agentroster.integrations.redis.client.RECONNECT_AFTER", 1)
    sender, left_behind, newcomer = worker(), worker(), worker()
    with share_invalidations(sender, service.url), share_invalidations(left_behind, service.url):
        load(left_behind, "first")
        sender.tenants.invalidate("first")
        until(lambda: not left_behind.tenants.loaded())
        service.fail_over(old_server)
        with share_invalidations(newcomer, service.url):
            load(left_behind, "acme")
            load(newcomer, "acme", "globex")
            sender.tenants.invalidate("acme")
            until(lambda: newcomer.tenants.loaded() == ["globex"] and not left_behind.tenants.loaded())
            until(lambda: service.new.client.pubsub_numsub(CHANNEL)[0][1] == 3)


def test_while_the_name_leads_to_a_replica_an_invalidation_is_kept_and_no_tenant_is_reloaded(service, caplog):
    sender, hearer = worker(), worker()
    service.leads_to = service.new
    load(sender, "globex")
    with share_invalidations(hearer, service.old.url), share_invalidations(sender, service.url):
        load(hearer, "acme", "globex")
        sender.tenants.invalidate("acme")
        until(lambda: "failed with ReadOnlyError" in caplog.text)
        assert (sender.tenants.loaded(), hearer.tenants.loaded()) == (["globex"], ["acme", "globex"])
        service.leads_to = service.old
        until(lambda: hearer.tenants.loaded() == ["globex"])
