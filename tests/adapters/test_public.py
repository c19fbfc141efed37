import ast
import re
from pathlib import Path

from agentroster import adapters

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "src/agentroster"
OUTSIDE = ("cli", "integrations", "testing", "web")
PAGE = (ROOT / "docs/adapters.md").read_text("utf-8")


def test_every_name_is_documented():
    assert [name for name in adapters.__all__ if not re.search(rf"`(await )?{name}\b", PAGE)] == []


def test_the_recipe_on_the_page_is_the_tested_one_and_has_under_40_lines():
    recipe = (ROOT / "examples/openai_agents.py").read_text("utf-8")
    assert f"```python\n{recipe}```" in PAGE
    assert len([line for line in recipe.splitlines() if line]) < 40


def test_nothing_outside_the_core_touches_a_private_attribute_of_the_registry(registry):
    """`import-linter` checks the imports. A `Registry` needs none to give its internals away."""
    parts = (registry, registry.models, registry.catalog, registry.events, registry.tenants, registry.config)
    private = {name for part in parts for name in dir(part) if re.match("_[a-z]", name)} - {"_registry"}
    paths = [path for folder in OUTSIDE for path in (PACKAGE / folder).rglob("*.py")]
    found = [
        f"{path.relative_to(PACKAGE)}:{node.lineno} {node.attr}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) != "self"
    ]
    assert private and paths and found == []
