"""One request: open a tenant's run, build five "run" objects on one shared client, close.

Run it with `uv run python -m tests.benchmarks.requests`.
"""

import asyncio
import itertools
from collections.abc import Iterator

import dishka
import wireup
from dependency_injector import providers

from agentroster import Component, Components, Ref, RegistryContainer, Tenant
from tests.benchmarks.timing import describe_machine, growth, interleaved, report


class Client:
    pass


class Session:
    def __init__(self, client: Client):
        self.client = client


class Users:
    def __init__(self, session: Session):
        self.session = session


class Orders:
    def __init__(self, session: Session):
        self.session = session


class Service:
    def __init__(self, users: Users, orders: Orders):
        self.users, self.orders = users, orders


class Handler:
    def __init__(self, service: Service, client: Client):
        self.service, self.client = service, client


PER_REQUEST = (Session, Users, Orders, Service, Handler)


def per_run(cls, *needs):
    return Component(providers.Factory(cls, **{name: Ref(f"store:{name}") for name in needs}), lifetime="run")


class App(RegistryContainer):
    stores = Components(
        client=Component(providers.Factory(Client), lifetime="app"),
        session=per_run(Session, "client"),
        users=per_run(Users, "session"),
        orders=per_run(Orders, "session"),
        service=per_run(Service, "users", "orders"),
        handler=per_run(Handler, "service", "client"),
    )
    tenants = providers.Object({name: Tenant(credentials={"key": name}) for name in ("acme", "globex")})


def with_agentroster():
    registry, tenants = App().registry(), itertools.cycle(["acme", "globex"])

    def sync(count):
        for tenant in itertools.islice(tenants, count):
            with registry.run(tenant=tenant) as run:
                handler = run.stores.get("handler")
        return handler

    async def later(count):
        for tenant in itertools.islice(tenants, count):
            async with registry.run(tenant=tenant) as run:
                handler = await run.stores.aget("handler")
        return handler

    return sync, later


def with_dishka(session=Session):
    provider = dishka.Provider()
    provider.provide(Client, scope=dishka.Scope.APP)
    provider.provide_all(session, *PER_REQUEST[1:], scope=dishka.Scope.REQUEST)
    container, async_container = dishka.make_container(provider), dishka.make_async_container(provider)
    return scoped_by(container, async_container)


def with_wireup():
    injectables = [wireup.injectable(Client), *(wireup.injectable(cls, lifetime="scoped") for cls in PER_REQUEST)]
    container = wireup.create_sync_container(injectables=injectables)
    return scoped_by(container.enter_scope, wireup.create_async_container(injectables=injectables).enter_scope)


def scoped_by(enter, async_enter):
    def sync(count):
        for _ in range(count):
            with enter() as scope:
                handler = scope.get(Handler)
        return handler

    async def later(count):
        for _ in range(count):
            async with async_enter() as scope:
                handler = await scope.get(Handler)
        return handler

    return sync, later


def open_session(client: Client) -> Iterator[Session]:
    yield Session(client)


def requests(ref="handler", *, child=False, replace=None, **options):
    registry = App().registry()
    for name, source in (replace or {}).items():
        registry.stores.register(name, source, replace=True)

    def sync(count):
        for _ in range(count):
            with registry.run(tenant="acme", **options) as run:
                if child:
                    with run.run() as inner:
                        inner.stores.get(ref)
                elif ref:
                    run.stores.get(ref)

    return sync


def by_hand(count):
    client = Client()
    for _ in range(count):
        session = Session(client)
        Handler(Service(Users(session), Orders(session)), client)


def variations():
    handler = providers.Factory(Handler, Ref("store:service"), Ref("store:client"))
    token = providers.Factory(lambda token: Session(Client()), Ref("credential:token"))
    on_the_token = {"session": Component(token, lifetime="run")}
    return {
        'the handler has the lifetime "call"': requests(replace={"handler": handler}),
        "in a child run": requests(child=True),
        "the session has a teardown": requests(replace={"session": per_run(open_session, "client")}),
        "the same in dishka": with_dishka(open_session)[0],
        "the run brings a credential": requests(credentials={"token": "t"}),
        "and the session is built on it": requests(credentials={"token": "t"}, replace=on_the_token),
    }


CONTENDERS = {"agentroster": with_agentroster, "dishka": with_dishka, "wireup": with_wireup}


def main():
    describe_machine("dependency-injector", "dishka", "wireup")
    made = {name: make() for name, make in CONTENDERS.items()}
    report("A request, sync", interleaved({name: (sync, 500) for name, (sync, _) in made.items()}), "dishka")
    with asyncio.Runner() as runner:
        contenders = {name: (lambda n, fn=fn: runner.run(fn(n)), 500) for name, (_, fn) in made.items()}
        report("A request, async", interleaved(contenders), "dishka")
    parts = {
        "an empty run": requests(None),
        "and a get of the shared client": requests("client"),
        "the whole request": requests(),
        "the constructors alone": by_hand,
    }
    for title, others in (("Its parts", parts), ("Variations", variations())):
        contenders = {"dishka": made["dishka"][0], **others}
        report(title, interleaved({name: (fn, 200) for name, fn in contenders.items()}), "dishka")
    print(f"\nMemory left by 100,000 runs: {growth(made['agentroster'][0], 100_000)} bytes")


if __name__ == "__main__":
    main()
