"""What a user's scope costs: a warm request beside a tenant's, and the memory of many users.

Run it with `uv run python -m tests.benchmarks.users`.
"""

import gc
import itertools
import tracemalloc

from dependency_injector import providers

from agentroster import Component, Ref, Registry, RunConfig, Tenant
from tests.benchmarks.requests import App, Client
from tests.benchmarks.timing import describe_machine, interleaved, report


def requests(lifetime, ttl=None, **who):
    """The five objects of `requests`, on a client with this lifetime."""
    registry = App().registry()
    registry.root.stores.register("client", providers.Factory(Client), lifetime=lifetime, ttl=ttl, replace=True)
    tenants, user, thread_id = itertools.cycle(["acme", "globex"]), who.get("user"), who.get("thread_id")

    def serve(count):
        for tenant in itertools.islice(tenants, count):
            with registry.run(tenant=tenant, user=user, thread_id=thread_id) as run:
                run.stores.get("handler")

    return serve, 100


def token_of(config: RunConfig):
    return f"token of {config.user} at {config.tenant}"


def memory(users=100_000, tenants=1000):
    """Bytes held after each fifth of the users has come once. Each has a token, a client on it, and one thread."""
    registry = Registry({f"t{number}": Tenant() for number in range(tenants)})
    registry.credentials.register("token", providers.Factory(token_of), lifetime="user", ttl=3600)
    registry.stores.register(
        "client", Component(providers.Factory(dict, token=Ref("credential:token")), lifetime="app")
    )
    registry.stores.register("notes", providers.Factory(list), lifetime="thread")
    tracemalloc.start()
    for number in range(users):
        with registry.run(tenant=f"t{number % tenants}", user=f"u{number}", thread_id="1") as run:
            assert run.stores.get("client") == {"token": token_of(run.config)} and run.stores.get("notes") == []
        if (number + 1) % (users // 5) == 0:
            gc.collect()
            yield number + 1, tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()


def main():
    describe_machine("dependency-injector")
    contenders = {
        "tenant": requests("tenant"),
        "user": requests("user", user="ada"),
        "thread": requests("thread", user="ada", thread_id="1"),
        "tenant, with a ttl": requests("tenant", 3600),
        "user, with a ttl": requests("user", 3600, user="ada"),
    }
    report("A warm request, by the lifetime of its client", interleaved(contenders, rounds=501), "tenant")
    print("\nMemory under the default bounds, over 1,000 tenants")
    for users, size in memory():
        print(f"  after {users:>7,} users{size / 1e6:>8.1f} MB")


if __name__ == "__main__":
    main()
