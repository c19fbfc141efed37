import json
import subprocess
import sys
from pathlib import Path

import pytest

from agentroster.cli.main import main

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests" / "samples"
DESK = ["--app", "containers.support_desk:SupportDesk"]
LIBRARY = [
    *["--app", "containers.library:Library", "--agents", ROOT / "examples/library/agents"],
    *["--plugin", ROOT / "examples/library/definition.json"],
]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs the command, checks its exit code, and returns what it printed: parsed, with `--json`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(*arguments, code=0):
        with pytest.raises(SystemExit) as exit:
            main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert exit.value.code == code, out + err
        return json.loads(out) if "--json" in arguments else out + err

    return run


def test_the_command_is_installed():
    printed = subprocess.check_output([Path(sys.executable).with_name("agentroster"), "list", "tools", *DESK], cwd=ROOT)
    assert b"tool:refund" in printed


def test_list_shows_what_a_tenant_sees(run):
    listed = run("list", "tools", *DESK, "--tenant", "globex", "--json")
    assert [(r["id"], r["layer"]) for r in listed] == [
        ("tool:escalate", "tenant"),
        ("tool:lookup_order", "app"),
        ("tool:search_faq", "app"),
    ]
    table = run("list", *LIBRARY)
    assert all(
        id in table for id in ("agent:chat", "agent:librarian", "agent:word_counter", "tool:units/convert_length")
    )


def test_explain_names_the_layer_and_the_rule_that_deny_a_component(run):
    printed = " ".join(run("explain", "refund", *DESK, "--tenant", "globex").split())
    assert """denied by the tenant because the tenant's deny list has "refund\"""" in printed


def test_describe_shows_schemas_and_no_secret(run):
    assert run("describe", "refund", *DESK, "--json")["metadata"]["schema"]["required"] == ["number"]
    assert "sample-key" not in run("describe", "credential:crm_key", *DESK, "--tenant", "acme")
    assert 'Did you mean "refund"' in run("describe", "refnd", *DESK, code=1)
    assert "Did you mean" not in run("describe", "tool:refund", *DESK, "--tenant", "globex", code=1)


APP = """
from dependency_injector import providers as p
from agentroster import Component, Ref, Registry, RunConfig, Tenant

def reads(config: RunConfig): raise AssertionError

async def load(id):
    return Tenant(models={"fast": "own"}) if id == "acme" else None

registry = Registry(tenants=load)
registry.models.register("fast", "handle", description="[bold]as typed[/bold] \\x1b[2J")
registry.agents.register("support", p.Factory(reads, Ref("model:fast")), lifetime="app")
registry.agents.alias("helper", "support", reason="")
registry.stores.register_factory("settings", reads)
registry.stores.register("client", p.Factory(reads, Ref("store:settings")), lifetime="app")
registry.lock()
"""


@pytest.fixture
def app(tmp_path, monkeypatch):
    (tmp_path / "their_app.py").write_text(APP)
    monkeypatch.delitem(sys.modules, "their_app", raising=False)
    return ["--app", "their_app:registry"]


@pytest.mark.parametrize(
    ("id", "tenant", "expected"),
    [
        ("helper", [], ("app", [], "everyone", 'it has the lifetime "app", and uses nothing')),
        (
            "helper",
            ["--tenant", "acme"],
            ("app", [], "tenant", "it uses model:fast, which is a plain object, supplied by the tenant"),
        ),
        ("fast", ["--tenant", "acme"], ("tenant", ["app"], "tenant", "it is a plain object")),
        ("client", [], ("app", [], "run", "it uses store:settings, which reads the run's config")),
        ("settings", [], ("app", [], "nobody", 'its lifetime is "call"')),
    ],
)
def test_explain_says_which_layer_who_shares_and_why(run, app, id, tenant, expected):
    said = run("explain", id, *app, *tenant, "--json")
    assert (said["layer"], said["shadows"], said["shared_by"], said["why"][: len(expected[3])]) == expected
    assert expected[3] in run("explain", id, *app, *tenant)


def test_text_from_the_app_stays_text(run, app):
    assert r"[bold]as typed[/bold] \x1b[2J" in run("list", *app)


def test_check_prints_every_problem_with_file_and_line_and_runs_no_code(run, tmp_path):
    files = {
        "agents/a/manifest.yaml": "id: a\nname: A\ntool: []\nhiden: no",
        "agents/b/agent.py": "open('ran', 'w')\ndef factory(): ...",
        "agents/c/agent.py": "\n\ndef factory(",
        "bad.json": '{"name": "p",\n"tools": [\n{"name": "t", "parameters": {"x": {"type": "text"}}}]}',
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    arguments = ["check", "--agents", "agents", "--plugin", "bad.json", "--plugin", SAMPLES / "definition.json"]
    problems = run(*arguments, "--json", code=1)
    assert [(Path(p["file"]).name, p["line"]) for p in problems] == [
        ("bad.json", 3),
        ("manifest.yaml", 3),
        ("manifest.yaml", 4),
        ("agent.py", 3),
    ]
    assert 'manifest.yaml:4: "hiden" is not a key of a manifest. Did you mean "hidden"?' in run(*arguments, code=1)
    assert not (tmp_path / "ran").exists()
    assert "No problems" in run("check", *LIBRARY)
    assert "is required" in run("check", *DESK, "--tenant", "acme", "--plugin", SAMPLES / "definition.json", code=1)


def test_check_says_when_it_could_list_no_tenant(run, tmp_path):
    code = "from agentroster import Registry, Tenant\napp = Registry(lambda id: Tenant())\n"
    (tmp_path / "loads_tenants.py").write_text(code)
    assert "No tenant was checked" in run("check", "--app", "loads_tenants:app")
    assert run("check", "--app", "loads_tenants:app", "--tenant", "acme") == "No problems.\n"


def test_graph_snapshot_and_diff(run):
    assert run("graph", *DESK).startswith("flowchart LR")
    assert run("graph", *DESK, "--json")["store:crm"] == ["credential:crm_key"]
    run("snapshot", *DESK, "--tenant", "acme", "--out", "acme.json")
    assert run("snapshot", *DESK, "--tenant", "acme", "--json") == json.loads(Path("acme.json").read_text())
    run("diff", "acme.json", "acme.json")
    printed = run("diff", "acme.json", *DESK, "--tenant", "globex", code=1)
    assert printed.splitlines()[:3] == ["+ tool:escalate", "- model:large_stand_in", "- tool:refund"]
    assert run("diff", "acme.json", *DESK, "--json", code=1)["changed"]["credential:crm_key"]["layer"] == [
        "tenant",
        "app",
    ]


@pytest.mark.parametrize("python", [[], ["--python"]])
def test_a_new_agent_passes_the_check_and_is_never_overwritten(run, python):
    run("new", "agent", "007", "--agents", "mine", *python)
    assert "No problems" in run("check", "--agents", "mine")
    assert run("list", "--agents", "mine", "--json")[0]["metadata"]["source"] == (
        "custom_python" if python else "custom_manifest"
    )
    assert json.loads(Path("mine/.manifest.schema.json").read_text())["required"] == ["id", "name"]
    assert "exists already" in run("new", "agent", "007", "--agents", "mine", code=2)
    assert "inner hyphens" in run("new", "agent", "../up", "--agents", "mine", code=2)


def test_the_catalog_commands(run):
    assert "skipped example/negative" in run("catalog", "import", SAMPLES / "litellm.json")
    assert run("catalog", "import", SAMPLES / "litellm.json", "--json")["diff"]["added"] == []
    run("catalog", "diff", "catalog.json", SAMPLES / "catalog_v1.json")
    usage = ["--input", "1000", "--output", "100"]
    assert run("catalog", "cost", "example", "chat-1", *usage, "--snapshot", "catalog.json", "--json") == {
        "cost": "0.0015",
        "source": "snapshot",
    }
    assert "$0.0045, by app prices" in run(
        "catalog", "cost", "offline-stand-in", "large", *usage, *DESK, "--tenant", "acme"
    )
    assert "unknown" in run("catalog", "cost", "example", "chat-1", *usage, code=1)
    Path("mine.json").write_text('{"precious": 1}')
    assert "not a catalog snapshot" in run("catalog", "import", SAMPLES / "litellm.json", "--out", "mine.json", code=2)


def test_trace_prints_the_trees_in_a_log(run):
    log = SAMPLES / "events_v1.jsonl"
    assert "└─ tool:crm/search@2 completed 1.0 ms" in run("trace", log)
    assert run("trace", log, "--run", "id-1", "--json")[0]["children"][0]["name"] == "tool:crm/search@2"
    assert "No runs" in run("trace", log, "--tenant", "globex", code=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["list"], "--app"),
        (["list", "--app", "nowhere:App"], "cannot import"),
        (["list", "--app", "os:sep"], "not a Registry"),
        (["list", "tool-s", *DESK], "not a kind"),
        (["list", *DESK, "--tenant", "nobody"], "unknown"),
        (["list", "--agents", "absent"], "No such file"),
        (["list", "--plugin", "absent.json"], "No such file"),
        (["trace", "absent.jsonl"], "No such file"),
        (["diff", SAMPLES / "litellm.json", *DESK], "not a snapshot"),
    ],
)
def test_a_command_that_cannot_work_says_why_and_exits_with_2(run, arguments, message):
    assert message in run(*arguments, code=2)
