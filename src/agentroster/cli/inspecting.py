"""The commands that look at a registry: list, describe, explain, check, graph, snapshot and diff."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from agentroster import Registry, Snapshot
from agentroster._system.files import write_whole
from agentroster._values.faults import word_faults
from agentroster._values.ids import KINDS, VIEWS, ComponentId
from agentroster._values.settings import did_you_mean
from agentroster.adapters import has_tenants, known_tenants
from agentroster.cli.loading import Agents, App, Plugins, TenantId, load, load_and_warn
from agentroster.cli.output import FOUND, AsJson, print_diff, print_json, print_table, say
from agentroster.errors import ComponentNotFound, InvalidDefinition, InvalidName
from agentroster.models.snapshots import read_json
from agentroster.sources import Problem

commands = typer.Typer()

_Id = Annotated[str, typer.Argument(help="Such as tool:refund. The kind may be left out if the name is unique.")]


@commands.command("list")
def list_(
    kind: Annotated[str | None, typer.Argument(help="Only this kind, such as tools.")] = None,
    hidden: Annotated[bool, typer.Option("--hidden", help="Include hidden components.")] = False,
    app: App = None,
    agents: Agents = None,
    plugin: Plugins = None,
    tenant: TenantId = None,
    as_json: AsJson = False,
) -> None:
    """List the components, and the layer that supplies each."""
    if kind is not None and (kind := KINDS.get(kind, kind)) not in VIEWS:
        raise InvalidDefinition(f"{kind!r} is not a kind. They are: {', '.join(KINDS)}")
    records = load_and_warn(app, agents, plugin, tenant).snapshot().components
    shown = [r for r in records if kind in (None, r.id.kind) and (hidden or not r.metadata.get("hidden"))]
    if as_json:
        print_json(shown)
    elif not shown:
        say("No components.")
    else:
        rows = (
            (
                r.id,
                r.layer,
                "required" if r.required else r.lifetime or "object",
                r.metadata.get("description", "").split("\n")[0],
            )
            for r in shown
        )
        print_table(["ID", "LAYER", "LIFETIME", "DESCRIPTION"], rows)


@commands.command()
def describe(
    id: _Id,
    app: App = None,
    agents: Agents = None,
    plugin: Plugins = None,
    tenant: TenantId = None,
    as_json: AsJson = False,
) -> None:
    """Show one component's metadata, dependencies and schemas."""
    registry = load_and_warn(app, agents, plugin, tenant)
    found = registry.resolve(_with_kind(id, registry)).id
    record = next(record for record in registry.snapshot().components if record.id == found)  # which has no secrets
    if as_json:
        return print_json(record)
    fields = record.model_dump(mode="json")
    fields |= fields.pop("metadata")
    return print_table(["", ""], [(name, _shown(value)) for name, value in fields.items() if value], header=False)


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return json.dumps(value, indent=2, ensure_ascii=False)
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


@commands.command()
def explain(
    id: _Id,
    app: App = None,
    agents: Agents = None,
    plugin: Plugins = None,
    tenant: TenantId = None,
    as_json: AsJson = False,
) -> None:
    """Say which layer supplies a component, in which version, and who shares it. Or say what denies it."""
    registry = load_and_warn(app, agents, plugin, tenant)
    explanation = registry.explain(_with_kind(id, registry), denied=True)
    if as_json:
        return print_json(explanation)
    shadowed = f", in place of the {' and the '.join(explanation.shadows)}'s" if explanation.shadows else ""
    who = {"tenant": "one tenant", "run": "one run and its children"}.get(explanation.shared_by, explanation.shared_by)
    rows = [
        ("component", " -> ".join([*explanation.aliases, explanation.id])),
        ("supplied by", f"the {explanation.layer}{shadowed}"),
    ]
    if explanation.version:
        rows.append(("version", f"{explanation.id.version}, as {explanation.version.why}"))
    if explanation.refusal:
        rows += [("denied by", f"the {explanation.refusal.layer}"), ("because", explanation.refusal.why)]
    else:
        rows += [("shared by", who), ("because", explanation.why)]
    return print_table(["", ""], rows, header=False)


def _with_kind(id: str, registry: Registry) -> str:
    if ":" in id:
        return id
    found = [ComponentId(id, kind) for kind in VIEWS if _is_registered(f"{kind}:{id}", registry)]
    if len(found) > 1:
        raise InvalidDefinition(f"say which is meant: {' or '.join(found)}")
    if not found:
        names = (record.id.ref for record in registry.snapshot().components)
        raise ComponentNotFound(f'no component is called "{id}" here.{did_you_mean(id, names)}')
    return found[0]


def _is_registered(ref: str, registry: Registry) -> bool:
    """Even if it is denied here."""
    try:
        registry.explain(ref, denied=True)
    except (ComponentNotFound, InvalidName):
        return False
    return True


@commands.command()
def check(
    app: App = None, agents: Agents = None, plugin: Plugins = None, tenant: TenantId = None, as_json: AsJson = False
) -> None:
    """Print every problem. It runs no folder's code and builds nothing."""
    loaded = load(app, agents, plugin, tenant)
    errors = loaded.registry.validate(None if tenant is None else [tenant])
    problems = [*loaded.problems, *(Problem(None, None, str(error)) for error in errors)]
    if as_json:
        print_json([problem._asdict() for problem in problems])
    else:
        for problem in problems:
            say(problem)
        say(f"Problems: {len(problems)}." if problems else "No problems.", style="red" if problems else "green")
        if app and tenant is None and has_tenants(loaded.registry) and not known_tenants(loaded.registry):
            say("No tenant was checked, since the app lists none. Name one with --tenant.", style="yellow")
    raise typer.Exit(FOUND if problems else 0)


@commands.command()
def graph(
    app: App = None, agents: Agents = None, plugin: Plugins = None, tenant: TenantId = None, as_json: AsJson = False
) -> None:
    """Print the dependency graph, as a Mermaid flowchart."""
    taken = load_and_warn(app, agents, plugin, tenant).snapshot()
    if as_json:
        print_json({record.id: record.dependencies for record in taken.components})
    else:
        print(taken.mermaid(), end="")


@commands.command()
def snapshot(
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Write it to this file.")] = None,
    app: App = None,
    agents: Agents = None,
    plugin: Plugins = None,
    tenant: TenantId = None,
    as_json: AsJson = False,
) -> None:
    """Print a sorted record of the components, without secrets. It is always JSON."""
    taken = load_and_warn(app, agents, plugin, tenant).snapshot()
    if out:
        write_whole(out, taken.model_dump_json(indent=2).encode() + b"\n")
    else:
        print_json(taken)


@commands.command()
def diff(
    old: Annotated[Path, typer.Argument(help="A snapshot.")],
    new: Annotated[Path | None, typer.Argument(help="Another. Without it, the registry as it is now.")] = None,
    app: App = None,
    agents: Agents = None,
    plugin: Plugins = None,
    tenant: TenantId = None,
    as_json: AsJson = False,
) -> None:
    """Show what has changed since a snapshot."""
    after = _read_snapshot(new) if new else load_and_warn(app, agents, plugin, tenant).snapshot()
    print_diff(after.diff(_read_snapshot(old)), as_json)


def _read_snapshot(file: Path) -> Snapshot:
    try:
        return Snapshot.model_validate(read_json(file))
    except ValidationError as error:
        raise InvalidDefinition(f"{file} is not a snapshot of version 1 ({word_faults(error.errors()[:1])})") from None
