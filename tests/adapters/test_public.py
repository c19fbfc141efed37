import ast
import re
from pathlib import Path

from agentroster import adapters

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "src/agentroster"
OUTSIDE = ("cli", "integrations", "testing", "web")


def test_every_name_has_a_docstring():
    """The reference is generated from them."""
    named = {name: getattr(adapters, name) for name in adapters.__all__} | {"Send": adapters.Send.__call__}
    assert [name for name, value in named.items() if not value.__doc__] == []


def test_the_recipe_has_under_40_lines():
    assert len((ROOT / "examples/openai_agents.py").read_text("utf-8").splitlines()) < 40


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
