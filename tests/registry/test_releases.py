import json
import os
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from dependency_injector import providers

from agentroster import (
    Component,
    Components,
    EventFilter,
    ModelResolverPolicy,
    Ref,
    Registry,
    RegistryContainer,
    Release,
    RunConfig,
    Tenant,
)
from agentroster.errors import ComponentNotFound, InvalidDefinition
from agentroster.events import RunTree

IDS = [f"id-{number}" for number in range(200)]
ONE_OF = {
    "tenant": lambda id: {"tenant": id},
    "user": lambda id: {"tenant": "acme", "user": id},
    "thread": lambda id: {"tenant": "acme", "thread_id": id},
}


def released(release, **tenants):
    registry = Registry(lambda id: tenants.get(id) or Tenant())
    for version in "123":
        registry.prompts.register(f"support@{version}", version)
    registry.prompts.register("support", release)
    return registry


def version(registry, **options):
    with registry.run(**options):
        return registry.prompts["support"]


def canaries(registry, by="tenant"):
    return {id for id in IDS if version(registry, **ONE_OF[by](id)) == "2"}


def reasons(config):
    return {choice.id: (choice.reason, choice.layer) for choice in config.versions}


def roll_back(registry, to="1"):
    registry.root.prompts.register("support", Release(to), replace=True)


# Choosing.


def test_the_innermost_release_decides_and_a_versioned_name_passes_it_by():
    registry = released(Release("2"), acme=Tenant(prompts={"support": Release("1")}))
    assert registry.root.prompts["support"] == version(registry, tenant="globex") == "2"
    assert version(registry, tenant="acme") == "1"
    with registry.run(tenant="acme", prompts={"support": Release("3")}):
        assert (registry.prompts["support"], registry.prompts["support@2"]) == ("3", "2")
        assert [each.id.version for each in registry.prompts.list()] == ["1", "2", "3"]
        with registry.override(prompts={"support": Release("2")}):
            assert registry.prompts["support"] == "2"
        with registry.override(prompts={"support": "fake"}):
            assert registry.prompts["support"] == "fake"


@pytest.mark.parametrize("view", ["agents", "graphs", "models", "tools", "stores", "credentials"])
def test_any_kind_takes_a_release(registry, view):
    components = getattr(registry, view)
    components.register("x@1", min)
    components.register("x@2", max)
    with registry.run(**{view: {"x": Release("1")}}):
        assert (components["x"], components.describe("x").id.version) == (min, "1")


def test_a_pin_does_not_get_past_a_tenants_own_component():
    registry = released(Release("1"), acme=Tenant(prompts={"support": "own"}))
    assert version(registry, tenant="acme", prompts={"support": Release("2")}) == "own"


@pytest.mark.parametrize("by", ONE_OF)
@pytest.mark.parametrize("given", [lambda percent: percent, providers.Object], ids=["number", "provider"])
def test_raising_the_percentage_only_adds_to_the_canary(by, given):
    registry, before = released(Release("1")), set()
    for percent in (0, 10, 50, 100):
        registry.prompts.register("support", Release("1", canary="2", percent=given(percent), by=by), replace=True)
        now = canaries(registry, by)
        assert before <= now
        assert abs(len(now) / 2 - percent) <= (10 if 0 < percent < 100 else 0)
        before = now


@pytest.mark.parametrize("by", ONE_OF)
def test_every_layer_and_every_sort_of_run_picks_the_same_ones(by):
    release = Release("1", canary="2", percent=providers.Object(50), by=by)
    expected = canaries(released(release), by)
    plain = released(Release("3"))
    for options in ({"credentials": {"key": "k"}}, {"deny": {"tools": ["x"]}}):
        registry = released(release)
        assert {id for id in IDS if version(registry, **ONE_OF[by](id), **options) == "2"} == expected
    assert {id for id in IDS if version(plain, **ONE_OF[by](id), prompts={"support": release}) == "2"} == expected
    with plain.override(prompts={"support": release}):
        assert canaries(plain, by) == expected
    tenants = {id: Tenant(prompts={"support": release}) for id in [*IDS, "acme"]}
    assert canaries(released(Release("3"), **tenants), by) == expected


WORKER = """
import json, random
from agentroster import Registry, Release, Tenant
registry = Registry(lambda id: Tenant())
registry.prompts.register("support@1", "1"), registry.prompts.register("support@2", "2")
registry.prompts.register("support", Release("1", canary="2", percent=10))
found = []
for number in random.sample(range(10_000), 10_000):
    with registry.run(tenant=f"tenant-{number}"):
        found += [number] if registry.prompts["support"] == "2" else []
print(json.dumps(sorted(found)))
"""


def test_two_workers_agree_on_the_canary_for_ten_thousand_tenants():
    def work(seed):
        env = {**os.environ, "PYTHONHASHSEED": seed}
        return json.loads(subprocess.check_output([sys.executable, "-c", WORKER], env=env))

    with ThreadPoolExecutor() as pool:
        one, other = pool.map(work, "12")
    assert one == other
    assert 900 < len(one) < 1100
    assert one[:5] == [10, 20, 33, 49, 50]  # and so must workers on other releases of the library


def test_the_canaries_of_two_names_are_independent():
    registry = Registry()
    for name in ("alpha", "omega"):
        registry.prompts.register(f"{name}@1", "1")
        registry.prompts.register(f"{name}@2", "2")
        registry.prompts.register(name, Release("1", canary="2", percent=50, by="user"))
    pairs = Counter()
    for user in range(2000):
        with registry.run(user=str(user)):
            pairs[registry.prompts["alpha"], registry.prompts["omega"]] += 1
    assert len(pairs) == 4
    assert all(430 < count < 570 for count in pairs.values())


@pytest.mark.parametrize(("percent", "expected"), [(99.9, "1"), (100, "2")])
def test_a_run_without_the_id_is_in_the_canary_only_when_everyone_is(percent, expected):
    assert version(released(Release("1", canary="2", percent=percent, by="user")), tenant="acme") == expected


def test_each_container_reads_the_percentage_from_its_own_configuration():
    class App(RegistryContainer):
        config = providers.Configuration()
        prompts = Components(
            {"support@1": "1", "support@2": "2", "support": Release("1", canary="2", percent=config.canary)}
        )
        tenants = providers.Object(lambda id: Tenant())

    app, other = App(), App(config={"canary": 100})
    assert (canaries(app.registry()), canaries(other.registry())) == (set(), set(IDS))
    app.config.canary.from_value("50")
    half = canaries(app.registry())
    assert 80 < len(half) < 120
    app.registry().prompts.register("support", Release("1", canary="2", percent=App.config.canary), replace=True)
    assert canaries(app.registry()) == half


@pytest.mark.parametrize("trouble", [ConnectionError("down"), 101, "half", float("nan")])
def test_the_last_good_percentage_stands_while_its_source_fails(trouble, caplog):
    answers = iter([100, trouble, trouble, 0])

    def flag():
        if isinstance(answer := next(answers), Exception):
            raise answer
        return answer

    registry = released(Release("1", canary="2", percent=flag))
    assert [version(registry, tenant="acme") for _ in range(4)] == ["2", "2", "2", "1"]
    assert caplog.text.count("the percent of the release of prompt:support") == 1


@pytest.mark.parametrize("as_number", [False, True])
def test_each_way_to_change_a_setting_counts_at_the_next_run(as_number):
    config, settings = providers.Configuration(), {"canary": "0"}
    config.override(settings)
    registry = released(Release("1", canary="2", percent=config.canary.as_int() if as_number else config.canary))

    def versions():
        return {version(registry, tenant="acme") for _ in range(3)}

    assert versions() == {"1"}
    with config.canary.override("100"):
        assert versions() == {"2"}
    assert versions() == {"1"}
    settings["canary"] = "100"
    config.reset_cache()
    assert versions() == {"2"}
    config.from_dict({"canary": 0})
    assert versions() == {"1"}


def test_a_setting_that_a_function_overrides_is_asked_each_time():
    percent, answers = providers.Configuration(default={"canary": 0}).canary.as_int(), iter([0, 100, 0])
    registry = released(Release("1", canary="2", percent=percent))
    assert version(registry, tenant="acme") == "1"
    percent.override(providers.Callable(next, providers.Object(answers)))
    assert [version(registry, tenant="acme") for _ in range(3)] == ["1", "2", "1"]


def test_the_percentage_sees_nothing_of_the_new_run_itself():
    def percent():
        seen.append((registry.stores.get("whose"), registry.config.tenant))
        return 100

    registry, seen = released(Release("1", canary="2", percent=percent)), []
    registry.stores.register("whose", "the app's")
    for _ in range(3):
        with registry.run(tenant="acme", user="ada", stores={"whose": "the run's"}):
            assert (registry.stores.get("whose"), registry.prompts["support"]) == ("the run's", "2")
    assert seen == [("the app's", "acme")] * 3


def test_a_warm_lookup_by_the_percentage_is_not_given_the_new_runs_config():
    def percent():
        seen.append(registry.stores.get("tags"))
        return 100

    def tags(config: RunConfig):
        return list(config.tags)

    registry, seen = released(Release("1", canary="2", percent=percent)), []
    registry.stores.register_factory("tags", tags)
    for _ in range(3):
        with registry.run(tenant="acme", tags=["private"]):
            assert registry.stores.get("tags") == ["private"]
    assert seen == [[]] * 3


def test_users_keep_their_versions_when_there_are_more_than_can_be_remembered():
    registry, users = released(Release("1", canary="2", percent=50, by="user")), [str(n) for n in range(9000)]
    first, second = ([version(registry, tenant="acme", user=user) for user in users] for _ in range(2))
    assert first == second
    assert 4000 < first.count("2") < 5000


def test_the_percentage_is_asked_for_as_the_tenant_of_the_new_run():
    percent = Ref("store:percent")
    registry = released(Release("1", canary="2", percent=percent), eager=Tenant(stores={"percent": 100}))
    registry.stores.register("percent", 0)
    with registry.run(tenant="eager"):
        assert (registry.prompts["support"], version(registry, tenant="other")) == ("2", "1")


@pytest.mark.parametrize(
    "make",
    [
        lambda: Release(1),
        lambda: Release(""),
        lambda: Release("support@1"),
        lambda: Release("1", canary="2"),
        lambda: Release("1", percent=5),
        lambda: Release("1", canary="1", percent=5),
        lambda: Release("1", canary="2", percent=101),
        lambda: Release("1", canary="2", percent=True),
        lambda: Release("1", by="region"),
        lambda: Registry().prompts.register("support@2", Release("1")),
        lambda: Registry().prompts.register("support", Release("1"), lifetime="app"),
    ],
)
def test_a_release_that_cannot_work_is_refused(make):
    with pytest.raises(InvalidDefinition):
        make()


# Filters.


@pytest.mark.parametrize(
    ("release", "lists", "expected"),
    [
        (Release("1", canary="2", percent=100), {"deny": {"prompts": ["support@2"]}}, "1"),
        (Release("2"), {"deny": {"prompts": ["support@2"]}}, "1"),
        (Release("2"), {"allow": {"prompts": ["support@3"]}}, "3"),
    ],
)
def test_another_version_stands_in_for_one_that_is_filtered_out(release, lists, expected):
    registry = released(release, acme=Tenant(**lists))
    with registry.run(tenant="acme") as run:
        assert run.prompts["support"] == expected
        assert reasons(run.config) == {f"prompt:support@{expected}": ("filtered", "app")}


@pytest.mark.parametrize("denied", ["support", "support@1"])
def test_a_filter_never_brings_in_an_unreleased_version_and_a_pin_does_not_lift_it(denied):
    registry = released(Release("1"), acme=Tenant(deny={"prompts": [denied]}, prompts={"support": Release("1")}))
    with registry.run(tenant="acme") as run:
        assert run.config.versions == ()
        with pytest.raises(ComponentNotFound, match="is not registered"):
            run.prompts.get("support")


def test_a_canary_that_a_model_policy_refuses_leaves_the_stable_model(registry):
    registry.models.register("fast@1", "1", provider="openai")
    registry.models.register("fast@2", "2", provider="mistral")
    registry.models.register("fast", Release("1", canary="2", percent=100))
    with registry.run(model_policy=ModelResolverPolicy(denied_models=["mistral/*"])):
        assert (registry.models["fast"], registry.root.models["fast"]) == ("1", "2")


def test_a_canary_that_is_not_registered_yet_leaves_the_stable_version():
    assert canaries(released(Release("1", canary="9", percent=100))) == set()


def test_a_resolver_is_asked_for_the_version():
    registry = released(Release("9"), acme=Tenant(resolver=lambda id: f"resolved {id.version}"))
    assert version(registry, tenant="acme") == "resolved 9"


def test_a_release_follows_a_rename():
    pin = Release("1", canary="2", percent=100, by="user")
    registry = released(Release("3"), acme=Tenant(prompts={"help": pin}))
    registry.prompts.alias("help", "support", reason="renamed")
    with registry.run(tenant="acme", user="ada"):
        assert registry.prompts["help"] == registry.prompts["support"] == "2"


@pytest.mark.anyio
async def test_a_tenant_cannot_choose_the_version_of_the_apps_middleware():
    def adding(text):
        async def middleware(call, next):
            return await next(call) + text

        return middleware

    registry = Registry({"acme": Tenant(middleware={"guard": Release("1")})})
    registry.tools.register("echo", lambda: "")
    for each in "123":
        registry.middleware.register(f"guard@{each}", adding(each))
    registry.middleware.register("guard", Release("1", canary="2", percent=providers.Object(100)))
    async with registry.run(tenant="acme"):
        assert await registry.tools.invoke("echo") == "2"
        registry.root.middleware.remove("guard@2")
        assert await registry.tools.invoke("echo") == "1"


def test_only_the_released_listener_hears(registry):
    heard = []
    for each in "12":
        listener = Component(lambda event, each=each: heard.append(each), filter=EventFilter(kinds=["my.event"]))
        registry.listeners.register(f"audit@{each}", listener)
    registry.listeners.register("audit", Release("1"))
    registry.emit("my.event")
    assert heard == ["1"]


# Sharing.


@pytest.mark.parametrize("by", ONE_OF)
@pytest.mark.parametrize("is_declared", [True, False], ids=["argument", "lookup"])
def test_all_who_are_on_one_version_share_what_is_built_on_it(by, is_declared):
    registry = released(
        Release("1", canary="2", percent=50, by=by),
        pinned=Tenant(prompts={"support": Release("2")}),
        filtered=Tenant(allow={"prompts": ["support@2"]}),
    )
    built = []

    def build(text=None):
        built.append(text or registry.prompts["support"])
        return built[-1]

    arguments = [Ref("prompt:support")] if is_declared else []
    registry.agents.register("desk", providers.Factory(build, *arguments), lifetime="app")
    for options in [*map(ONE_OF[by], IDS[:40]), {"tenant": "pinned"}, {"tenant": "filtered"}]:
        with registry.run(**options):
            assert registry.agents["desk"] == registry.prompts["support"]
    assert sorted(built) == ["1", "2"]


def test_what_is_built_on_a_version_closes_when_that_is_removed():
    closed = []

    def desk(text):
        yield text
        closed.append(text)

    registry = released(Release("2"))
    registry.agents.register("desk", providers.Factory(desk, Ref("prompt:support")), lifetime="app")
    with registry:
        assert registry.root.agents["desk"] == "2"
        roll_back(registry)
        assert registry.root.agents["desk"] == "1"
        registry.prompts.remove("support@2")
    assert closed == ["2", "1"]


# One run, one version.

RUNS = [{}, {"credentials": {"key": "k"}}, {"deny": {"tools": ["x"]}}]


@pytest.mark.parametrize("options", RUNS)
@pytest.mark.parametrize("by", ONE_OF)
def test_a_run_and_its_children_keep_their_version_through_a_rollback(by, options):
    registry = released(Release("1", canary="2", percent=100, by=by))
    registry.agents.register("desk", providers.Factory(str, Ref("prompt:support")), lifetime="app")
    with registry.run(**ONE_OF[by]("a"), **options) as run:
        assert registry.prompts["support"] == "2"
        for change in (roll_back, lambda registry: registry.root.prompts.remove("support")):
            change(registry)
            run.stores.register("scratch", 1, replace=True)
            assert version(registry, parent=None, tenant="a") != "2"
            assert registry.prompts["support"] == registry.agents["desk"] == "2"
            assert {version(registry, **child) for child in RUNS} == {"2"}
            with registry.override(stores={"scratch": 2}):
                assert registry.prompts["support"] == "2"


def test_a_run_keeps_its_version_when_the_percentage_changes():
    percent = providers.Object(100)
    registry = released(Release("1", canary="2", percent=percent))
    with registry.run(tenant="acme"), percent.override(0):
        assert (version(registry), version(registry, parent=None, tenant="acme")) == ("2", "1")


def test_a_run_keeps_its_version_when_the_first_release_arrives(registry):
    with registry.run():
        registry.root.prompts.register("support@1", "1")
        assert registry.prompts["support"] == "1"
        registry.root.prompts.register("support", Release("1", canary="2", percent=100))
        registry.root.prompts.register("support@2", "2")
        assert (registry.prompts["support"], version(registry, parent=None)) == ("1", "2")


def test_without_a_release_a_new_version_applies_from_the_next_get(registry):
    registry.prompts.register("support@1", "1")
    with registry.run():
        assert registry.prompts["support"] == "1"
        registry.root.prompts.register("support@2", "2")
        assert registry.prompts["support"] == "2"


def test_a_run_whose_version_is_removed_says_so_and_gets_no_other():
    registry = released(Release("2"))
    with registry.run(tenant="acme"):
        assert registry.prompts["support"] == "2"
        roll_back(registry)
        registry.root.prompts.remove("support@2")
        with pytest.raises(ComponentNotFound, match=r'means version "2" .* is gone'):
            registry.prompts.get("support")


@pytest.mark.parametrize("pins", [{}, {"support": Release("2")}])
def test_a_job_keeps_the_versions_of_the_run_that_started_it(pins):
    registry = released(Release("1", canary="2", percent=100, by="user"))
    with registry.run(tenant="acme", user="ada", prompts=pins) as run:
        config = run.config
    text, worker = config.to_json(), released(Release("3"))
    for _ in range(2):
        with worker.run(parent=RunConfig.from_json(text)) as job:
            assert job.prompts["support"] == version(worker) == "2"
            assert job.config.versions == config.versions
            assert version(worker, prompts={"support": Release("1")}) == "1"
            text = job.config.to_json()
    assert worker.resolve("prompt:support", config).id.version == "2"


def test_a_job_whose_version_is_now_denied_gets_no_other():
    registry = released(Release("2"))
    with registry.run(tenant="acme") as run:
        config = run.config
    worker = released(Release("1"), acme=Tenant(deny={"prompts": ["support@2"]}))
    with pytest.raises(ComponentNotFound, match="is gone"):
        version(worker, parent=config)


def test_a_rollback_under_load_mixes_versions_within_no_run():
    registry = released(Release("1"))
    registry.agents.register("desk", providers.Factory(str, Ref("prompt:support")), lifetime="app")
    registry.agents.register("late", providers.Factory(lambda: registry.prompts["support"]), lifetime="tenant")
    releases = [Release("1"), Release("2"), *(Release("1", canary="2", percent=50, by=by) for by in ONE_OF)]
    changed, done = threading.Condition(), threading.Event()

    def keep_changing():
        while not done.is_set():
            for release in releases:
                registry.root.prompts.register("support", release, replace=True)
                with changed:
                    changed.notify_all()

    def request(number):
        with registry.run(tenant=f"t{number % 7}", user=f"u{number}", thread_id="t", **RUNS[number % 3]) as run:
            seen = {registry.prompts["support"], registry.agents["desk"]}
            with changed:
                changed.wait()  # so every run spans a change
            seen |= {version(registry), registry.agents["desk"], registry.agents["late"]}
            job = run.config
        return frozenset({*seen, version(registry, parent=job)})

    with ThreadPoolExecutor(9) as pool:
        changing = pool.submit(keep_changing)
        try:
            outcomes = set(pool.map(request, range(300)))
        finally:
            done.set()
        changing.result()
    assert outcomes <= {frozenset("1"), frozenset("2")}


# Showing it.


def test_explain_the_config_and_the_first_event_give_the_version_and_why():
    registry = released(Release("1", canary="2", percent=100), acme=Tenant(prompts={"support": Release("1")}))
    started = []
    registry.listeners.register("log", started.append, filter=EventFilter(kinds=["run.started"]))
    for tenant, id, reason, why in (
        ("globex", "prompt:support@2", "canary", "it is the canary of the app's release"),
        ("acme", "prompt:support@1", "pinned", "the tenant pins it"),
    ):
        with registry.run(tenant=tenant) as run, registry.run():
            choice = registry.explain("prompt:support").version
            assert (choice.id, choice.reason, choice.why) == (id, reason, why)
            assert run.config.versions == (choice,)
            assert [dict(event.payload) for event in started[-2:]] == [{"versions": {id: reason}}, {}]
            assert f"[{id} {reason}]" in RunTree(started).text()
            assert registry.explain("prompt:support@1").version is None
