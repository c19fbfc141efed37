import gc
import json
import queue
import shutil
import sys
import threading

import anyio
import jsonschema
import pytest
import yaml

from agentroster import Registry, RegistryContainer, Tenant
from agentroster.errors import InvalidDefinition, NoModelAvailable, RegistryLocked, ScopeError
from agentroster.sources import AgentFolder, AgentManifest, plain_yaml
from agentroster.testing import EventRecorder

FULL = """\
manifest_version: 1
id: my-agent
name: Café helper
description: Helps.
instructions: |
  Be brief.
  Be kind.
tools:
  - rag
  - file_search
models:
  - Qwen3.5-35B-A3B-GGUF
conversation_starters:
  - "Hello?"
"""


@pytest.fixture
def write(tmp_path):
    def write(path, text, encoding="utf-8"):
        (file := tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
        return file

    return write


@pytest.fixture
def folder(registry, tmp_path):
    """Its builder returns the manifest, so that a test sees what a real one would get."""
    for name in ("rag", "file_search"):
        registry.tools.register(name, print)
    registry.models.register("qwen3.5-35b-a3b-gguf", "handle")
    return AgentFolder(registry, tmp_path, builder=lambda manifest, registry: manifest, trusted=True)


def minimal(id, more=""):
    return f"id: {id}\nname: {id}\n{more}"


@pytest.mark.parametrize("name", ["manifest.yaml", "manifest.yml", "agent.yaml"])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_manifest_becomes_an_ordinary_agent_however_it_was_saved(registry, folder, write, name, encoding, newline):
    file = write(f"anything/{name}", FULL.replace("\n", newline), encoding)
    with EventRecorder(registry) as recorder:
        report = folder.discover()
    assert (report.added, report.changed, report.removed, report.problems) == (["my-agent"], [], [], [])
    descriptor = registry.agents.describe("my-agent")
    metadata = descriptor.metadata
    assert (metadata.display_name, metadata.source, metadata.agent_dir) == (
        "Café helper",
        "custom_manifest",
        file.parent,
    )
    assert (metadata.conversation_starters, metadata.models) == (("Hello?",), ("Qwen3.5-35B-A3B-GGUF",))
    assert descriptor.dependencies == ("tool:rag", "tool:file_search")
    assert registry.agents.get("my-agent").instructions == "Be brief.\nBe kind.\n"
    assert registry.models.resolve("my-agent")[0] == "handle"
    recorder.saw("agent.registered", "my-agent")


@pytest.mark.parametrize(
    ("text", "field", "value"),
    [
        (minimal("a", "models: Qwen3.5-35B-A3B-GGUF"), "models", ["Qwen3.5-35B-A3B-GGUF"]),
        (minimal("007"), "id", "007"),
        ("id: a\nname: No", "name", "No"),
        ("id: a\nname: 1.10", "name", "1.10"),
        ("---\nid: a\nname: 'null'\n---\n", "name", "null"),
        (minimal("a", "tools:"), "tools", []),
        (minimal("a", "tools: []"), "tools", []),
        (minimal("a", "tools: null\ndescription: ~"), "description", ""),
        (minimal("a"), "tools", ["rag", "file_search"]),
        (
            minimal("a", "mcp_servers:\n  x: &x {port: 80}\n  y: {<<: *x}"),
            "mcp_servers",
            {n: {"port": "80"} for n in "xy"},
        ),
    ],
)
def test_values_mean_what_was_typed(registry, folder, write, text, field, value):
    write("a/manifest.yaml", text)
    (id,) = folder.discover().added
    assert getattr(registry.agents[id], field) == value


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 30))


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (minimal("a", "name: again"), 3, '"name" is given twice, first on line 2'),
        (minimal("a", "tool: [rag]"), 3, 'Did you mean "tools"'),
        (minimal("a", "tools:\n  - rag\n  - file_serch"), 5, 'no tool "file_serch". Did you mean "file_search"'),
        (minimal("a", "tools: rag, file_search"), 3, "as a list"),
        (minimal("a", "description: one: two"), 3, "invalid YAML"),
        (minimal("a", "tools:\n\t- rag"), 4, "invalid YAML"),
        (minimal("a", "description: !important thing"), 3, "put it in quotes"),
        (minimal("a", "conversation_starters:\n  - Tell me: why"), 4, "put it in quotes"),
        (minimal("a", "manifest_version: 2"), 3, "reads version 1"),
        (minimal("a", "---\nid: b"), 3, "second YAML document"),
        (minimal("a", "description: caf\xe9").encode("cp1252") + b"\n", 3, "not text in UTF-8"),
        *((minimal(id), 1, "inner hyphens, 52 at most") for id in ("My_Agent", "-a", "a-", "a" * 53)),
        ("id: a", 1, "name: a value is missing"),
        ("", 1, "at least id and name"),
        (BOMB, 5, "more than 10000 values"),
        ("a: " + "[" * 5000, 1, "nest"),
        ("a: " + "[" * 40 + "]" * 40, 1, "deeper than 32"),
        ("a: &a [*a]", 1, "stands for nothing"),
        ("#" * (2**20 + 1), None, "larger than 1 MB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_manifest_is_reported_with_its_line_and_hides_no_other(registry, folder, write, text, line, message):
    file = write("a/manifest.yaml", text)
    write("b/manifest.yaml", minimal("b"))
    report = folder.discover()
    assert [(problem.file, problem.line) for problem in report.problems] == [(file, line)]
    assert message in report.problems[0].message
    assert [d.id for d in registry.agents.list()] == ["agent:b"]


def test_a_refresh_applies_changes_and_a_broken_edit_keeps_the_last_good_version(registry, folder, write, tmp_path):
    for id in "abcd":
        write(f"{id}/manifest.yaml", minimal(id))
    folder.discover()
    write("a/manifest.yaml", minimal("a", "description: [oops\nhidden: true"))
    write("b/manifest.yaml", minimal("b", "description: edited"))
    shutil.rmtree(tmp_path / "c")
    write("e/manifest.yaml", minimal("e", "hidden: yes"))
    write(".git/manifest.yaml", "not for us")
    report = folder.refresh()
    assert (report.added, report.changed, report.removed) == (["e"], ["b"], ["c"])
    assert [(problem.file.parent.name, problem.line) for problem in report.problems] == [("a", 4)]
    assert (registry.agents["a"].description, registry.agents["b"].description) == ("", "edited")
    assert [d.id.ref for d in registry.agents.list()] == ["a", "b", "d"]
    assert "e" in registry.agents


def test_a_refresh_with_no_change_parses_nothing_yet_notices_a_new_tool(registry, folder, write, monkeypatch):
    write("a/manifest.yaml", minimal("a"))
    write("b/manifest.yaml", minimal("b", "tools: later"))
    assert len(folder.discover().problems) == 1
    monkeypatch.setattr(plain_yaml, "parse", pytest.fail)
    registry.tools.register("later", print)
    report = folder.refresh()
    assert (report.added, report.changed, report.problems) == (["b"], [], [])


def test_a_refresh_is_atomic(registry, folder, write):
    seen, done = set(), threading.Event()

    def look():
        while not done.is_set():
            seen.add(len({d.metadata.description for d in registry.agents.list()}))

    (thread := threading.Thread(target=look)).start()
    for round in range(10):
        for number in range(20):
            write(f"a{number}/manifest.yaml", minimal(f"a{number}", f"description: {round}"))
        folder.refresh()
    done.set()
    thread.join()
    assert seen <= {0, 1}
    registry.lock()
    write("a0/manifest.yaml", minimal("a0"))
    with pytest.raises(RegistryLocked):
        folder.refresh()
    assert registry.agents["a0"].description == "9"


def test_a_folder_cannot_replace_an_agent_in_code_or_take_anothers_id(registry, folder, write, tmp_path):
    registry.agents.register("chat@1", "built in")
    write("chat/manifest.yaml", minimal("chat"))
    write("z/manifest.yaml", minimal("mine", "description: first"))
    folder.discover()
    write("a-copy/manifest.yaml", minimal("mine"))
    assert sorted(problem.message for problem in folder.refresh().problems) == [
        'the app has an agent "chat", and a folder cannot replace it',
        "z has this id already",
    ]
    assert (registry.agents["chat"], registry.agents["mine"].description) == ("built in", "first")
    assert registry.agents.describe("chat").metadata.source == "builtin"
    registry.agents.register("mine", "now in code", replace=True)
    shutil.rmtree(tmp_path / "z")
    folder.refresh()
    assert registry.agents["mine"] == "now in code"


def test_odd_folders_and_a_missing_directory_are_reported(registry, folder, write, tmp_path, monkeypatch):
    write("empty/notes.txt", "")
    write("two/manifest.yaml", minimal("two"))
    write("two/agent.yaml", minimal("two"))
    write("My Agent/agent.py", "factory = dict")
    write("README.md", "a file, and no folder")
    messages = [problem.message for problem in folder.discover().problems]
    assert [
        part in text for part, text in zip(["its name is its id", "has no", "Keep one"], messages, strict=True)
    ] == [1] * 3
    assert "cannot be read" in AgentFolder(registry, tmp_path / "typo").discover().problems[0].message
    monkeypatch.setenv("HOME", str(tmp_path))
    default = AgentFolder(registry)
    assert (default.path, default.discover().problems) == (tmp_path / ".agentroster" / "agents", [])


def test_without_tools_it_gets_those_that_the_app_offers_and_known_ones_are_imported_late(write, tmp_path, monkeypatch):
    write("a/manifest.yaml", minimal("a"))
    write("late_tools.py", "class Rag:\n    def __call__(self): return 'found'")
    registry = Registry()
    known = {"rag": "late_tools:Rag", "unused": "no.such:module"}
    assert AgentFolder(registry, tmp_path, lambda manifest, _: manifest, known_tools=known).discover().problems == []
    assert (registry.agents["a"].tools, [d.id for d in registry.tools.list()]) == (["rag"], ["tool:rag"])
    monkeypatch.syspath_prepend(tmp_path)
    assert registry.tools["rag"]() == "found"


def test_a_builder_is_needed_to_build_and_models_are_checked_then_under_the_tenants_policy(write, tmp_path):
    write("a/manifest.yaml", minimal("a", "models: [big]"))
    registry = Registry(tenants={"acme": Tenant(), "globex": Tenant(deny={"models": ["big"]})})
    registry.models.register("big", "handle")
    AgentFolder(registry, tmp_path, lambda manifest, registry: registry.config.tenant).discover()
    with registry.run(tenant="acme"):
        assert registry.agents["a"] == "acme"
    with registry.run(tenant="globex"), pytest.raises(NoModelAvailable, match="big"):
        registry.agents["a"]
    AgentFolder(bare := Registry(), tmp_path).discover()
    with pytest.raises(InvalidDefinition, match="builder"):
        bare.agents.get(bare.agents.list()[0].id)


def test_code_and_mcp_servers_need_trust(registry, write, tmp_path):
    write("a/agent.py", "factory = dict")
    write("b/manifest.yaml", minimal("b", "mcp_servers:\n  x: {command: anything}"))
    report = AgentFolder(registry, tmp_path).discover()
    assert [(problem.line, "trusted=True" in problem.message) for problem in report.problems] == [(1, True), (3, True)]
    assert registry.agents.list() == []


CODE = """
from pathlib import Path
from agentroster import RunConfig
from .helpers import WORD
from .more.deep import OTHER
Path(__file__ + ".imported").touch()

def factory(config: RunConfig, **kwargs):
    return WORD, OTHER, config.user, kwargs
"""


def test_two_folders_each_import_their_own_helpers_on_first_use(registry, folder, write, tmp_path):
    for name in "ab":
        write(f"{name}/agent.py", CODE)
        write(f"{name}/helpers.py", f"WORD = {name!r}")
        write(f"{name}/more/deep.py", "from ..helpers import WORD as OTHER")
    write("b/manifest.yaml", minimal("described", "description: From the manifest."))
    assert folder.discover().added == ["a", "described"]
    metadata = registry.agents.describe("described").metadata
    assert (metadata.source, metadata.description, list(tmp_path.glob("*/*.imported"))) == (
        "custom_python",
        "From the manifest.",
        [],
    )
    with registry.run(user="u"):
        assert registry.agents["a"] == ("a", "a", "u", {})
        assert registry.agents.create("described", size=1) == ("b", "b", "u", {"size": 1})
    write("a/helpers.py", "WORD = 'c'")
    assert (folder.refresh().changed, registry.agents["a"][0]) == (["a"], "c")
    assert list(tmp_path.rglob("__pycache__")) == []


@pytest.mark.parametrize(
    ("broken", "line", "message"),
    [
        ("\ndef factory(:", 2, "invalid Python"),
        ("x = 1", 1, "must define factory"),
        ("factory = dict\n1 / 0", 2, "ZeroDivisionError"),
    ],
)
def test_broken_code_keeps_the_last_good_version(registry, folder, write, broken, line, message):
    write("a/agent.py", "def factory(): return 'good'")
    folder.discover()
    if "0" in broken:  # a failure at import can only be told from a version that has been imported
        registry.agents.get("a")
    file = write("a/agent.py", broken)
    folder.refresh()
    assert registry.agents["a"] == "good"
    (problem,) = folder.refresh().problems
    assert (problem.file, problem.line, message in problem.message) == (file, line, True)


def test_edits_leave_no_modules_behind_and_an_old_agent_keeps_its_own(registry, folder, write, tmp_path):
    code = "from . import state\ndef agent():\n    from . import late, state as again\n"
    write("a/agent.py", code + "    return late.N, again is state\ndef factory():\n    return agent\n")
    write("a/state.py", "")

    def edit(number):
        write("a/late.py", f"N = {number}")
        folder.refresh()
        gc.collect()
        return registry.agents.get("a")

    def loaded():
        files = (getattr(module, "__file__", None) for name, module in sys.modules.copy().items() if "roster" in name)
        return sum(file == str(tmp_path / "a/state.py") for file in files)

    first = edit(0)
    assert [edit(number)() for number in range(1, 6)] == [(number, True) for number in range(1, 6)]
    assert loaded() <= 2  # the current version, and the one that it could have fallen back on
    assert first() == (0, True)
    edit(6)
    assert loaded() <= 2


def test_a_module_that_looks_something_up_cannot_keep_the_first_tenants(shared, write, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.the_registry", shared, raising=False)
    write("a/agent.py", "KEY = the_registry.credentials['key']\ndef factory(): return KEY")
    AgentFolder(shared, tmp_path, trusted=True).discover()
    with (
        shared.run(tenant="acme"),
        pytest.raises(InvalidDefinition, match=r"agent\.py:1: importing it raised ScopeError"),
    ):
        shared.agents.get("a")


@pytest.mark.anyio
async def test_an_edit_while_100_runs_are_in_flight_fails_none_and_the_next_run_gets_it(shared, write, tmp_path):
    release, replies, reports = anyio.Event(), [], queue.Queue()

    def builder(manifest, registry):
        async def agent(input):
            await release.wait()
            return manifest.instructions

        return agent

    async def request():
        async with shared.run(tenant="acme"):
            replies.append(await shared.agents.invoke("a"))

    write("a/manifest.yaml", minimal("a", "instructions: old"))
    with AgentFolder(shared, tmp_path, builder).watch(reports.put):
        assert reports.get_nowait().added == ["a"]
        async with anyio.create_task_group() as group:
            for _ in range(100):
                group.start_soon(request)
            await anyio.wait_all_tasks_blocked()
            write("a/manifest.yaml", minimal("a", "instructions: new"))
            while not reports.get(timeout=10).changed:
                pass
            release.set()
        await request()
    assert replies == ["old"] * 100 + ["new"]
    assert "agentroster-watch" not in [thread.name for thread in threading.enumerate()]


def test_the_published_schema_is_current_and_agrees_with_the_reader(request):
    schema = json.loads((request.config.rootpath / "docs" / "manifest.schema.json").read_text())
    assert schema == AgentManifest.model_json_schema()
    valid = jsonschema.Draft202012Validator(schema).is_valid
    texts = [FULL, minimal("a", "models: one\ntools:"), minimal("A"), minimal("a", "tool: []")]
    assert [valid(yaml.safe_load(text)) for text in texts] == [True, True, False, False]


def test_version_1_opens_whole(request, registry, folder, write):
    text = (request.config.rootpath / "tests" / "samples" / "manifest_v1.yaml").read_text()
    write("a/manifest.yaml", text)
    (id,) = folder.discover().added
    assert registry.agents[id].model_dump() == yaml.safe_load(text)


@pytest.mark.parametrize("name", ["manifest.yaml.txt", "Manifest.yaml", "agent.yml", "manifest.yaml~", "notes"])
def test_a_misnamed_manifest_does_not_give_the_agent_a_new_id(registry, tmp_path, write, name):
    write("hr/agent.py", "def factory(): return 'payroll'")
    manifest = write("hr/manifest.yaml", "id: payroll\nname: Payroll")
    (folder := AgentFolder(registry, tmp_path, trusted=True)).refresh()
    manifest.rename(manifest.with_name(name))
    report = folder.refresh()
    assert (report.added, report.removed, len(report.problems)) == ([], [], 1)
    assert AgentFolder(Registry(), tmp_path, trusted=True).refresh().added == (["hr"] if name == "notes" else [])


def test_a_module_imported_late_sees_no_tenant_either(shared, tmp_path, write, monkeypatch):
    monkeypatch.setattr("builtins.the_registry", shared, raising=False)
    write("a/client.py", "WHO = the_registry.config.tenant")
    write("a/agent.py", "def factory():\n    from . import client\n    return [client.WHO]")
    AgentFolder(shared, tmp_path, trusted=True).refresh()
    with shared.run(tenant="acme"), pytest.raises(ScopeError, match="outside any run"):
        shared.agents.get("a")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("instructions: You are the #1 agent", 'follows "#"'),
        ("instructions: #1 rule", 'follows "#"'),
        ("instructions: &more be nice", "anchor"),
        ("instructions: Rule: be nice", "colon"),
        ("tools:\n\t- rag", "tab"),
        ("```", "Markdown fence"),
        ("description:\xa0Helps\nhidden: true", "non-breaking space"),
    ],
)
def test_text_that_yaml_would_misread_names_its_cause(registry, tmp_path, write, line, cause, encoding):
    write("a/manifest.yaml", f"id: a  # a comment\r\nname: 'The #1'\r\n{line}\r\n", encoding)
    (problem,) = AgentFolder(registry, tmp_path).refresh().problems
    assert cause in problem.message


def test_a_manifest_outside_a_subfolder_is_a_problem(registry, tmp_path, write):
    file = write("manifest.yaml", "id: a\nname: A")
    assert [problem.file for problem in AgentFolder(registry, tmp_path).refresh().problems] == [file]


def test_a_container_in_place_of_its_registry_is_named(tmp_path):
    with pytest.raises(InvalidDefinition, match=r"Pass its registry\(\)"):
        AgentFolder(RegistryContainer(), tmp_path)
