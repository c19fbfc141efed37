import json
import subprocess
import sys
from pathlib import Path

import pytest
from dependency_injector import providers
from hypothesis import given, settings
from hypothesis import strategies as st

from agentroster import (
    AgentModelPolicy,
    CatalogEntry,
    Component,
    Components,
    EventFilter,
    ModelHint,
    ModelResolverPolicy,
    Prices,
    Ref,
    Registry,
    RegistryContainer,
    Required,
    ResolvedModel,
    RunConfig,
    Tenant,
)
from agentroster.errors import ComponentNotFound, DuplicateComponent, InvalidDefinition, NoModelAvailable, ScopeError
from agentroster.testing import EventRecorder

SAMPLE = Path(__file__).parents[1] / "samples" / "resolved_model_v1.json"
Policy = ModelResolverPolicy


def record_of(name, **fields):
    return ResolvedModel(name=name, source="hint", requested=name, selected_at="2000-01-01T00:00:00Z", **fields)


def make(app=None, **tenant):
    registry = Registry(tenants={"acme": Tenant(**tenant), "globex": Tenant()}, model_policy=app)
    registry.models.register("big", "the big one", provider="example", model_id="big-1.5", tags=["smart"])
    registry.models.register(
        "small", "the small one", capabilities=["tool_calling"], tags=["cheap"], context_window=100
    )
    registry.models.alias("best", "big", reason="the current favourite")
    return registry


# A second statement of the rules, from the docs and in plain sets, to hold the real one against.

MODELS, ALIASES, LABELS, TAGS = ["m0", "m1", "m2", "m3"], ["a0", "a1"], ["l0", "l1"], ["t0", "t1"]
words = st.sampled_from([*MODELS, *ALIASES, *LABELS, *TAGS, "unknown"])
some = st.lists(words, max_size=3, unique=True)
capabilities = st.lists(st.sampled_from(["vision", "tool_calling"]), unique=True)
scope_policies = st.none() | st.fixed_dictionaries(
    {
        "allowed_models": st.sampled_from([0, 0, 1]).flatmap(
            lambda n: st.lists(words, unique=True) if n else st.none()
        ),
        "denied_models": st.lists(words, max_size=1),
        "default_model": st.none() | words,
        "fallback_order": some,
        "labels": st.dictionaries(st.sampled_from(LABELS), st.lists(st.sampled_from(MODELS + ALIASES), unique=True)),
    }
)
model_options = st.fixed_dictionaries(
    {
        "capabilities": capabilities,
        "tags": st.lists(st.sampled_from(TAGS), unique=True),
        "context_window": st.sampled_from([None, 10, 1000]),
    }
)
agent_policies = st.fixed_dictionaries(
    {
        "default_model": st.none() | words,
        "fallback_models": some,
        "hints": st.lists(st.builds(ModelHint, words, st.integers(0, 2)), max_size=3),
        "required_capabilities": st.lists(st.sampled_from(["vision", "tool_calling"]), max_size=1),
        "reuse_resolved_model": st.booleans(),
        "inherit_parent_model": st.booleans(),
    }
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    models=st.fixed_dictionaries(dict.fromkeys(MODELS, model_options)),
    aliases=st.fixed_dictionaries(dict.fromkeys(ALIASES, st.sampled_from(MODELS))),
    levels=st.tuples(*[scope_policies] * 5),
    agent=agent_policies,
    override=st.none() | words,
    previous=st.none() | st.sampled_from([*MODELS, "unknown"]),
    parent=st.none() | st.tuples(st.sampled_from(MODELS), st.booleans()),
    size=st.sampled_from([None, None, 100]),
)
def test_the_first_candidate_that_passes_the_gate_wins(
    models, aliases, levels, agent, override, previous, parent, size
):
    def meaning(word, policies):
        labels = {label: names for policy in policies for label, names in policy["labels"].items()}
        tagged = [name for name in MODELS if word in models[name]["tags"]]
        return [aliases.get(name, name) for name in labels.get(word) or tagged or [word]]

    def reason(name):
        if name not in models:
            return "not_registered"
        for depth, policy in enumerate(scopes, 1):
            if any(name in meaning(word, scopes[:depth]) for word in policy["denied_models"]):
                return "denied"
            allowed = policy["allowed_models"]
            if allowed is not None and not any(name in meaning(word, scopes[:depth]) for word in allowed):
                return "not_allowed"
        if not set(agent["required_capabilities"]) <= set(models[name]["capabilities"]):
            return "missing_capability"
        return size and {None: "context_unknown", 10: "context_too_small", 1000: None}[models[name]["context_window"]]

    scopes = [level for level in levels if level]
    order = [
        ("override", override),
        ("previous", agent["reuse_resolved_model"] and previous),
        ("parent", agent["inherit_parent_model"] and parent and parent[1] and parent[0]),
        *(("hint", hint.model) for priority in (2, 1, 0) for hint in agent["hints"] if hint.priority == priority),
        ("agent_default", agent["default_model"]),
        ("scope_default", [None, *(s["default_model"] for s in scopes if s["default_model"])][-1]),
        *(("agent_fallback", word) for word in agent["fallback_models"]),
        *(("scope_fallback", w) for w in [[], *(s["fallback_order"] for s in scopes if s["fallback_order"])][-1]),
    ]
    tried = [(name, source, reason(name)) for source, word in order if word for name in meaning(word, scopes)]
    winner = next((candidate for candidate in tried if not candidate[2]), None)
    expected = tried[: tried.index(winner)] if winner else tried

    app, tenant, run, child, test = (level and Policy(**level) for level in levels)
    registry, built = Registry(tenants={"acme": Tenant(model_policy=tenant)}, model_policy=app), []
    for name, options in models.items():
        registry.models.register(name, providers.Factory(lambda name: built.append(name) or name, name), **options)
    for alias, name in aliases.items():
        registry.models.alias(alias, name, reason="")
    records = previous and record_of(previous), parent and record_of(parent[0], inheritable=parent[1])
    with registry.override(model_policy=test), EventRecorder(registry, EventFilter("*_rejected")) as recorder:
        with registry.run(tenant="acme", model_policy=run), registry.run(model_policy=child):
            try:
                handle, record = registry.models.resolve(
                    AgentModelPolicy(**agent), override, *records, context_tokens=size
                )
                assert (handle, record.source, None) == (record.name, *winner[1:]) == winner
                assert (built, record.fallback_from) == ([handle], expected[0][0] if expected else None)
            except NoModelAvailable as error:
                assert (winner, built) == (None, [])
                assert [rejection[:3] for rejection in error.rejections] == expected
            usable = [name for name in MODELS if reason(name) not in ("denied", "not_allowed")]
            assert [d.id.ref for d in registry.models.list()] == [o.name for o in registry.models.options()] == usable
            assert [name for name in ALIASES if name in registry.models] == [a for a in ALIASES if aliases[a] in usable]
    assert [(e.payload["model"], e.payload["source"], e.payload["reason"]) for e in recorder.events] == expected


@pytest.mark.parametrize("denied", ["big", "BEST", "smart", "premium", "example/big-1.5", "example/*", "big@7"])
@pytest.mark.parametrize(
    "route",
    [
        {"override": "best"},
        {"policy": AgentModelPolicy(default_model="premium")},
        {"policy": AgentModelPolicy(hints=["smart"])},
        {"policy": AgentModelPolicy(fallback_models=["big"])},
        {"policy": AgentModelPolicy(reuse_resolved_model=True), "previous": record_of("big")},
        {"policy": AgentModelPolicy(inherit_parent_model=True), "parent": record_of("big", inheritable=True)},
    ],
)
def test_a_denied_model_is_rejected_however_it_is_named_and_reached(denied, route):
    registry = make(Policy(labels={"premium": ["best"]}), model_policy=Policy(denied_models=[denied]))
    with registry.run(tenant="acme", model_policy=Policy(allowed_models=["*"])):
        with pytest.raises(NoModelAvailable, match=r"big \(\w+\): the tenant's policy denies it"):
            registry.models.resolve(**route)


@pytest.mark.anyio
async def test_get_invoke_dependencies_fakes_and_inner_layers_obey_the_same_lists():
    registry = make(model_policy=Policy(allowed_models=["cheap"]))
    registry.agents.register("x", providers.Factory(dict, model=Ref("model:best")), lifetime="app")
    assert registry.root.agents["x"] == {"model": "the big one"}
    async with registry.override(models={"big": "fake"}), registry.run(tenant="acme", models={"own": "mine"}) as run:
        for view, name in ((run.models, "big"), (run.models, "best"), (run.models, "own"), (run.agents, "x")):
            with pytest.raises(ComponentNotFound):
                view.get(name)
        with pytest.raises(ComponentNotFound):
            await run.models.invoke("big")
        with registry.run(model_policy=Policy(labels={"cheap": ["big"]})), pytest.raises(NoModelAvailable):
            registry.models.resolve(override="cheap")
        assert run.models["small"] == "the small one"


@pytest.mark.parametrize(
    ("policy", "options"),
    [
        (Policy(denied_models=["banned"], labels={"banned": ["smart"]}), {"tags": ["smart"]}),
        (Policy(denied_models=["smart"], labels={"smart": ["small"]}), {"tags": ["smart"]}),
        (Policy(denied_models=["example/big-1.5"]), {"provider": "example", "model_id": "big-1.5-2031-01-02"}),
        (Policy(denied_models=["example/big-1.5"]), {"provider": "example", "model_id": "production"}),
        (Policy(denied_models=["google/*"]), {"provider": "gemini"}),
        (Policy(denied_models=["ollama/llama3:8b"]), {"provider": "ollama", "model_id": "llama3:8b"}),
        (Policy(allowed_models=["cheap"]), {"tags": ["cheap"]}),
    ],
)
def test_another_spelling_or_a_tag_of_its_own_does_not_get_a_model_past_a_list(policy, options):
    entry = CatalogEntry(provider="example", model_id="big-1.5", aliases=["production"])
    registry = make(model_policy=policy, catalog=[entry])
    for tenant in ("acme", "globex"):
        with registry.run(tenant=tenant, models={"own": Component("handle", **options)}):
            assert ("own" in registry.models) == (tenant == "globex")


def test_a_bare_client_under_a_refused_name_is_refused():
    registry = make(model_policy=Policy(denied_models=["example/*"]))
    with registry.run(tenant="acme", models={"big": "my own client"}):
        assert "big" not in registry.models
    with registry.run(tenant="acme", models={"big": Component("my own client", provider="other")}):
        assert "big" in registry.models


def test_with_nothing_declared_it_raises_rather_than_pick_one():
    registry = make()
    with registry.run(tenant="acme"), pytest.raises(NoModelAvailable, match="default_model"):
        registry.models.resolve(AgentModelPolicy())
    with pytest.raises(ScopeError, match="outside any run"):
        registry.models.resolve(override="big")


@pytest.mark.anyio
async def test_an_agent_declares_its_policy_and_resolution_is_told_in_events():
    async def connect():
        return "the async one"

    policy = AgentModelPolicy(
        default_model="unfilled", fallback_models=["big", "async"], required_capabilities="vision"
    )
    registry = make()
    registry.models.register("unfilled", Required())
    registry.models.register_factory("async", connect, capabilities=["vision"])
    registry.agents.register("support", print, model_policy=policy)
    async with registry.run(tenant="acme"):
        with EventRecorder(registry, EventFilter("model.*")) as recorder:
            handle, record = await registry.models.aresolve("support", override="no such model!")
        assert registry.agents.describe("support").metadata.model_policy == policy
        assert '"default_model":"unfilled"' in registry.snapshot().model_dump_json()
    assert (handle, record.required_capabilities) == ("the async one", ("vision",))
    assert [(event.kind[6:], event.component, event.payload.get("reason")) for event in recorder.events] == [
        ("resolution_started", "agent:support", None),
        ("resolution_candidate_rejected", None, "not_registered"),
        ("resolution_candidate_rejected", "model:unfilled", "unfilled"),
        ("resolution_candidate_rejected", "model:big", "missing_capability"),
        ("override_skipped", None, "not_registered"),
        ("resolved", "model:async", None),
    ]
    assert ResolvedModel.model_validate(recorder.events[-1].payload) == record


def test_a_resolution_that_fails_says_so():
    registry = make()
    registry.models.register_factory("broken", lambda: 1 / 0)
    with registry.run(), EventRecorder(registry) as recorder, pytest.raises(ZeroDivisionError):
        registry.models.resolve(override="broken")
    recorder.saw("model.resolution_started").saw("model.resolution_failed").never("model.resolved")


def test_capabilities_and_context_come_from_the_catalog_as_the_tenant_sees_it():
    entry = CatalogEntry(provider="example", model_id="big-1.5", capabilities=["vision"], context_window=5000)
    registry, policy = make(catalog=[entry]), AgentModelPolicy(default_model="big", required_capabilities=["vision"])
    with registry.run(tenant="acme"):
        record = registry.models.resolve(policy, context_tokens=5000)[1]
        assert (record.catalog_entry, record.catalog_snapshot[:12]) == ("example/big-1.5", "genai-prices")
    with registry.run(tenant="globex"), pytest.raises(NoModelAvailable, match="not known to have vision"):
        registry.models.resolve(policy)


@pytest.mark.parametrize("order", [("acme", "globex", None), (None, "globex", "acme")])
@pytest.mark.parametrize("rules", [{"default_model": "small"}, {"denied_models": ["big"]}])
def test_an_agent_that_resolves_in_its_factory_follows_the_sharing_rule(order, rules):
    registry = make(Policy(default_model="big", fallback_order=["small"]), model_policy=Policy(**rules))
    registry.agents.register_factory("x", lambda: [registry.models.resolve()[0]], lifetime="app")
    got = {}
    for tenant in order:
        with registry.run(**{"tenant": tenant} if tenant else {}):
            got[tenant] = registry.agents["x"]
    assert (got["acme"], got["globex"]) == (["the small one"], ["the big one"])
    assert got["globex"] is got[None]


def test_a_continued_run_keeps_the_policies_of_every_run_around_it():
    registry = make()
    with registry.run(tenant="acme", model_policy=Policy(denied_models=["big"])):
        with registry.run(model_policy=Policy(default_model="best", fallback_order=["small"])) as run:
            config = RunConfig.from_json(run.config.to_json())
        with registry.run(user="u"):
            assert "big" not in registry.models
    assert config.model_policy == run.config.model_policy
    with registry.run(parent=config):
        assert registry.models.resolve()[1].name == "small"


def test_a_label_that_clashes_with_a_name_or_an_alias_is_refused():
    class App(RegistryContainer):
        models = Components(fast=Component("handle"))
        registry_options = providers.Dict(model_policy=Policy(labels={"fast": []}))

    registry = make(Policy(labels={"quick": ["small"]}), model_policy=Policy(labels={"best": ["small"]}))
    for clash in (
        lambda: App().registry(),
        lambda: registry.models.register("quick", "handle"),
        lambda: registry.models.alias("quick", "big", reason=""),
        registry.run(tenant="acme").__enter__,
        registry.run(model_policy=Policy(labels={"Big": ["small"]})).__enter__,
        registry.run(models={"quick": "handle"}).__enter__,
        registry.override(model_policy=Policy(labels={"small": ["big"]})).__enter__,
    ):
        with pytest.raises(DuplicateComponent, match="both a label"):
            clash()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda r: Tenant(model_policy=AgentModelPolicy()),
        lambda r: r.agents.register("x", print, model_policy=Policy()),
        lambda r: r.tools.register("x", print, model_id="big"),
        lambda r: r.root.models.resolve(Policy()),
        lambda r: r.root.models.resolve(previous={"name": "big"}),
        lambda r: Policy(allowed_models=["big@1"]),
        lambda r: Policy(labels={"a": ["b"], "b": ["big"]}),
        lambda r: r.root.models.resolve(override=3),
        lambda r: ModelHint("big", "high"),
    ],
)
def test_a_policy_in_the_wrong_place_is_refused(mistake):
    with pytest.raises(InvalidDefinition):
        mistake(make())


def test_validate_finds_words_in_policies_that_name_nothing():
    registry = make(
        model_policy=Policy(denied_models=["bigg", "smart", "example/big-1.5", "other/*"], default_model="best")
    )
    registry.agents.register("support", print, model_policy=AgentModelPolicy(fallback_models=["smal"]))
    unknown = "which is no model, alias, label or tag."
    assert [str(problem) for problem in registry.validate()] == [
        f'the model policy of agent "support" names "smal", {unknown} Did you mean "small"?',
        f'the model policy for tenant "acme" names "bigg", {unknown} Did you mean "big"?',
    ]


def test_a_picker_shows_only_what_the_scope_may_use():
    entry = CatalogEntry(provider="example", model_id="big-1.5", prices=Prices(input=2), deprecation_date="2031-01-01")
    registry = make(Policy(default_model="top", labels={"top": ["best"]}), catalog=[entry], deny={"models": ["small"]})
    registry.models.register_factory("secret", pytest.fail, hidden=True)
    with registry.run(tenant="acme"):
        (option,) = registry.models.options()
    shown = option.model_dump(mode="json")
    assert (shown["name"], shown["aliases"], shown["labels"], shown["is_default"]) == ("big", ["best"], ["top"], True)
    assert (shown["prices"]["input"], shown["deprecation_date"]) == ("2", "2031-01-01")
    with registry.run(tenant="globex"):
        assert [(o.name, o.prices) for o in registry.models.options()] == [("big", None), ("small", None)]
        assert [o.name for o in registry.models.options(AgentModelPolicy(required_capabilities=["tool_calling"]))] == [
            "small"
        ]


def test_version_1_opens_whole():
    assert json.loads(ResolvedModel.model_validate_json(SAMPLE.read_bytes()).model_dump_json()) == json.loads(
        SAMPLE.read_text()
    )


@pytest.fixture(scope="module")
def stored():
    """What another process chose, when "best" still meant "old"."""
    program = """
from agentroster import Registry
registry = Registry()
registry.models.register("old", "handle", provider="example", model_id="old-1")
registry.models.alias("best", "old", reason="")
print(registry.models.resolve(override="best")[1].model_dump_json())
"""
    return ResolvedModel.model_validate_json(subprocess.check_output([sys.executable, "-c", program]))


@pytest.mark.parametrize(
    ("now", "chosen", "reason"),
    [
        ("there", "old", None),
        ("renamed", "legacy", None),
        *((x, "big", x) for x in ("denied", "not_registered", "changed")),
    ],
)
def test_a_stored_model_is_reused_after_the_alias_has_moved_or_else_it_says_why_not(stored, now, chosen, reason):
    registry = make(model_policy=Policy(denied_models=["old"] if now == "denied" else []))
    if now != "not_registered":
        options = {"provider": "example", "model_id": "new-2" if now == "changed" else "old-1"}
        registry.models.register("legacy" if now == "renamed" else "old", "handle", **options)
    if now == "renamed":
        registry.models.alias("old", "legacy", reason="renamed")
    policy = AgentModelPolicy(default_model="best", reuse_resolved_model=True)
    with registry.run(tenant="acme"), EventRecorder(registry, EventFilter("*_rejected")) as recorder:
        record = registry.models.resolve(policy, previous=stored)[1]
    assert (record.name, record.source, record.fallback_from) == (
        chosen,
        *(("agent_default", "old") if reason else ("previous", None)),
    )
    assert [event.payload["reason"] for event in recorder.events] == ([reason] if reason else [])
