"""Discovering agent folders, and refusing hostile files: `uv run python -m tests.benchmarks.folders`."""

import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

from agentroster import Registry
from agentroster.errors import InvalidDefinition
from agentroster.sources import AgentFolder, Plugin, plain_yaml
from tests.benchmarks.timing import describe_machine, interleaved, report

HOSTILE = {
    "an alias bomb": "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 30)),
    "5,000 levels": "[" * 5000 + "]" * 5000,
    "100 MB": " " * 100 * 2**20,
}


def fill(root, manifests):
    for number, text in enumerate(manifests):
        (root / f"agent-{number}").mkdir(parents=True)
        (root / f"agent-{number}" / "manifest.yaml").write_text(text)
    return root


def discovering(root):
    return lambda count: AgentFolder(Registry(), root).discover()


def loading(file):
    def load(count):
        with suppress(InvalidDefinition):
            Plugin.load(file)

    return load


def main(scratch):
    describe_machine("pyyaml")
    text = "id: agent-{}\nname: An agent\ninstructions: Be brief.\nmodels: [fast]\n"
    roots = {size: fill(scratch / str(size), map(text.format, range(size))) for size in (100, 300, 1000)}
    contenders = {f"{size} folders": (discovering(root), size) for size, root in roots.items()}
    report("Discovery, per folder", interleaved(contenders, rounds=11), "100 folders")

    (folder := AgentFolder(Registry(), roots[1000])).discover()
    with mock.patch.object(plain_yaml, "parse", wraps=plain_yaml.parse) as parse:
        samples = interleaved({"1000 folders": (lambda count: folder.refresh(), 1000)}, rounds=11)
    report(f"A refresh with no change, per folder ({parse.call_count} manifests parsed)", samples, "1000 folders")

    contenders = {}
    for name, text in HOSTILE.items():
        root = fill(scratch / name, [text])
        contenders[f"a manifest: {name}"] = discovering(root), 1
        contenders[f"a definition: {name}"] = loading(root / "agent-0" / "manifest.yaml"), 1
    report("Refusing", interleaved(contenders, rounds=5), "a manifest: 100 MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
