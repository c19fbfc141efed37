"""The commands under `agentroster new`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from agentroster.cli.output import AsJson, print_json, say
from agentroster.errors import InvalidDefinition
from agentroster.sources.folders import DEFAULT_PATH
from agentroster.sources.manifests import AgentManifest, check_id

commands = typer.Typer(help="Start a new file.", no_args_is_help=True)

_SCHEMA = ".manifest.schema.json"

_MANIFEST = f"""\
# yaml-language-server: $schema=../{_SCHEMA}
manifest_version: 1
id: {{id}}
name: {{name}}
description: What this agent is for.
instructions: |
  Say here how it should behave.
tools: []  # names of the app's tools
models: []  # in order of preference
conversation_starters: []
"""

_CODE = '''\
from agentroster import Registry


def factory(registry: Registry, **kwargs):
    """Returns the agent: a function of the input, or an object with `invoke` or `ainvoke`."""

    async def agent(text):
        return f"You said: {text}"

    return agent
'''


@commands.command()
def agent(
    name: Annotated[str, typer.Argument(help="Its id: lower-case letters, digits and hyphens.")],
    agents: Annotated[Path, typer.Option(metavar="DIR", help="Where to put it.")] = Path(DEFAULT_PATH),
    python: Annotated[bool, typer.Option("--python", help="Add an agent.py.")] = False,
    as_json: AsJson = False,
) -> None:
    """Make an agent's folder, with a manifest that editors can check."""
    try:
        folder = agents.expanduser() / check_id(name)
    except ValueError as error:
        raise InvalidDefinition(f"{name!r} will not do: {error}") from None
    if folder.exists():
        raise InvalidDefinition(f"{folder} exists already")
    title = name.replace("-", " ").capitalize()
    files = {folder / "manifest.yaml": _MANIFEST.format(id=json.dumps(name), name=json.dumps(title))}
    files |= {folder / "agent.py": _CODE} if python else {}
    folder.mkdir(parents=True)
    for file, text in files.items():
        file.write_text(text, "utf-8")
    folder.with_name(_SCHEMA).write_text(json.dumps(AgentManifest.model_json_schema(), indent=2), "utf-8")
    if as_json:
        print_json(list(files))
    else:
        say("\n".join(f"Made {file}" for file in files))
