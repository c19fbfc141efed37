"""The threads that close evicted instances are bounded, and a tenant whose teardowns hang has only its share."""

import threading
import time

from agentroster import Registry, Tenant

PATIENCE = 120


def count_threads():
    return sum(thread.name in ("agentroster-teardown", "agentroster-closer") for thread in threading.enumerate())


class Clients:
    """One for each user. Those of the tenants in `hanging` close only when they `may_close`."""

    def __init__(self, hanging):
        self.registry = Registry(lambda id: Tenant())
        self.registry.stores.register_factory("client", self.client, lifetime="user")
        self.hanging, self.may_close, self.begun, self.closed = hanging, threading.Event(), [], []
        self._threads_before = count_threads()

    def client(self):
        tenant = self.registry.config.tenant
        yield
        self.begun.append(tenant)
        if tenant in self.hanging:
            self.may_close.wait(PATIENCE)
        self.closed.append(tenant)

    def use_and_evict(self, tenant, user="ada"):
        with self.registry.run(tenant=tenant, user=user):
            self.registry.stores.get("client")
        self.registry.tenants.invalidate(tenant, user=user)

    def threads(self):
        return count_threads() - self._threads_before


def test_a_tenants_many_evictions_take_few_threads_and_delay_nobody_else():
    clients = Clients({"acme"})
    with clients.registry:
        for user in range(100):
            clients.use_and_evict("acme", str(user))
        clients.use_and_evict("globex")
        deadline = time.monotonic() + PATIENCE
        while not (clients.closed == ["globex"] and clients.threads() <= 16 and len(clients.begun) == 9):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        clients.may_close.set()
    assert len(clients.closed) == 101


def test_many_tenants_evictions_are_bounded_together_and_delay_no_request():
    tenants = [str(number) for number in range(150)]
    clients = Clients(tenants)
    with clients.registry:
        for tenant in tenants:
            clients.use_and_evict(tenant)
        assert (clients.threads() <= 128, clients.closed) == (True, [])
        clients.may_close.set()
    assert sorted(clients.closed) == sorted(tenants)
