"""Many runs over many tenants, from tasks and threads, while everything that can go wrong does.

Run it with `uv run python -m tests.benchmarks.soak [asyncio|trio] [RUNS] [TENANTS]`.
"""

import gc
import logging
import random
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager

import anyio
from dependency_injector import providers

from agentroster import Component, EventFilter, Ref, Registry, RunConfig, Tenant

TASKS = 16
FAULTS = (
    "cross-tenant reads",
    "cross-user reads",
    "stale keys",
    "expired tokens",
    "not closed",
    "closed twice",
    "used after closing",
    "unpaired spans",
)


class Planned(Exception):
    """A failure that the soak has caused itself."""


class Resource:
    def __init__(self, key):
        self.tenant, _, version = key.partition(":")
        self.version, self.closed = int(version), False
        self.user = self.thread_id = None
        self.expires_at = None


class Soak:
    def __init__(self, tenants):
        self.counts, self.lock, self.random = Counter(), threading.Lock(), random.Random(0)
        self.versions, self.open, self.spans = {f"t{number}": 0 for number in range(tenants)}, set(), set()
        self.ids = list(self.versions)
        self.registry = registry = Registry(
            self.load, max_tenants=max(tenants // 10, 2), max_users=120, max_conversations=280
        )
        self.register_pool()
        registry.stores.register_factory("client", self.client_for(), lifetime="app")
        registry.stores.register("session", providers.Factory(self.session, Ref("store:pool")), lifetime="run")
        token, notes = (
            providers.Factory(self.token, Ref("store:pool")),
            providers.Factory(self.notes, Ref("store:token")),
        )
        registry.stores.register("token", token, lifetime="user", ttl=lambda token: token.ttl)
        registry.stores.register("notes", notes, lifetime="thread")
        registry.tools.register("whose", self.whose)
        spans = EventFilter(kinds=["run.*", "tool.started", "tool.completed", "tool.failed"])
        registry.listeners.register("pairs", self.pair, filter=spans)
        registry.listeners.register("flaky", lambda event: self.may_fail("listeners"), filter=spans)

    def load(self, id):
        return Tenant(credentials={"key": f"{id}:{self.versions[id]}"})

    def count(self, what):
        with self.lock:
            self.counts[what] += 1

    def may_fail(self, what):
        if self.random.random() < 0.005:
            self.count(f"failed {what}")
            raise Planned

    @contextmanager
    def resource(self, key):
        self.may_fail("factories")
        self.open.add(resource := Resource(key))
        self.count("resources")
        try:
            yield resource
        finally:
            if resource.closed:
                self.count("closed twice")
            resource.closed = True
            self.open.discard(resource)
            self.may_fail("teardowns")

    def register_pool(self):
        def pool(key):
            with self.resource(key) as resource:
                yield resource

        source = Component(providers.Factory(pool, Ref("credential:key")), lifetime="app")
        self.registry.root.stores.register("pool", source, replace=True)

    def client_for(self):
        async def client(registry: Registry):
            await anyio.sleep(0)
            with self.resource(registry.credentials["key"]) as resource:
                yield resource

        return client

    def session(self, pool):
        with self.resource(f"{pool.tenant}:{pool.version}") as resource:
            yield resource

    def token(self, pool, config: RunConfig):
        with self.resource(f"{pool.tenant}:{pool.version}") as resource:
            resource.user, resource.ttl = config.user, self.random.choice([0.02, 60])
            yield resource

    async def notes(self, token, config: RunConfig):
        await anyio.sleep(0)
        with self.resource(f"{token.tenant}:{token.version}") as resource:
            resource.user, resource.thread_id = token.user, config.thread_id
            yield resource
            if token.closed:
                self.count("used after closing")

    def get_token(self, run):
        """Its ttl began before anyone was given it, so it has surely ended that long after that."""
        asked_at, token = time.monotonic(), run.stores["token"]
        token.expires_at = token.expires_at or time.monotonic() + token.ttl
        if asked_at > token.expires_at:
            self.count("expired tokens")
        if token.user != run.config.user:
            self.count("cross-user reads")
        return token

    async def converse(self, tenant, version):
        user, thread_id = f"u{self.random.randrange(10)}", str(self.random.randrange(3))
        if self.random.random() < 0.02:
            self.count("sign-outs")
            self.registry.tenants.invalidate(tenant, user=user, thread_id=self.random.choice([None, thread_id]))
        async with self.registry.run(tenant=tenant, user=user, thread_id=self.random.choice(["0", None])) as run:
            async with run.run(thread_id=thread_id) as child:
                notes, token = await child.stores.aget("notes"), self.get_token(child)
                await anyio.sleep(0)
                self.check(tenant, version, notes, token)
                if (notes.user, notes.thread_id) != (user, thread_id):
                    self.count("cross-user reads")

    async def whose(self):
        return await self.registry.stores.aget("client")

    def pair(self, event):
        if event.kind.endswith("started"):
            self.spans.add(event.id)
        elif event.parent in self.spans:
            self.spans.remove(event.parent)
        else:
            self.count("unpaired spans")

    def check(self, tenant, version, *resources):
        for resource in resources:
            found = resource.tenant != tenant, resource.version < version, resource.closed
            for fault, happened in zip(("cross-tenant reads", "stale keys", "used after closing"), found, strict=True):
                if happened:
                    self.count(fault)

    def in_thread(self, tenant, version):
        with self.registry.run(tenant=tenant, user=f"u{self.random.randrange(10)}") as run:
            self.check(tenant, version, run.stores["session"], run.stores["pool"], self.get_token(run))

    async def in_task(self, tenant, version):
        with anyio.CancelScope() as scope:
            async with self.registry.run(tenant=tenant) as run:
                session = await run.stores.aget("session")
                if self.random.random() < 0.02:
                    self.count("cancellations")
                    scope.cancel()
                client = await (run.tools.invoke("whose") if self.random.random() < 0.2 else self.whose())
                await anyio.sleep(0)
                self.check(tenant, version, session, client)

    async def work(self, numbers):
        for number in numbers:
            # Most runs go to a few busy tenants, so that one tenant's runs overlap.
            tenant = self.random.choice(self.ids if number % 7 == 0 else self.ids[:8])
            if number % 101 == 0:
                self.versions[tenant] += 1
                self.registry.tenants.invalidate(tenant)
                self.count("rotations")
            if number % 4999 == 0:
                self.register_pool()
                self.count("replacements")
            self.count("runs")
            try:
                if number % 10 == 0:
                    await anyio.to_thread.run_sync(self.in_thread, tenant, self.versions[tenant])
                elif number % 10 < 4:
                    await self.converse(tenant, self.versions[tenant])
                else:
                    await self.in_task(tenant, self.versions[tenant])
            except* Planned:
                self.count("failed runs")

    async def run(self, runs, stages=5):
        """Returns the counts, and the number of allocated blocks after each stage."""
        blocks = []
        try:
            async with self.registry:
                for stage in range(stages):
                    numbers = iter(range(runs * stage // stages, runs * (stage + 1) // stages))
                    async with anyio.create_task_group() as group:
                        for _ in range(TASKS):
                            group.start_soon(self.work, numbers)
                    gc.collect()
                    blocks.append(sys.getallocatedblocks())
        except* Planned:  # a teardown, as the registry closes
            pass
        self.counts.update({"not closed": len(self.open), "unpaired spans": len(self.spans)})
        return self.counts, blocks


def main(backend="asyncio", runs=200_000, tenants=10_000):
    logging.disable()
    counts, blocks = anyio.run(Soak(int(tenants)).run, int(runs), backend=backend)
    print(backend, {name: count for name, count in counts.items() if name not in FAULTS})
    print({name: counts[name] for name in FAULTS}, "Allocated blocks by stage:", blocks)
    return any(counts[name] for name in FAULTS)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
