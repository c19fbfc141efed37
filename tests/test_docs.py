"""Each page's Python blocks run in order, as one program. A `text` block right after one is what it prints."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import agentroster
from agentroster import errors, events, sources, testing
from agentroster.events.kinds import LEVELS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    code, output = ("".join(part) for part in zip(*BLOCK.findall(page.read_text("utf-8")), strict=True))
    (program := tmp_path / "test_page.py").write_text(code, "utf-8")
    is_suite = "def test_" in code
    runner = ["-m", "pytest", "-p", "no:asyncio", "-p", "no:langsmith_plugin"] if is_suite else []
    command = [sys.executable, "-X", "utf8", "-W", "error", *runner, program]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", cwd=tmp_path, timeout=60)
    assert result.returncode == 0, result.stdout + result.stderr
    assert is_suite or (result.stdout, result.stderr) == (output, "")


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`]*`", "", prose_of(page)))
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_every_event_kind_and_public_name_is_documented():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    names = [
        *agentroster.__all__,
        *events.__all__,
        *sources.__all__,
        *testing.__all__,
        *(name for name, cls in vars(errors).items() if isinstance(cls, type) and issubclass(cls, Exception)),
    ]
    assert [name for name in [*LEVELS, *names] if not re.search(rf"`{re.escape(name)}\b", text)] == []


@pytest.mark.parametrize(
    "command", re.findall(r"^uv run (agentroster .*)", (ROOT / "docs/cli.md").read_text(), re.MULTILINE)
)
def test_the_commands_run(command):
    program, *arguments = command.split()
    assert subprocess.check_output([Path(sys.executable).with_name(program), *arguments], cwd=ROOT)
