import logging

import pytest

from agentroster.sources import AgentFolder

MANIFEST = "id: greeter\nname: Greeter\n"
CODE = "def factory(): return 1\n"


def discover(registry, top, **folders):
    for folder, files in folders.items():
        (top / folder).mkdir()
        for name, content in files.items():
            (top / folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return AgentFolder(registry, top, trusted=True).discover()


def test_discover_logs_what_it_loaded_and_each_problem(registry, tmp_path, caplog):
    caplog.set_level(logging.INFO, "agentroster")
    report = discover(registry, tmp_path, good={"manifest.yaml": MANIFEST}, broken={"manifest.yaml": "id: broken\n"})
    assert [(record.levelname, record.getMessage()) for record in caplog.records] == [
        ("INFO", f"agents added from {tmp_path}: greeter"),
        ("WARNING", str(report.problems[0])),
    ]


@pytest.mark.parametrize("code", [{}, {"agent.py": CODE}])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("gaia-agent.yaml", MANIFEST),
        ("My Agent.YML", MANIFEST.replace("\n", "\r\n").encode("utf-16")),
        ("agent.json", '{"id": "greeter", "name": "Greeter"}'),
        ("agent.toml", 'id = "greeter"\n'),
    ],
)
def test_a_folder_does_not_load_without_the_manifest_that_it_was_meant_to_have(registry, tmp_path, name, content, code):
    report = discover(registry, tmp_path, folder={name: content, **code})
    assert (report.added, [problem.file.name for problem in report.problems]) == ([], [name])


@pytest.mark.parametrize(
    ("files", "added"),
    [({"manifest.yaml": MANIFEST}, ["greeter"]), ({"agent.py": CODE}, ["folder"]), ({}, [])],
)
def test_another_file_with_an_id_and_a_name_is_named_and_stops_nothing(registry, tmp_path, files, added):
    report = discover(registry, tmp_path, folder={"greeter.yaml": MANIFEST, **files})
    assert (report.added, report.problems[-1].file.name) == (added, "greeter.yaml")


def test_a_file_that_is_named_like_a_manifest_is_mentioned_even_if_it_is_empty(registry, tmp_path):
    report = discover(registry, tmp_path, folder={"agent.py": CODE, "gaia-agent.yaml": ""})
    assert [problem.file.name for problem in report.problems] == ["gaia-agent.yaml"]


def test_an_agents_own_data_is_no_problem(registry, tmp_path):
    files = {"agent.py": CODE, "agent_settings.yaml": "retries: 3\n", "people.yaml": "- id: 1\n  name: Ada\n"}
    report = discover(registry, tmp_path, folder=files)
    assert (report.added, report.problems) == (["folder"], [])
