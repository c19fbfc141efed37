"""What works with the core's install alone, and what the rest says. Each program has all other libraries hidden."""

import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
INTEGRATIONS = ROOT / "src/agentroster/integrations"


def installed_by(requirements):
    """The names of the distributions that these bring, at any depth."""
    names = set()
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            names.add(canonicalize_name(requirement.name))
            names |= installed_by(metadata.requires(requirement.name) or [])
    return names


@pytest.fixture(scope="module")
def run_with_the_core():
    core = installed_by(PROJECT["dependencies"]) | {"agentroster"}
    hidden = [
        module
        for module, distributions in metadata.packages_distributions().items()
        if core.isdisjoint(map(canonicalize_name, distributions)) and module not in sys.stdlib_module_names
    ]

    def run(code):
        program = f"import sys\nsys.modules.update(dict.fromkeys({hidden!r}))\n{code}"
        return subprocess.run([sys.executable, "-c", program], capture_output=True, encoding="utf-8", cwd=ROOT)

    return run


def test_the_core_invokes_prices_and_loads_plugins_without_an_extra(run_with_the_core):
    result = run_with_the_core("""
import asyncio
import agentroster.adapters, agentroster.testing
from agentroster import Registry
from agentroster.sources import Plugin

registry = Registry()
Plugin.load("tests/samples/definition.json").install(registry)
registry.tools.register("double", lambda number: 2 * number, schema={"type": "object"})
print(asyncio.run(registry.tools.invoke("double", {"number": 4})))
print(registry.catalog.cost("openai", "gpt-4.1", input_tokens=1000) > 0)
""")
    assert (result.stdout, result.stderr) == ("8\nTrue\n", "")


def test_each_integration_needs_no_extra_or_names_its_own(run_with_the_core):
    modules = [path for path in INTEGRATIONS.glob("*.py") if "__all__" in path.read_text("utf-8")]
    packages = [path.parent for path in INTEGRATIONS.glob("*/__init__.py")]
    names = sorted(path.stem for path in modules + packages)
    result = run_with_the_core(f"""
for name in {names!r}:
    try:
        __import__("agentroster.integrations." + name)
    except ImportError as error:
        print(name, str(error).split()[-1])
""")
    extras = {name: name.replace("_", "-") for name in names}
    assert result.stdout.splitlines() == [
        f'{name} "agentroster[{extra}]"' for name, extra in extras.items() if extra in PROJECT["optional-dependencies"]
    ]


@pytest.mark.parametrize(
    ("extra", "code"),
    [
        ("web", "import agentroster.web"),
        ("folders", "import agentroster.sources; agentroster.sources.AgentFolder(agentroster.Registry(), 'agents')"),
    ],
)
def test_a_feature_names_its_extra(run_with_the_core, extra, code):
    assert extra in PROJECT["optional-dependencies"]
    assert run_with_the_core(code).stderr.endswith(f'install "agentroster[{extra}]"\n')


def test_the_command_names_its_extra_in_one_line(run_with_the_core):
    result = run_with_the_core(f"import pkgutil; pkgutil.resolve_name({PROJECT['scripts']['agentroster']!r})()")
    [line] = result.stderr.splitlines()
    assert result.returncode == 2
    assert line.endswith('install "agentroster[cli]"')
