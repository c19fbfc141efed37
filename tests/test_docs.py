"""A page's Python blocks run in order, as one program. A `text` block right after one is what it prints."""

import ast
import inspect
import re
import runpy
import subprocess
import sys
import textwrap
from importlib import import_module
from pathlib import Path

import pytest

from agentroster.events.kinds import LEVELS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)
MAX_WORDS = 16_000


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def programs():
    for page in PAGES:
        blocks = BLOCK.findall(page.read_text("utf-8"))
        if page.name == "tutorial.md":  # each of its steps must run alone
            for step, (code, output) in enumerate(blocks, 1):
                yield pytest.param(code, output, id=f"{name_of(page)}-{step}")
        elif blocks:
            code, output = ("".join(part) for part in zip(*blocks, strict=True))
            yield pytest.param(code, output, id=name_of(page))


@pytest.mark.parametrize(("code", "output"), list(programs()))
def test_the_examples_run(code, output, tmp_path):
    (program := tmp_path / "test_page.py").write_text(code, "utf-8")
    is_suite = "def test_" in code
    runner = ["-m", "pytest", "-p", "no:asyncio", "-p", "no:langsmith_plugin"] if is_suite else []
    command = [sys.executable, "-X", "utf8", "-W", "error", *runner, program]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", cwd=tmp_path, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert is_suite or (result.stdout, result.stderr) == (output, "")


@pytest.mark.parametrize(
    "command",
    re.findall(r"^uv run (agentroster .*)", (ROOT / "docs/reference/operating.md").read_text("utf-8"), re.MULTILINE),
)
def test_the_commands_run(command):
    program, *arguments = command.split()
    assert subprocess.check_output([Path(sys.executable).with_name(program), *arguments], cwd=ROOT)


def test_the_handwritten_pages_stay_short():
    """A word is whatever stands between spaces, so code and the bars of tables count too."""
    words = {name_of(page): len(page.read_text("utf-8").split()) for page in PAGES}
    assert sum(words.values()) < MAX_WORDS, words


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


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`]*`", "", prose_of(page)))
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_every_event_kind_is_in_the_reference():
    text = (ROOT / "docs/reference/events.md").read_text("utf-8")
    assert [kind for kind in LEVELS if f"`{kind}`" not in text] == []


def lacks_a_docstring(value):
    """It reads the source, since a dataclass makes up a `__doc__`."""
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        return False
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(value))).body
    return ast.get_docstring(definition) is None


def test_every_name_on_the_api_pages_has_a_docstring():
    public_names = runpy.run_path(str(ROOT / "docs/generate.py"))["public_names"]()
    assert "Registry" in public_names["agentroster"]
    assert [
        f"{module}.{name}"
        for module, names in public_names.items()
        for name in names
        if lacks_a_docstring(getattr(import_module(module), name))
    ] == []
