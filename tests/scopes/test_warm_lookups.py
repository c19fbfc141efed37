"""A lookup that has been made before takes fewer steps. Each test repeats a request, and then surprises it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context

import anyio
import anyio.lowlevel
import pytest
from dependency_injector import providers

from agentroster import Component, Components, EventFilter, Ref, Registry, RegistryContainer, RunConfig, Tenant
from agentroster.errors import ComponentNotFound, DependencyCycle, ScopeClosed, ScopeError, TypeMismatch


class Box:
    def __init__(self, content=None, other=None):
        self.content, self.other = content, other


def warm(registry, name="top", tenant="acme"):
    for _ in range(3):
        with registry.run(tenant=tenant) as run:
            run.stores.get(name)


@pytest.fixture
def chain(shared):
    """Makes top -> middle -> bottom, all "run", on a factory for the bottom."""

    def make(bottom):
        shared.stores.register("bottom", bottom, lifetime="run")
        shared.stores.register("middle", providers.Factory(Box, Ref("store:bottom")), lifetime="run")
        shared.stores.register("top", providers.Factory(Box, other=Ref("store:middle")), lifetime="run")
        warm(shared)

    return make


def test_arguments_arrive_as_declared_and_each_tenant_gets_its_own(shared, chain):
    def bottom(first, /, second, config: RunConfig, *, key):
        return first, second, config.user, key

    chain(providers.Factory(bottom, 1, key=Ref("credential:key"), second=providers.Factory(int, "2")))
    warm(shared, tenant="globex")
    for tenant, key in (("acme", "acme-key-123"), ("globex", "globex-key-456")):
        with shared.run(tenant=tenant, user="u"):
            top = shared.stores["top"]
            assert (top.content, top.other.content) == (None, (1, 2, "u", key))
            assert top.other is shared.stores["middle"]
            with shared.run():
                assert shared.stores["top"] is top


def test_a_lookup_that_a_factory_makes_only_sometimes_is_recorded(shared, chain):
    chain(providers.Factory(lambda: shared.config.user and shared.credentials["key"]))
    with shared.run(tenant="acme", user="u"):
        assert shared.stores["top"].other.content == "acme-key-123"
        with shared.run(credentials={"key": "the child's"}):
            assert shared.stores["top"].other.content == "the child's"


@pytest.mark.parametrize("error", [ZeroDivisionError, ComponentNotFound])
def test_a_failure_has_the_whole_path_and_is_not_cached(shared, chain, error):
    failing = []

    def bottom():
        if failing and failing.pop():
            return 1 / 0 if error is ZeroDivisionError else shared.tools["absent"]
        return "fine"

    chain(providers.Factory(bottom))
    failing.append(True)
    with shared.run(tenant="acme"):
        with pytest.raises(error, match="needed by store:top -> store:middle"):
            shared.stores["top"]
        assert shared.stores["top"].other.content == "fine"


def test_dis_override_and_a_replacement_take_effect(shared, chain):
    shared.stores.register("db", providers.Factory(Box, part := providers.Object("real")), lifetime="app")
    chain(providers.Factory(lambda db: db.content, Ref("store:db")))

    def bottom():
        with shared.run(tenant="acme"):
            return shared.stores["top"].other.content

    with part.override("fake"):
        assert bottom() == "fake"
    warm(shared)
    assert bottom() == "real"
    shared.stores.register("db", Box("new"), replace=True)
    assert bottom() == "new"


def test_racing_threads_still_build_once(shared, chain):
    built, together = [], threading.Barrier(8)
    chain(providers.Factory(lambda: built.append(threading.Event().wait(0.005))))
    built.clear()

    def look(run):
        together.wait()
        return run.stores["top"]

    with shared.run(tenant="acme") as run, ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(look, [run] * 8))) == 1
    assert len(built) == 1


def test_a_warm_lookup_serves_child_runs_threads_refs_and_runs_that_bring_other_kinds(shared, chain):
    chain(providers.Factory(Box))
    with shared.run(tenant="acme", tools={"own": print}) as run, ThreadPoolExecutor(1) as pool:
        with shared.run(credentials={"token": "t"}):
            top = shared.stores.get("top", Box)
        assert top is Ref("store:top")() is pool.submit(run.stores.get, "top").result()


@pytest.mark.parametrize("layer", [{"credentials": {"key": "the run's"}}, {"deny": {"credentials": ["key"]}}])
def test_a_run_that_changes_what_was_found_before_gets_its_own(shared, chain, layer):
    chain(providers.Factory(str, Ref("credential:key")))
    for _ in range(3):
        with shared.run(tenant="acme", **layer), shared.run(tools={"own": print}):
            if "deny" in layer:
                with pytest.raises(ComponentNotFound):
                    shared.stores.get("top")
            else:
                assert shared.stores["top"].other.content == "the run's"
    with shared.run(tenant="acme"):
        assert shared.stores["top"].other.content == "acme-key-123"


def test_a_warm_instance_is_not_given_out_once_the_context_is_lost(shared):
    shared.stores.register_factory("top", Box, lifetime="app")
    for _ in range(3):
        with shared.run():
            shared.stores["top"]
    with pytest.raises(ScopeError, match="outside any run"):
        shared.stores["top"]


def test_registering_in_one_run_leaves_the_tenants_other_runs_alone(shared, chain):
    chain(providers.Factory(str, "the app's"))
    with shared.run(tenant="acme") as run, shared.run():
        run.stores.register("bottom", "the run's")
        assert shared.stores["top"].other.content == "the run's"
    with shared.run(tenant="acme"):
        assert shared.stores["top"].other.content == "the app's"


def test_a_call_component_is_built_for_each_use_and_closes_with_its_dependent(shared, ledger):
    shared.stores.register_factory("part", ledger.sync("part"))
    parts = providers.Factory(ledger.sync("whole"), a=Ref("store:part"), b=Ref("store:part"))
    shared.stores.register("whole", parts, lifetime="run")
    shared.stores.register("top", providers.Factory(Box, Ref("store:whole")))
    warm(shared)
    ledger.closed.clear()
    with shared.run(tenant="acme"):
        with shared.run():
            first = shared.stores["top"]
        second = shared.stores["top"]
        assert first is not second and first.content is second.content
        assert first.content["a"] is not first.content["b"]
        assert ledger.closed == []
    assert ledger.closed == ["whole", "part", "part"]


def test_a_call_component_sees_the_config_of_the_build_above_it(shared):
    def tags(config: RunConfig):
        return config.tags

    shared.stores.register_factory("tags", tags)
    shared.stores.register("kept", providers.Factory(Box, Ref("store:tags")), lifetime="run")
    shared.stores.register("top", providers.Factory(Box, Ref("store:kept"), Ref("store:tags")))
    warm(shared)
    with shared.run(tenant="acme", tags=["root"]), shared.run(tags=["child"]):
        top = shared.stores["top"]
    assert (top.other, top.content.content) == (("root", "child"), ("root",))


def test_a_build_that_ties_itself_to_a_child_run_is_built_once_there_and_stays_there(shared):
    def bottom():
        shared.explain("store:bottom")  # leaves no record, so the instance is shared with no other run
        return Box()

    shared.stores.register_factory("bottom", bottom, lifetime="run")
    shared.stores.register("top", providers.Factory(Box, Ref("store:bottom"), Ref("store:bottom")), lifetime="run")
    warm(shared)
    with shared.run(tenant="acme"):
        with shared.run():
            top = shared.stores["top"]
            assert top.content is top.other and shared.stores["top"] is top
        assert shared.stores["top"].content is not top.content


def test_an_instance_whose_thread_is_still_building_stays_in_the_run_that_asked():
    begun, go_on = threading.Event(), threading.Event()

    def late_key():
        begun.set()
        assert go_on.wait(5)
        return registry.credentials["key"]

    def client():
        if not registry.config.user:
            return None
        key = pool.submit(copy_context().run, app.late)
        assert begun.wait(5)
        return key

    class App(RegistryContainer):
        late = Component(providers.Factory(late_key))  # it has no name, so building it makes no lookup
        tenants = providers.Object({"acme": Tenant(credentials={"key": "the tenant's"})})
        stores = Components(top=Component(providers.Factory(client), lifetime="run"))

    app = App()
    registry = app.registry()
    warm(registry)
    with registry.run(tenant="acme", user="u"), ThreadPoolExecutor(1) as pool:
        with registry.run(credentials={"key": "the child's"}):
            childs = registry.stores["top"]
            go_on.set()
            assert childs.result() == "the child's"
        assert registry.stores["top"].result() == "the tenant's"


def test_a_cycle_that_a_factory_makes_only_sometimes_is_named(shared, chain):
    chain(providers.Factory(lambda: shared.config.user and shared.stores["top"]))
    with shared.run(tenant="acme", user="u"), pytest.raises(DependencyCycle, match="store:top -> store:middle"):
        shared.stores["top"]


def test_a_credential_that_is_built_as_an_argument_is_redacted(shared):
    tokens = (f"token-number-{number}" for number in range(9))
    shared.credentials.register_factory("token", lambda: next(tokens))
    shared.stores.register("top", providers.Factory(Box, Ref("credential:token")), lifetime="run")
    heard = []
    shared.listeners.register("ear", heard.append, filter=EventFilter("note.made"), content=True)
    warm(shared)
    with shared.run(tenant="acme"):
        shared.emit("note.made", payload={"text": f"I hold {shared.stores['top'].content}"})
    assert heard[0].payload["text"].startswith("I hold ") and "token-number" not in heard[0].payload["text"]


async def warm_async(registry):
    for _ in range(3):
        async with registry.run(tenant="acme"):
            await registry.stores.aget("top")


@pytest.mark.anyio
async def test_a_shared_async_instance_serves_aget_only_and_only_until_it_closes(shared, ledger):
    shared.stores.register_factory("client", ledger.later("client"), lifetime="app")
    shared.stores.register("top", providers.Factory(Box, Ref("store:client")), lifetime="run")
    clients = []
    for _ in range(2):
        async with shared:
            await warm_async(shared)
            async with shared.run(tenant="acme"):
                clients.append((await shared.stores.aget("top")).content)
                with pytest.raises(TypeMismatch):
                    shared.stores.get("top")
    assert clients[0] is not clients[1]


@pytest.mark.anyio
@pytest.mark.parametrize("always", [True, False])
async def test_a_function_that_returns_a_coroutine_is_awaited(shared, always):
    calls = []

    async def later():
        await anyio.lowlevel.checkpoint()
        return "awaited"

    def bottom(config: RunConfig):
        calls.append(config.run_id)
        return later() if always or config.user else "at once"

    shared.stores.register_factory("bottom", bottom, lifetime="run")
    shared.stores.register("top", providers.Factory(Box, Ref("store:bottom")), lifetime="run")
    await warm_async(shared)
    assert len(calls) == 3
    async with shared.run(tenant="acme", user="u"):
        assert (await shared.stores.aget("top")).content == "awaited"


@pytest.mark.anyio
async def test_aget_waits_for_a_threads_build_without_blocking_the_loop(shared, chain):
    begun, go_on = threading.Event(), threading.Event()

    def bottom():
        if shared.config.user:
            begun.set()
            assert go_on.wait(5)
        return Box()

    chain(providers.Factory(bottom))

    async def release():
        await anyio.wait_all_tasks_blocked()
        go_on.set()

    async with shared.run(tenant="acme", user="u"), anyio.create_task_group() as group:
        group.start_soon(anyio.to_thread.run_sync, shared.stores.get, "bottom")
        await anyio.to_thread.run_sync(begun.wait)
        group.start_soon(release)
        assert (await shared.stores.aget("top")).other.content is shared.stores["bottom"]


def test_a_warm_lookup_answers_only_for_its_own_registry_and_run(shared, chain, tenants):
    chain(providers.Factory(str, Ref("credential:key")))
    with shared.run(tenant="globex") as globex, shared.run(tenant="acme"):
        assert globex.stores["top"].other.content == "globex-key-456"
        with pytest.raises(ScopeError, match="outside any run"):
            Registry(tenants).stores["top"]
        with pytest.raises(ScopeError, match="no run here"):
            shared.root.stores["top"]


def test_a_run_that_was_ended_from_another_context_gives_way_to_the_one_around_it(shared, chain):
    chain(providers.Factory(Box))
    with shared.run(tenant="acme") as outer:
        (inner := shared.run(tenant="globex")).__enter__()
        Context().run(inner.__exit__, None, None, None)
        assert shared.stores["top"] is outer.stores["top"]


@pytest.mark.parametrize(("name", "kind"), [("top", "registry.lookup_started"), ("old", "registry.alias_resolved")])
def test_events_of_a_lookup_are_not_skipped(shared, chain, name, kind):
    chain(providers.Factory(Box))
    shared.stores.alias("old", "top", reason="renamed")
    heard = []
    shared.events.signal(kind).connect(lambda sender, event: heard.append(event), weak=False)
    for _ in range(4):
        with shared.run(tenant="acme"):
            shared.stores[name]
    assert len(heard) == 4


def test_resetting_singletons_and_changing_the_configuration_take_effect():
    class App(RegistryContainer):
        config = providers.Configuration(default={"url": "first"})
        stores = Components(
            db=Component(providers.Factory(Box, config.url), lifetime="app"),
            top=Component(providers.Factory(Box, Ref("store:db")), lifetime="run"),
        )

    def warm_db():
        found = []
        for _ in range(4):
            with app.registry().run() as run:
                found.append(run.stores["top"].content)
        assert len(set(found)) == 1
        return found[0]

    app = App()
    first = warm_db()
    app.reset_singletons()
    assert warm_db() is not first
    app.config.url.from_value("second")
    assert warm_db().content == "second"


def test_a_child_run_keeps_its_own_instance_when_the_root_gets_another(shared):
    def top():
        if shared.config.user and not built:
            built.append(shared.explain("store:top"))  # ties it to the run that asks
        return Box()

    built = []
    shared.stores.register_factory("top", top, lifetime="run")
    warm(shared)
    with shared.run(tenant="acme", user="u") as root, root.run() as child:
        own = child.stores["top"]
        assert root.stores["top"] is not own
        assert child.stores["top"] is own


@pytest.mark.parametrize("built_first", [True, False])
def test_what_an_argument_looks_up_is_recorded_for_its_dependents(shared, chain, built_first):
    chain(providers.Factory(str, providers.Callable(lambda: shared.credentials["key"])))
    with shared.run(tenant="acme"):
        if built_first:
            shared.stores["bottom"]
        assert shared.stores["top"].other.content == "acme-key-123"
        with shared.run(credentials={"key": "the child's"}):
            assert shared.stores["top"].other.content == "the child's"


def test_a_run_that_ends_during_a_build_gets_nothing(shared, chain):
    chain(providers.Factory(lambda: shared.config.user and Context().run(block.__exit__, None, None, None)))
    block = shared.run(tenant="acme", user="u")
    with pytest.raises(ScopeClosed, match="ended while"):
        copy_context().run(lambda: block.__enter__().stores["top"])


@pytest.mark.anyio
async def test_a_declared_async_dependency_is_awaited_before_the_factory_runs(shared):
    async def client():
        return "client"

    def top():
        calls.append(1)
        return shared.stores["client"]

    calls = []
    shared.stores.register_factory("client", client, lifetime="run")
    shared.stores.register_factory("top", top, lifetime="run", dependencies=["store:client"])
    await warm_async(shared)
    assert len(calls) == 3


@pytest.mark.anyio
async def test_get_refuses_an_instance_that_had_to_be_awaited_this_time(shared, chain):
    async def later():
        return "awaited"

    chain(providers.Factory(lambda: later() if shared.config.user else "at once"))
    async with shared.run(tenant="acme", user="u"):
        await shared.stores.aget("bottom")
        with pytest.raises(TypeMismatch, match="aget"):
            shared.stores["top"]


def test_what_was_built_on_the_tenants_config_does_not_stand_in_for_the_runs(shared):
    shared.stores.register_factory("user", lambda: Box(shared.config.tags), lifetime="app")
    shared.stores.register("kept", providers.Factory(Box, Ref("store:user")), lifetime="tenant")
    for user in ("a", "b", "c", "d"):
        with shared.run(tenant="acme", tags=[user]):
            assert shared.stores["kept"].content.content == ()
            assert shared.stores["user"].content == (user,)


@pytest.mark.parametrize("lifetime", ["run", "call"])
@pytest.mark.parametrize("layer", ["run", "app"])
def test_a_change_that_a_factory_makes_applies_from_the_next_lookup(shared, layer, lifetime):
    def login():
        if shared.config.user and not logins:
            logins.append(shared.config.user)
            (run if layer == "run" else shared.root).credentials.register("token", "ann's", replace=True)

    logins = []
    shared.credentials.register("token", "the app's")
    shared.stores.register_factory("login", login, lifetime=lifetime)
    shared.stores.register(
        "client", providers.Factory(Box, Ref("store:login"), Ref("credential:token")), lifetime="run"
    )
    shared.stores.register("top", providers.Factory(Box, Ref("store:client"), Ref("credential:token")), lifetime="run")
    warm(shared)
    with shared.run(tenant="acme", user="ann") as run:
        first = shared.stores["top"]
        assert first.content.other == first.other == "the app's"
        top = shared.stores["top"]
        assert top.content.other == top.other == "ann's"
        assert shared.stores["top"] is top and logins == ["ann"]
        with shared.run(stores={"login": "the child's"}):
            assert shared.stores["top"].content.content == "the child's"


@pytest.mark.parametrize(
    "first", [Ref("store:made"), providers.Factory(lambda made: made(), Ref("store:made").provider)]
)
def test_losing_a_race_does_not_make_an_earlier_argument_twice(shared, first):
    begun, made = threading.Event(), []

    def make():
        made.append(shared.config.user)
        if made == ["u"]:
            pool.submit(run.stores.get, "slow")
            assert begun.wait(5)

    shared.stores.register_factory("made", make)
    shared.stores.register_factory("slow", lambda: begun.set() or threading.Event().wait(0.02), lifetime="run")
    shared.stores.register("top", providers.Factory(Box, first, Ref("store:slow")), lifetime="run")
    for user in (None, None, None, "u"):
        made.clear()
        begun.clear()
        with shared.run(tenant="acme", user=user) as run, ThreadPoolExecutor(1) as pool:
            shared.stores["top"]
        assert made == [user]
