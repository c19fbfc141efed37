"""Many runs over many tenants, from tasks and threads, while everything that can go wrong does.

Run it with `uv run python -m tests.benchmarks.soak [asyncio|trio] [RUNS] [ORDINARY RUNS] [TENANTS]`.
"""

import gc
import logging
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager

import anyio
from dependency_injector import providers

from agentroster import Component, EventFilter, Ref, Registry, RunConfig, Tenant
from agentroster.integrations.sql import Ledger
from tests.benchmarks import soak_chats
from tests.ledger.kit import PATIENCE, PRICED

TASKS = 16
USERS = [f"u{number}" for number in range(10)]
FAULTS = (
    "cross-tenant reads",
    "cross-user reads",
    "stale keys",
    "expired tokens",
    "not closed",
    "closed twice",
    "used after closing",
    "unpaired spans",
    *soak_chats.FAULTS,
)


class Planned(Exception):
    """A failure that the soak has caused itself."""


class Resource:
    def __init__(self, key):
        self.tenant, _, version = key.partition(":")
        self.version, self.closed = int(version), False
        self.user = self.thread_id = None
        self.expires_at = None


def profile(config: RunConfig):
    return config.tenant, config.user


class Soak:
    def __init__(self, tenants, folder):
        self.counts, self.lock, self.random = Counter(), threading.Lock(), random.Random(0)
        self.versions, self.open, self.spans = {f"t{number}": 0 for number in range(tenants)}, set(), set()
        self.ids = list(self.versions)
        self.busy = self.ids[:8]
        ledger = Ledger(f"sqlite:///{folder}/usage.db", timeout=PATIENCE, max_wait=PATIENCE, lease=PATIENCE)
        self.registry = registry = Registry(
            self.load,
            max_tenants=max(tenants // 10, 2),
            max_users=200,
            max_conversations=280,
            ledger=ledger,
            catalog=[PRICED],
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
        registry.stores.register_factory("profile", profile, lifetime="user")
        self.chats = soak_chats.Chats(self)

    def load(self, id):
        return Tenant(credentials={"key": f"{id}:{self.versions[id]}"}, limits=[soak_chats.BUDGET])

    def count(self, what, times=1):
        with self.lock:
            self.counts[what] += times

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
        user, thread_id = self.random.choice(USERS), str(self.random.randrange(3))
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
        with self.registry.run(tenant=tenant, user=self.random.choice(USERS)) as run:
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

    def ordinary(self, count):
        """Requests as most are: a transaction, a user's profile and a released prompt, one after another."""
        for _ in range(count):
            tenant, user = self.random.choice(self.busy), self.random.choice(USERS)
            version = self.versions[tenant]
            try:
                with self.registry.run(tenant=tenant, user=user) as run:
                    self.check(tenant, version, run.stores["session"])
                    if run.stores["profile"] != (tenant, user):
                        self.count("cross-user reads")
                    run.prompts.get("manner")
            except* Planned:
                self.count("failed runs")
        self.count("runs", count)

    async def work(self, numbers, ordinary):
        for number in numbers:
            # Most runs go to a few busy tenants, so that one tenant's runs overlap.
            tenant = self.random.choice(self.ids if number % 7 == 0 else self.busy)
            if number % 101 == 0:
                self.versions[tenant] += 1
                self.registry.tenants.invalidate(tenant)
                self.count("rotations")
            if number % 4999 == 0:
                self.register_pool()
                self.count("replacements")
            if number % 499 == 0:
                self.chats.release()
                self.count("releases")
            self.count("runs")
            try:
                if number % 10 == 0:
                    await anyio.to_thread.run_sync(self.in_thread, tenant, self.versions[tenant])
                elif number % 10 == 1:
                    await self.chats.read_one(tenant, self.versions[tenant])
                elif number % 10 < 5:
                    await self.converse(tenant, self.versions[tenant])
                else:
                    await self.in_task(tenant, self.versions[tenant])
            except* Planned:
                self.count("failed runs")
            self.ordinary(ordinary)

    async def stage(self, numbers, ordinary):
        async with anyio.create_task_group() as group:
            for _ in range(TASKS):
                group.start_soon(self.work, numbers, ordinary)

    async def run(self, runs, ordinary=0, stages=5):
        """Returns the counts, and the number of allocated blocks after each stage.

        Half of each stage's `runs` have listeners. The other half have none, and share the `ordinary` ones among them.
        """
        blocks, half = [], runs // stages // 2
        spans = EventFilter(kinds=["run.*", "tool.started", "tool.completed", "tool.failed"])
        listeners = {"pairs": self.pair, "flaky": lambda event: self.may_fail("listeners")}
        try:
            async with self.registry:
                for start in range(0, 2 * half * stages, 2 * half):
                    for name, listener in listeners.items():
                        self.registry.listeners.register(name, listener, filter=spans)
                    await self.stage(iter(range(start, start + half)), 0)
                    for name in listeners:
                        self.registry.listeners.remove(name)
                    await self.stage(iter(range(start + half, start + 2 * half)), ordinary // (half * stages))
                    gc.collect()
                    blocks.append(sys.getallocatedblocks())
                await self.chats.audit()
        except* Planned:  # a teardown, as the registry closes
            pass
        self.counts.update({"not closed": len(self.open), "unpaired spans": len(self.spans)})
        return self.counts, blocks


def main(backend="asyncio", runs=100_000, ordinary=4_900_000, tenants=10_000):
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        counts, blocks = anyio.run(Soak(int(tenants), folder).run, int(runs), int(ordinary), backend=backend)
    print(backend, {name: count for name, count in counts.items() if name not in FAULTS})
    print({name: counts[name] for name in FAULTS}, "Allocated blocks by stage:", blocks)
    return any(counts[name] for name in FAULTS)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
