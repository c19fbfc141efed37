"""One request: open a tenant's run, build five "run" objects on one shared client, close.

Run it with `uv run python -m tests.benchmarks.requests`.
"""

import asyncio
import inspect
import itertools
import random
import statistics
import typing
from collections.abc import AsyncIterator, Iterator

import dishka
import wireup
from dependency_injector import providers

from agentroster import Component, Components, Ref, Registry, RegistryContainer, Tenant
from tests.benchmarks.timing import describe_machine, growth, interleaved, ratio, report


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


class Desk:
    def __init__(self, service: Service):
        self.service = service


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


def with_dishka():
    provider = dishka.Provider()
    provider.provide(Client, scope=dishka.Scope.APP)
    provider.provide_all(*PER_REQUEST, scope=dishka.Scope.REQUEST)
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


class Key(str):
    pass


def open_session(client: Client) -> Iterator[Session]:
    yield Session(client)


def keyed_session(client: Client, key: Key) -> Iterator[Session]:
    yield Session(client)


def looking_session(registry: Registry) -> Session:
    return Session(registry.stores.get("client"))


def looking_session_of_dishka(container: dishka.Container) -> Session:
    return Session(container.get(Client))


def looking_client(registry: Registry) -> Client:
    registry.credentials.get("key")
    return Client()


IN_DISHKA = {looking_session: looking_session_of_dishka, looking_client: Client}


async def async_session(client: Client) -> Session:
    return Session(client)


async def async_open_session(client: Client) -> AsyncIterator[Session]:
    yield Session(client)


def random_graph(seed, size, *, keyword_only):
    """Classes that each take up to three earlier ones. The first fifth are shared, and the last takes the rest."""
    rng, names, unused, graph = random.Random(seed), {}, [], {}
    for number in range(size):
        needs = rng.sample(sorted(names), min(number, rng.randint(1, 3)))
        if number == size - 1:
            needs = sorted({*needs, *unused})
        parameters = ", ".join(["self", *["*"] * (keyword_only and bool(needs)), *(f"{n}: {n}" for n in needs)])
        source = f"class C{number}:\n def __init__({parameters}): self.parts = [{', '.join(needs)}]"
        exec(source, scope := dict(names))
        names[f"C{number}"] = cls = scope[f"C{number}"]
        unused = [name for name in unused if name not in needs] + [cls.__name__]
        graph[cls] = "app" if number < size // 5 else "run"
    return graph


def with_teardowns(graph, *, every, is_async=False):
    """The graph, with a generator in place of some of its "run" classes."""

    def generator_of(cls):
        hints = typing.get_type_hints(cls.__init__)
        names = ", ".join(hints)
        exec(f"{'async ' * is_async}def generate({names}): yield cls({names})", scope := {"cls": cls})
        scope["generate"].__annotations__ = {**hints, "return": (AsyncIterator if is_async else Iterator)[cls]}
        return scope["generate"]

    return {
        generator_of(cls) if lifetime == "run" and number % every == 1 else cls: lifetime
        for number, (cls, lifetime) in enumerate(graph.items())
    }


def five(session=Session, client=Client):
    return {client: "app", session: "run", **dict.fromkeys(PER_REQUEST[1:], "run")}


def side_by_side(graph, *, is_async=False, key=False, child=False, deny=None):
    """Requests for the last of `graph`, which maps factories to lifetimes: through dishka, and through agentroster."""
    provider, stores = dishka.Provider(), {}
    provider.from_context(Key, scope=dishka.Scope.REQUEST)
    for factory, lifetime in graph.items():
        hints = typing.get_type_hints(factory.__init__ if isinstance(factory, type) else factory)
        made = hints.pop("return", factory)
        (top,) = typing.get_args(made) or [made]
        scope = dishka.Scope.APP if lifetime == "app" else dishka.Scope.REQUEST
        provider.provide(IN_DISHKA.get(factory, factory), scope=scope, cache=lifetime != "call")
        hints.pop("registry", None)
        refs = {name: Ref("credential:key" if cls is Key else f"store:{cls.__name__}") for name, cls in hints.items()}
        stores[top.__name__.lower()] = Component(providers.Factory(factory, **refs), lifetime=lifetime)
    container = (dishka.make_async_container if is_async else dishka.make_container)(provider)
    registry, name = type(App)("App", (App,), {"stores": Components(stores)})().registry(), top.__name__.lower()

    def theirs(count):
        for _ in range(count):
            with container({Key: "k"}) if key else container() as request:
                if child:
                    with request() as inner:
                        inner.get(top)
                else:
                    request.get(top)

    def ours(count):
        for _ in range(count):
            with registry.run(tenant="acme", credentials={"key": "k"}) if key else registry.run(tenant="acme") as run:
                if child:
                    with run.run() as inner:
                        inner.stores.get(name)
                else:
                    run.stores.get(name)

    def ours_filtered(count):
        for _ in range(count):
            with registry.run(tenant="acme", deny=deny) as run:
                run.stores.get(name)

    async def theirs_async(count):
        for _ in range(count):
            async with container() as request:
                await request.get(top)

    async def ours_async(count):
        for _ in range(count):
            async with registry.run(tenant="acme") as run:
                await run.stores.aget(name)

    return (theirs_async, ours_async) if is_async else (theirs, ours_filtered if deny else ours)


async def one_task(count):
    """The least that an owner task costs: it starts, hands over a value, waits to be stopped, and ends."""

    async def own(opened, stop):
        opened.set_result(None)
        await stop

    loop = asyncio.get_running_loop()
    for _ in range(count):
        opened, stop = loop.create_future(), loop.create_future()
        task = loop.create_task(own(opened, stop))
        await opened
        stop.set_result(None)
        await task


def rows():
    """Each row's title, with its requests through dishka and through agentroster."""
    yield "Five objects", side_by_side(five())
    yield "With a teardown", side_by_side(five(open_session))
    yield "And built on the run's credential", side_by_side(five(keyed_session), key=True)
    yield "With three teardowns", side_by_side(with_teardowns(five(), every=2))
    yield "In a child run", side_by_side(five(), child=True)
    yield "Five objects, async", side_by_side(five(), is_async=True)
    yield "With an async factory", side_by_side(five(async_session), is_async=True)
    yield "With an async generator", side_by_side(five(async_open_session), is_async=True)
    three_async = with_teardowns(five(), every=2, is_async=True)
    yield "With three async generators", side_by_side(three_async, is_async=True)
    one_use = {cls: lifetime for cls, lifetime in five().items() if cls is not Handler} | {Desk: "run"}
    yield "Five, of which one takes the client", side_by_side(one_use)
    yield "With a teardown for each use", side_by_side({**five(open_session), open_session: "call"})
    yield "With a lookup inside a factory", side_by_side(five(looking_session))
    yield "With a lookup inside the client's", side_by_side(five(client=looking_client))
    yield "With a deny list, which dishka lacks", side_by_side(five(), deny={"stores": ["archive"]})
    for seed, size in enumerate((10, 100)):
        graph = random_graph(seed, size, keyword_only=False)
        yield f"A random graph of {size}", side_by_side(graph)
        yield "  with a teardown for every fifth", side_by_side(with_teardowns(graph, every=5))
        yield "  with keyword-only arguments", side_by_side(random_graph(seed, size, keyword_only=True))


CONTENDERS = {"agentroster": with_agentroster, "dishka": with_dishka, "wireup": with_wireup}


def main(rounds=101):
    describe_machine("dependency-injector", "dishka", "wireup")
    made = {name: make() for name, make in CONTENDERS.items()}
    report("A request, sync", interleaved({name: (sync, 500) for name, (sync, _) in made.items()}), "dishka")
    with asyncio.Runner() as runner:
        contenders = {name: (lambda n, fn=fn: runner.run(fn(n)), 500) for name, (_, fn) in made.items()}
        report("A request, async", interleaved(contenders), "dishka")
        print("\nAgainst dishka, in microseconds")
        for title, pair in rows():
            contenders = dict(zip(("dishka", "ours"), pair, strict=True))
            if "generator" in title:
                contenders["task"] = one_task
            if inspect.iscoroutinefunction(pair[0]):
                contenders = {name: lambda n, fn=fn: runner.run(fn(n)) for name, fn in contenders.items()}
            samples = interleaved({name: (fn, 200) for name, fn in contenders.items()}, rounds=rounds)
            figures = "".join(f"{name:>8}{statistics.median(times) * 1e6:>8.2f}" for name, times in samples.items())
            print(f"  {title:<36}{ratio(samples['ours'], samples['dishka']):>6.2f} x{figures}")
    print(f"\nMemory left by 100,000 runs: {growth(made['agentroster'][0], 100_000)} bytes")


if __name__ == "__main__":
    main()
