import json
from pathlib import Path

import jsonschema
import pytest
from pydantic import SecretStr, ValidationError

from agentroster import Registry, Tenant
from agentroster.errors import (
    ComponentNotFound,
    DuplicateComponent,
    InvalidDefinition,
    MissingDependency,
    NoModelAvailable,
)
from agentroster.sources import Plugin, definitions
from agentroster.testing import EventRecorder

pytestmark = pytest.mark.anyio

SAMPLE = Path(__file__).parents[1] / "samples" / "definition.json"
LETTER = {"to": "you", "stamp": "art"}
SEND, LOGIN = "post-office/send-letter", "post-office/Mail_Login"


def validator_of(parameters):
    Plugin("p", tools=[{"name": "t", "parameters": parameters}]).install(registry := Registry())
    schema = registry.tools.describe("p/t").metadata.schema
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema).is_valid


async def test_a_plugin_in_code_registers_resolves_serialises_and_runs(registry):
    async def search(parameters):
        return f"found {parameters['query']}"

    plugin = Plugin(name="my-plugin", description="Mine", version="1.0.0")
    declared = {"name": "my-tool", "description": "Searches", "parameters": {"query": {"type": "string"}}}
    plugin.register("tool", {**declared, "invoke": search})
    assert plugin.resolve("tool", "my-tool").description == "Searches"
    with pytest.raises(ComponentNotFound, match=r'^Feature "other-tool" not registered$'):
        plugin.resolve("tool", "other-tool")
    with pytest.raises(DuplicateComponent):
        plugin.register("tool", declared)
    about = {"name": "my-plugin", "description": "Mine", "version": "1.0.0"}
    assert json.dumps(plugin.serialize()) == json.dumps(
        {"plugin": {**about, "credentials": [], "models": [], "tools": [declared]}}
    )
    plugin.install(registry)
    assert await registry.tools.invoke("my-plugin/my-tool", {"query": "x"}) == "found x"


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_loading_saving_and_loading_again_loses_nothing(tmp_path, wrapped, encoding, newline):
    data = json.loads(SAMPLE.read_bytes())
    stored = {"$schema": "anything", "plugin": data} if wrapped else data
    (file := tmp_path / "definition.json").write_text(
        json.dumps(stored, indent=1, ensure_ascii=False), encoding, newline=newline
    )
    Plugin.load(file).save(file)
    assert json.loads(file.read_bytes()) == stored
    assert Plugin.load(file).serialize()["plugin"] == data


def test_a_secret_is_never_written(tmp_path):
    with pytest.raises(InvalidDefinition, match="SecretStr"):
        Plugin("p").register("credential", {"name": "c", "value": SecretStr("s3cret")})
    plugin = Plugin(
        "p", credentials=[{"name": "c", "parameters": {"key": {"type": "encrypted_string", "default": "s3cret"}}}]
    )
    with pytest.raises(InvalidDefinition, match="is secret"):
        plugin.save(tmp_path / "definition.json")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"name": "p",\n}', ":3: invalid JSON|:2: invalid JSON"),
        ('{"name": "p",\n"tools": [{"name": "t", "a": 1, "a": 2}]}', ':2: in "t", the key "a" is given twice'),
        ('{"name": "p", "tools": [{"name": "t"}, {"name": "t"}]}', 'the tool "t" is given twice'),
        ('{"name": "p", "tools": [{}]}', 'tool number 1 must be an object with a "name"'),
        ('{"name": "p", "a": NaN}', "cannot hold nan"),
        (b'{\n"name": "caf\xe9"}', ":2: it is not text in UTF-8"),
        ('{"name": "two words"}', "not a valid"),
        ("[]", 'with a "name"'),
        ('{"name": "deep", "a": ' + "[" * 5000 + "]" * 5000 + "}", "deeper than 100"),
        ('{"name": "p", "a": ' + "[" * 200 + "]" * 200 + "}", "deeper than 100"),
        (" " * (definitions.MAX_BYTES + 1), "larger than 16 MB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, message):
    (file := tmp_path / "definition.json").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(InvalidDefinition, match=message):
        Plugin.load(file)


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"to": "ab"}, {"to": "a"}),
        ({"to": "a" * 9}, {"to": "a" * 10}),
        ({"express": True}, {"express": "yes"}),
        ({"stamp": "plain"}, {"stamp": "gold"}),
        ({"pages": 5}, {"pages": 6}),
        ({"pages": 1}, {"pages": 1.5}),
        ({"grams": 1.5}, {"grams": "1.5"}),
        ({"pin": "1234"}, {"pin": 1234}),
        ({"labels": {"any": "text"}}, {"labels": {"any": 1}}),
        ({"extras": [{"kind": "wrap"}] * 2}, {"extras": [{"kind": "wrap"}] * 3}),
        ({"extras": [{"kind": "insure", "sum": 1}]}, {"extras": [{"kind": "insure"}]}),
        ({"extras": [{"kind": "wrap", "colour": "blue"}]}, {"extras": [{"kind": "wrap", "sum": 1}]}),
        ({"extras": []}, {"extras": [{}]}),
        ({"attachment": {"__type__": "file_ref", "source": "mem", "size": None}}, {"attachment": "a.txt"}),
        ({"office": {"mode_name": "id", "value": "7"}}, {"office": {"mode_name": "url", "value": "7"}}),
        ({"columns": {"mapping_mode": "manual", "value": {"a": 1}}}, {"columns": {"value": {}}}),
        ({}, {"login": "another tenant's"}),
    ],
    ids=lambda value: next(iter(value), ""),
)
def test_each_type_of_property_accepts_and_refuses(good, bad):
    Plugin.load(SAMPLE).install(registry := Registry())
    schema = registry.tools.describe(SEND).metadata.schema
    jsonschema.Draft202012Validator.check_schema(schema)
    valid = jsonschema.Draft202012Validator(schema).is_valid
    assert (valid(LETTER | good), valid(LETTER | bad)) == (True, False)
    assert schema["properties"]["to"]["description"] == "Who gets it."


@pytest.mark.parametrize(
    ("display", "shown", "hidden"),
    [
        ({"show": {"on": False}}, [{}, {"on": False}], [{"on": True}]),
        ({"hide": {"on": False}}, [{"on": True}], [{}]),
        ({"show": {"n": {"$gt": 1, "$lte": 3}}}, [{"n": 3}], [{}, {"n": 1}, {"n": 4}]),
        (
            {"show": {"s": {"$in": ["a", "b"]}, "on": True}},
            [{"s": "b", "on": True}],
            [{"s": "b"}, {"s": "c", "on": True}],
        ),
        ({"show": {"s": {"$ne": "a"}}}, [{}, {"s": "b"}], [{"s": "a"}]),
        (
            {"show": {"$or": [{"s": {"$regex": "^x"}}, {"n": {"$exists": True}}]}},
            [{"s": "xy"}, {"n": 0}],
            [{}, {"s": "yx"}],
        ),
        ({"show": {"$nor": [{"o.inner": 1}]}}, [{}, {"o": {}}, {"o": {"inner": 2}}], [{"o": {"inner": 1}}]),
    ],
)
def test_a_conditional_field_is_required_only_while_it_is_shown(display, shown, hidden):
    siblings = {
        "on": {"type": "boolean", "default": False},
        "n": {"type": "number"},
        "s": {"type": "string"},
        "o": {"type": "object"},
    }
    valid = validator_of({**siblings, "field": {"type": "string", "required": True, "display": display}})
    assert [valid(arguments) for arguments in shown + hidden] == [False] * len(shown) + [True] * len(hidden)
    assert all(valid({**arguments, "field": ""}) for arguments in shown)


def test_a_union_without_a_name_adds_to_its_object():
    variants = [
        {
            "type": "object",
            "properties": [{"name": "by", "type": "string", "constant": by}, {"name": by, "type": "number"}],
        }
        for by in ("id", "page")
    ]
    valid = validator_of(
        [{"name": "q", "type": "string"}, {"type": "discriminated_union", "discriminator": "by", "any_of": variants}]
    )
    assert [valid(x) for x in ({"q": "", "by": "id", "id": 1}, {"by": "id", "page": 1}, {"q": ""})] == [
        True,
        False,
        False,
    ]


def test_parameters_may_be_a_json_schema_or_absent():
    valid = validator_of({"type": "object", "properties": {"a": {"type": "string", "minLength": 1}}, "required": ["a"]})
    assert [valid(x) for x in ({"a": "x"}, {"a": ""}, {})] == [True, False, False]
    assert [validator_of(None)(x) for x in ({}, {"a": 1})] == [True, False]


@pytest.fixture
def office():
    logins = {
        "acme": {"api_key": SecretStr("acme-key-123")},
        "globex": {"api_key": "globex-key", "region": "us"},
        "typo": {"apikey": "s3cret"},
    }
    tenants = {id: Tenant(credentials={LOGIN: login}) for id, login in logins.items()}
    registry = Registry(tenants={**tenants, "none": Tenant()})
    Plugin.load(SAMPLE).install(
        registry, handlers={"send-letter": lambda parameters, credentials: (parameters, credentials)}
    )
    return registry


async def test_a_handler_gets_valid_arguments_with_defaults_and_the_current_tenants_credential(office):
    async with office.run(tenant="globex"):
        with EventRecorder(office, content=True) as recorder:
            parameters, credentials = await office.tools.invoke(SEND, LETTER | {"extras": [{"kind": "wrap"}]})
        assert parameters == {**LETTER, "express": False, "extras": [{"kind": "wrap", "colour": "red"}]}
        assert credentials == {"Mail_Login": {"api_key": "globex-key", "region": "us"}}
        assert "globex-key" not in recorder.saw("tool.completed").event.model_dump_json()
        with pytest.raises(ValidationError, match=r"(?s)extras\.0.*'sum' is a required property"):
            await office.tools.invoke(SEND, LETTER | {"extras": [{"kind": "insure"}]})
    async with office.run(tenant="acme"):
        assert (await office.tools.invoke(SEND, LETTER))[1]["Mail_Login"] == {
            "api_key": SecretStr("acme-key-123"),
            "region": "eu",
        }


async def test_a_credential_that_is_missing_or_does_not_fit_is_reported_without_its_value(office):
    for tenant, error in (("none", MissingDependency), ("typo", InvalidDefinition)):
        async with office.run(tenant=tenant):
            with pytest.raises(error, match="mail_login") as raised:
                await office.tools.invoke(SEND, LETTER)
    problems = office.validate()
    assert [type(problem) for problem in problems] == [MissingDependency, InvalidDefinition]
    assert "'api_key' is a required property" in str(problems[1])
    assert "s3cret" not in str(problems) + str(raised.value)


async def test_without_a_handler_or_a_way_to_build_them_tools_and_models_are_only_listed(registry):
    registry.credentials.register(LOGIN, {"api_key": "filled before"})
    assert Plugin.load(SAMPLE).install(registry) == ["model:post_office/writer_1_5", "tool:post_office/send_letter"]
    assert registry.tools.describe(SEND).metadata.description == "Send a letter."
    with pytest.raises(MissingDependency, match="has no handler"):
        await registry.tools.invoke(SEND, LETTER)
    (model,) = registry.models.list()
    assert (model.metadata.extra["pricing"], registry.validate()) == ({"currency": "USD", "input": 0.002}, [])
    with pytest.raises(NoModelAvailable):
        registry.models.resolve(override=model.id)


def test_models_are_built_from_their_definitions_and_their_prices_are_never_used(registry):
    Plugin.load(SAMPLE).install(registry, models=lambda definition: f"a handle for {definition['name']}")
    handle, record = registry.models.resolve(override="post-office/writer-1.5")
    assert (handle, registry.catalog.cost(record.provider, record.model_id, input_tokens=1)) == (
        "a handle for writer-1.5",
        None,
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"type": "integer"', '"type": "int"', r':\d\d: tool "send-letter": parameters.pages has the unknown type'),
        ('"credential_name": "Mail_Login"', '"credential_name": "mail_login"', 'no credential "mail_login"'),
        ('"maximum": 5', '"maximum": "five"', "pages/maximum"),
        ('{"express": false}', '{"express": {"$near": 1}}', r"\$near"),
        ('"writer-1.5"', '"writer 1"', "not a valid model name"),
    ],
)
def test_a_plugin_with_a_problem_installs_nothing(registry, tmp_path, old, new, message):
    (file := tmp_path / "definition.json").write_text(SAMPLE.read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(InvalidDefinition, match=message):
        Plugin.load(file).install(registry)
    assert registry.snapshot().components == ()


def test_a_clash_or_a_stray_handler_installs_nothing(registry):
    with pytest.raises(InvalidDefinition, match='Did you mean "send-letter"'):
        Plugin.load(SAMPLE).install(registry, handlers={"send_letter": print})
    registry.tools.register(SEND, print)
    with pytest.raises(DuplicateComponent):
        Plugin.load(SAMPLE).install(registry)
    assert len(registry.snapshot().components) == 1


def test_a_plugin_can_be_installed_for_one_run(shared):
    with shared.run(tenant="acme") as run:
        Plugin.load(SAMPLE).install(run)
        assert SEND in shared.tools
    assert SEND not in shared.root.tools


def test_an_installed_package_offers_a_plugin_that_is_imported_when_asked_for(tmp_path, monkeypatch):
    (info := tmp_path / "offering-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: offering\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[agentroster.plugins]\ngood = offering:make\nbroken = no_such_module:x\n")
    (tmp_path / "offering.py").write_text("from agentroster.sources import Plugin\ndef make(): return Plugin('good')")
    monkeypatch.syspath_prepend(tmp_path)
    assert (Plugin.available(), Plugin.from_package("good").name) == (["broken", "good"], "good")
    with pytest.raises(ComponentNotFound, match='Did you mean "good"'):
        Plugin.from_package("god")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"required": "true"}, "without quotes"),
        ({"requird": True}, '"required"'),
        ({"maximun": 100}, '"maximum"'),
        ({"maximum": 100, "default": 9999}, "contradict"),
    ],
)
def test_a_slip_that_would_switch_a_rule_off_is_a_problem(fields, cause):
    (problem,) = Plugin("p", tools=[{"name": "t", "parameters": {"n": {"type": "integer", **fields}}}]).problems()
    assert cause in problem.message


def test_misspelt_lists_are_not_taken_for_empty_ones():
    assert '"parameters"' in Plugin("p", tools=[{"name": "t", "paramters": []}]).problems()[0].message
    with pytest.raises(InvalidDefinition, match='"tools"'):
        Plugin("p", tool=[])
