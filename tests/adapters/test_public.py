import re
from pathlib import Path

from agentroster import adapters

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/adapters.md").read_text("utf-8")


def test_every_name_is_documented():
    assert [name for name in adapters.__all__ if not re.search(rf"`(await )?{name}\b", PAGE)] == []


def test_the_recipe_on_the_page_is_the_tested_one_and_has_under_40_lines():
    recipe = (ROOT / "examples/openai_agents.py").read_text("utf-8")
    assert f"```python\n{recipe}```" in PAGE
    assert len([line for line in recipe.splitlines() if line]) < 40
