"""The lifetimes "user" and "thread"."""

import gc
import threading
import weakref
from types import SimpleNamespace

import anyio
import pytest
from dependency_injector import providers

from agentroster import Component, Ref, Registry, RunConfig, Tenant
from agentroster.errors import InvalidDefinition, ScopeError, TypeMismatch

pytestmark = pytest.mark.anyio


class Thing:
    def __init__(self, *parts):
        self.parts = parts


def load_token(config: RunConfig):
    return f"token-of-{config.tenant}-{config.user}"


def make(**options):
    registry = Registry({"acme": Tenant(), "globex": Tenant()}, **options)
    registry.credentials.register("token", providers.Factory(load_token), lifetime="user")
    registry.stores.register("github", providers.Factory(Thing, Ref("credential:token")), lifetime="app")
    registry.stores.register("notes", providers.Factory(Thing), lifetime="thread")
    return registry


def get(registry, name, tenant="acme", user="ada", thread_id=None):
    with registry.run(tenant=tenant, user=user, thread_id=thread_id, parent=None):
        return registry.stores.get(name)


@pytest.fixture
def desk():
    return make()


def test_what_is_built_on_a_users_token_is_built_once_for_each_user_of_each_tenant(desk):
    people = [("acme", "ada"), ("acme", "bob"), ("globex", "ada")]
    first = [get(desk, "github", *person) for person in people]
    assert [client.parts for client in first] == [(f"token-of-{tenant}-{user}",) for tenant, user in people]
    assert [get(desk, "github", *person, "any thread") for person in people] == first


def test_a_thread_belongs_to_its_tenant_and_user(desk):
    keys = [(tenant, user, id) for tenant in ("acme", "globex") for user in ("ada", "bob", None) for id in "12"]
    first = [get(desk, "notes", *key) for key in keys]
    assert len(set(first)) == len(keys)
    assert [get(desk, "notes", *key) for key in keys] == first


def test_users_need_no_tenant(registry):
    registry.stores.register("cart", providers.Factory(Thing), lifetime="user")
    carts = []
    for user in ("ada", "bob", "ada"):
        with registry.run(user=user):
            carts.append(registry.stores.get("cart"))
    assert carts[0] is carts[2] is not carts[1]


def test_a_child_run_may_name_another_thread_and_what_is_built_on_the_thread_follows(desk):
    desk.stores.register("draft", providers.Factory(Thing, Ref("store:notes")), lifetime="run")
    desk.stores.register("found", providers.Factory(lambda: Thing(desk.stores.get("notes"))), lifetime="run")
    one, two = (get(desk, "notes", thread_id=id) for id in "12")
    desk.stores.register("above", providers.Factory(lambda draft: draft, Ref("store:draft")), lifetime="app")
    for name in ("draft", "found", "above") * 2:
        with desk.run(tenant="acme", user="ada", thread_id="1"):
            with desk.run(thread_id="2"):
                assert desk.stores.get(name).parts == (two,)
            own = desk.stores.get(name)
            assert own.parts == (one,)
            with desk.run():
                assert desk.stores.get(name) is own
            with desk.run(thread_id="2"), desk.run():
                assert desk.stores.get(name).parts == (two,)


def test_a_continued_run_has_the_same_user_and_thread(desk):
    with desk.run(tenant="acme", user="ada", thread_id="1") as run:
        notes, client, text = run.stores.get("notes"), run.stores.get("github"), run.config.to_json()
    with desk.run(parent=RunConfig.from_json(text)) as job:
        assert (job.stores.get("notes"), job.stores.get("github")) == (notes, client)


@pytest.mark.parametrize("nobody", [None, ""])
@pytest.mark.parametrize("is_warm", [False, True])
def test_without_a_user_or_thread_the_error_says_what_to_pass(desk, is_warm, nobody):
    if is_warm:
        get(desk, "github"), get(desk, "notes", thread_id="1"), get(desk, "notes", user=nobody, thread_id="1")
    with pytest.raises(ScopeError, match=r'"token" has the lifetime "user".*run\(user=...\)`\n.*store:github'):
        get(desk, "github", user=nobody, thread_id="1")
    with pytest.raises(ScopeError, match=r'"notes" has the lifetime "thread".*run\(thread_id=...\)'):
        get(desk, "notes", thread_id=nobody)


@pytest.mark.parametrize(
    ("lifetime", "field", "advice"),
    [("tenant", "user", "user"), ("tenant", "thread_id", "thread"), ("user", "thread_id", "thread")],
)
@pytest.mark.parametrize("how", ["parameter", "registry", "dependency"])
def test_a_factory_cannot_read_who_asked_where_its_instance_serves_others_too(desk, lifetime, field, advice, how):
    def by_parameter(config: RunConfig):
        return getattr(config, field, None)

    desk.stores.register("inner", providers.Factory(by_parameter))
    sources = {
        "parameter": providers.Factory(by_parameter),
        "registry": providers.Factory(lambda: getattr(desk.config, field)),
        "dependency": providers.Factory(Thing, Ref("store:inner")),
    }
    desk.stores.register("client", sources[how], lifetime=lifetime)
    with pytest.raises(ScopeError, match=f'config.{field} was read .* Give the component the lifetime "{advice}"'):
        get(desk, "client", thread_id="1")


def test_a_shared_factory_sees_its_own_config_and_nothing_of_the_run(desk):
    def keep(config: RunConfig):
        return config

    for lifetime in ("tenant", "user", "thread"):
        desk.stores.register(lifetime, providers.Factory(keep), lifetime=lifetime)
    with desk.run(tenant="acme", user="ada", thread_id="1", configurable={"pin": "1234"}, tags=["first"]):
        of_tenant, of_user, of_thread = configs = [desk.stores.get(name) for name in ("tenant", "user", "thread")]
    assert (of_tenant.tenant, of_user.user, of_thread.user, of_thread.thread_id) == ("acme", "ada", "ada", "1")
    assert not any(config.configurable or config.tags for config in configs)
    assert all("acme" in repr(config) and config in configs for config in configs)


@pytest.mark.parametrize("how", ["argument", "lookup"])
async def test_each_user_has_one_build_and_waits_for_no_other(shared, how):
    built, may_finish, got = [], anyio.Event(), []

    async def token(config: RunConfig):
        built.append(config.user)
        if config.user == "ada":
            await may_finish.wait()
        return config.user

    async def client():
        thing = Thing(await shared.credentials.aget("token"))
        await anyio.lowlevel.checkpoint()
        return thing

    async def request(user):
        async with shared.run(tenant="acme", user=user):
            got.append(await shared.stores.aget("client"))

    shared.credentials.register("token", providers.Factory(token), lifetime="user")
    source = providers.Factory(client) if how == "lookup" else providers.Factory(Thing, Ref("credential:token"))
    shared.stores.register("client", source, lifetime="app")
    async with anyio.create_task_group() as tasks:
        for user in ["ada"] * 5 + ["bob"] * 5:
            tasks.start_soon(request, user)
        await anyio.wait_all_tasks_blocked()
        assert [each.parts for each in got] == [("bob",)] * 5
        may_finish.set()
    assert sorted(built) == ["ada", "bob"] and len(set(got)) == 2


def test_a_run_that_began_before_its_user_had_anything_finds_what_another_has_built(desk):
    desk.stores.register("finder", providers.Factory(lambda: Thing(desk.credentials.get("token"))), lifetime="app")
    with desk.run(tenant="acme", user="ada") as early:
        built = get(desk, "finder")
        assert early.stores.get("finder") is built


def test_threads_that_race_for_a_new_user_get_one_instance(desk):
    barrier, got = threading.Barrier(8), []

    def work():
        for number in range(50):
            barrier.wait(30)
            got.append((number, get(desk, "notes", user=f"user-{number}", thread_id="1")))

    workers = [threading.Thread(target=work) for _ in range(8)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert len(got) == 400 and len(set(got)) == 50


def test_the_least_recently_used_user_goes_but_not_under_an_open_run(ledger):
    desk = make(max_users=2)
    desk.stores.register("client", providers.Factory(ledger.sync("client")), lifetime="user")
    with desk.run(tenant="acme", user="ada") as open_run:
        of_ada, of_bob = open_run.stores.get("client"), get(desk, "client", user="bob")
        get(desk, "client", user="cyd")
        assert ledger.settle() == []
        with open_run.run() as child:
            assert open_run.stores.get("client") is child.stores.get("client") is of_ada
    assert ledger.settle() == ["client"]
    assert get(desk, "client", user="bob") is of_bob
    assert get(desk, "client", user="ada") is not of_ada
    assert get(desk, "client", user="bob") is of_bob


def test_a_crowd_pushes_out_only_its_own():
    desk = make(max_users=10, max_conversations=10)
    few = [("globex", "ada", "1"), ("globex", "ada", "2"), ("globex", "bob", "1")]
    kept = [get(desk, "notes", *key) for key in few]
    crowd = weakref.WeakSet(get(desk, "notes", "acme", f"user-{number}", "1") for number in range(100))
    gc.collect()
    assert len(crowd) == 7
    assert [get(desk, "notes", *key) for key in few] == kept


def test_one_users_many_threads_push_out_only_their_own():
    desk = make(max_conversations=10)
    of_bob = get(desk, "notes", user="bob", thread_id="1")
    for number in range(100):
        get(desk, "notes", thread_id=str(number))
    assert get(desk, "notes", user="bob", thread_id="1") is of_bob


def test_a_long_run_does_not_hold_the_threads_of_children_that_have_ended(ledger):
    desk = make(max_conversations=2)
    desk.stores.register("log", providers.Factory(ledger.sync("log")), lifetime="thread")
    with desk.run(tenant="acme", user="ada"):
        for number in range(10):
            with desk.run(thread_id=str(number)):
                desk.stores.get("log")
        assert len(ledger.settle()) == 8


def test_a_run_that_builds_nothing_for_its_user_pushes_nobody_out():
    desk = make(max_users=1)
    desk.stores.register("pool", providers.Factory(Thing), lifetime="tenant")
    client = get(desk, "github")
    get(desk, "pool", user="bob", thread_id="1")
    assert get(desk, "github") is client


def test_idle_users_and_threads_are_evicted(monkeypatch, ledger):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr("agentroster._scopes.members.monotonic", lambda: clock.now)
    desk = make(max_idle=100)
    for lifetime in ("user", "thread"):
        desk.stores.register(lifetime, providers.Factory(ledger.sync(lifetime)), lifetime=lifetime)
    get(desk, "thread", thread_id="1"), get(desk, "user", user="bob")
    of_ada = get(desk, "user")
    with desk.run(tenant="acme", user="cyd") as open_run:
        of_cyd = open_run.stores.get("user")
        for clock.now in (60, 120):
            assert get(desk, "user") is of_ada
        assert sorted(ledger.settle()) == ["thread", "user"]
    assert get(desk, "user", user="cyd") is of_cyd


@pytest.mark.parametrize(
    ("id", "who", "gone"),
    [
        ("acme", {"user": "ada"}, ["acme ada 1", "acme ada 2"]),
        ("acme", {"user": "ada", "thread_id": "1"}, ["acme ada 1"]),
        ("acme", {"thread_id": "1"}, ["acme ada 1", "acme bob 1"]),
        (None, {"user": "ada", "thread_id": "1"}, ["acme ada 1", "globex ada 1"]),
        ("acme", {}, ["acme ada 1", "acme ada 2", "acme bob 1"]),
        ("acme", {"user": "nobody"}, []),
    ],
)
def test_invalidating_takes_what_is_named_and_all_inside_it(desk, id, who, gone):
    keys = ["acme ada 1", "acme ada 2", "acme bob 1", "globex ada 1"]
    before = {key: get(desk, "notes", *key.split()) for key in keys}
    desk.tenants.invalidate(id, **who)
    assert [key for key in keys if get(desk, "notes", *key.split()) is not before[key]] == gone


@pytest.mark.parametrize("how", ["invalidate", "close", "tenant first"])
def test_a_thread_closes_before_its_user_and_a_user_before_its_tenant(desk, ledger, how):
    needs = {}
    for lifetime in ("tenant", "user", "thread"):
        desk.stores.register(lifetime, providers.Factory(ledger.sync(lifetime), **needs), lifetime=lifetime)
        needs = {"outer": Ref(f"store:{lifetime}")}
    with desk.run(tenant="acme", user="ada", thread_id="1"):
        desk.stores.get("thread")
        if how == "invalidate":
            desk.tenants.invalidate("acme", user="ada", thread_id="1")
            desk.tenants.invalidate("acme", user="ada")
        if how != "close":
            desk.tenants.invalidate("acme")
        assert ledger.settle() == []
    if how == "close":
        desk.close()
    assert ledger.settle() == ["thread", "user", "tenant"]


def test_a_users_token_is_redacted_in_their_later_runs_and_outside_any_run(desk):
    get(desk, "github")
    events = []
    desk.listeners.register("ear", events.append, content=True)
    with desk.run(tenant="acme", user="ada"):
        desk.emit("app.note", payload={"text": "sent token-of-acme-ada"})
    desk.emit("app.note", payload={"text": "sent token-of-acme-ada"})
    notes = [event.payload["text"] for event in events if event.kind == "app.note"]
    assert len(notes) == 2 and not any("token-of" in note for note in notes)


async def test_a_task_of_a_users_instance_works_for_that_user_and_not_for_the_run(desk):
    seen, go = [], anyio.Event()

    async def poll():
        await go.wait()
        async with desk.run() as run:
            seen.append((run.config.user, run.config.thread_id, run.config.tags, run.stores.get("github")))

    async def poller():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(poll)
            yield Thing()

    desk.stores.register("poller", providers.Factory(poller), lifetime="user")
    async with desk:
        async with desk.run(tenant="acme", user="ada", thread_id="1", tags=["first"]):
            await desk.stores.aget("poller")
        go.set()
        await anyio.wait_all_tasks_blocked()
        assert seen == [("ada", None, (), get(desk, "github"))]


def test_a_fake_keeps_the_lifetime_and_ends_with_its_block(desk):
    real = get(desk, "github")
    with desk.override(credentials={"token": providers.Factory(Thing)}):
        of_ada, of_bob = get(desk, "github"), get(desk, "github", user="bob")
        assert get(desk, "github") is of_ada is not real and of_ada.parts != of_bob.parts
    assert get(desk, "github") is real


def test_explain_names_the_user_and_the_thread(desk):
    with desk.run(tenant="acme"):
        github, notes = desk.explain("store:github"), desk.explain("store:notes")
    assert (github.shared_by, notes.shared_by) == ("user", "thread")
    assert github.why == 'it uses credential:token, which has the lifetime "user"'


def test_bad_values_are_refused(desk):
    with pytest.raises(InvalidDefinition, match="user must be a string, not int"):
        desk.run(tenant="acme", user=7)
    with pytest.raises(TypeMismatch, match="a user's id is a string"):
        desk.tenants.invalidate("acme", user=7)
    with pytest.raises(InvalidDefinition, match="max_users is a whole number"):
        Registry(max_users=0)
    with pytest.raises(InvalidDefinition, match="one object for everyone"):
        desk.stores.register("one", Component(providers.Singleton(Thing), lifetime="user"))
