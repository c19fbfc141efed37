"""From the options `--app`, `--agents`, `--plugin` and `--tenant` to a registry. It builds no component."""

from __future__ import annotations

import logging
import os
import pkgutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import anyio
import typer
from dependency_injector import containers

from agentroster import Registry
from agentroster.adapters import pin_tenant, registry_in, unlock
from agentroster.cli.output import say
from agentroster.errors import InvalidDefinition, RegistryError
from agentroster.sources import AgentFolder, Plugin, Problem
from agentroster.sources.problems import BadFile

App = Annotated[
    str | None,
    typer.Option("--app", metavar="MODULE:NAME", help="A container or a registry, or a function that returns one."),
]
Agents = Annotated[list[Path] | None, typer.Option("--agents", metavar="DIR", help="A directory of agent folders.")]
Plugins = Annotated[list[Path] | None, typer.Option("--plugin", metavar="FILE", help="A plugin's definition.json.")]
TenantId = Annotated[str | None, typer.Option("--tenant", metavar="ID", help="Show what this tenant sees.")]


@dataclass
class Loaded:
    registry: Registry
    """Bound to the tenant, or else to the app."""
    problems: list[Problem]


_NO_LOG = logging.NullHandler()  # the commands print a folder's problems themselves


def load(app: str | None, agents: list[Path] | None, plugins: list[Path] | None, tenant: str | None) -> Loaded:
    if not (app or agents or plugins):
        raise InvalidDefinition("say what to look at, with --app, --agents or --plugin")
    # Without an app, a plugin's credentials are left to the tenants of whichever app will install it.
    registry, problems = import_registry(app) if app else Registry(tenants={}), []
    unlock(registry)  # this copy serves no request
    for path in (*(plugins or ()), *(agents or ())):
        path.expanduser().stat()  # a mistyped path is a fault of the command line, and not a finding
    for file in plugins or ():
        try:
            Plugin.load(file).install(registry)
        except BadFile as error:
            problems += error.problems
        except RegistryError as error:
            problems.append(Problem(file, None, str(error)))
    logging.getLogger("agentroster.folders").addHandler(_NO_LOG)
    for directory in agents or ():  # trusted, since nothing is built here, and so no folder's code runs
        problems += AgentFolder(registry, directory, trusted=True).discover().problems
    if tenant is None:
        return Loaded(registry.root, problems)
    return Loaded(anyio.run(pin_tenant, registry, tenant), problems)


def load_and_warn(
    app: str | None, agents: list[Path] | None, plugins: list[Path] | None, tenant: str | None
) -> Registry:
    loaded = load(app, agents, plugins, tenant)
    for problem in loaded.problems:
        say(problem, style="yellow", error=True)
    return loaded.registry


def import_registry(location: str) -> Registry:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    if ":" not in location:
        raise InvalidDefinition(f"--app is MODULE:NAME, as in myapp.containers:App, not {location!r}")
    try:
        found: Any = pkgutil.resolve_name(location)
    except (ImportError, AttributeError, ValueError) as error:
        raise InvalidDefinition(f"cannot import {location}: {error}") from None
    found = found() if callable(found) else found
    if isinstance(found, containers.DynamicContainer):
        found = registry_in(found)
    if not isinstance(found, Registry):
        raise InvalidDefinition(f"{location} is not a Registry, or a container that has exactly one")
    return found
