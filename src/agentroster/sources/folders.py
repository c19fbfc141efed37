"""`AgentFolder`: keeps a registry's agents in step with a directory of them."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from agentroster._registry.batches import Batches
from agentroster._registry.registry import Registry
from agentroster._system.extras import needs_extra
from agentroster._system.forks import repair_after_fork
from agentroster._values.ids import ComponentId
from agentroster._values.settings import did_you_mean
from agentroster.events.tree import printable
from agentroster.sources.agents import Builder, agent_source, known_tool_source
from agentroster.sources.manifests import DEFAULT_TOOLS, AgentManifest
from agentroster.sources.problems import Problem
from agentroster.sources.scan import Scanned, scan
from agentroster.sources.watching import Watcher

DEFAULT_PATH = "~/.agentroster/agents"

_logger = logging.getLogger("agentroster.folders")


@dataclass(frozen=True)
class FolderReport:
    """What a refresh did, by the ids in the manifests. `problems` has all that are there now, not just new ones."""

    added: list[str]
    changed: list[str]
    removed: list[str]
    problems: list[Problem]


class _Live(NamedTuple):
    scanned: Scanned
    manifest: AgentManifest
    """With the tools that it gets."""


class AgentFolder:
    """Registers each subfolder of `path` as an agent. It needs `agentroster[folders]`.

        folder = AgentFolder(registry, "agents", builder=build_agent)
        report = folder.discover()

    A subfolder has a `manifest.yaml` (or `manifest.yml` or `agent.yaml`), an `agent.py`, or both. With both, the
    manifest describes the agent and the code builds it. Names that start with `.` or `__` are skipped. Without a
    `builder`, a manifest's agent can be listed but not built. `trusted` must be true for `agent.py`, which runs code,
    and for `mcp_servers`, which open connections. Each of `known_tools` is registered when a manifest names it, and
    imported on first use.

    A refresh is atomic, and open runs keep the agent that they have. A bad folder never hides the others, and a broken
    edit keeps the last good version. A folder cannot take the id of another folder, or of an agent that the app
    declares. Every tenant sees the agents, unless it filters them out.

    `agent.py` defines `factory(**kwargs)`. Without a manifest, the folder's name is the id. The folder is imported on
    first use as its own package, with no run open, so read credentials inside functions. A refresh checks only the
    syntax, of up to 200 Python files of 1 MB each. If a new version then fails to import, the last one keeps serving,
    and the next refresh reports the problem.
    """

    def __init__(
        self,
        registry: Registry,
        path: str | os.PathLike[str] = DEFAULT_PATH,
        builder: Builder | None = None,
        trusted: bool = False,
        known_tools: Mapping[str, str] | None = None,
    ) -> None:
        """`builder(manifest, registry)` makes an agent from a manifest. `known_tools` maps names to `module:attr`."""
        with needs_extra("folders"):
            import watchfiles  # noqa: F401
            import yaml  # noqa: F401
        if not isinstance(trusted, bool):
            raise TypeError(f"trusted is True or False, not {trusted!r}")
        self.path = Path(path).expanduser().absolute()
        self._is_default = path == DEFAULT_PATH
        self._batches = Batches(registry)
        self._builder, self._trusted = builder, trusted
        self._known = {ComponentId(name, "tool"): location for name, location in (known_tools or {}).items()}
        self._scanned: dict[Path, Scanned] = {}
        self._live: dict[str, _Live] = {}
        self._renew_lock()
        repair_after_fork(self, AgentFolder._renew_lock)

    def refresh(self) -> FolderReport:
        """Read the directory, and apply all that has changed at once. It runs no folder's code.

        The logger `agentroster.folders` gets what has changed as information, and each problem as a warning. A file
        that looks like a manifest under another name is a problem.
        """
        report = self._refresh()
        for change in ("added", "changed", "removed"):
            if ids := getattr(report, change):
                _logger.info("agents %s from %s: %s", change, self.path, ", ".join(ids))
        for problem in report.problems:
            _logger.warning("%s", printable(str(problem)))
        return report

    discover = refresh

    def _refresh(self) -> FolderReport:
        with self._lock:
            try:
                with os.scandir(self.path) as entries:
                    found = sorted((e.name, e.is_dir()) for e in entries if not e.name.startswith((".", "__")))
            except OSError as error:
                problem = Problem(self.path, None, f"the directory cannot be read: {error.strerror}")
                unused = self._is_default and isinstance(error, FileNotFoundError) and not self._live
                return FolderReport([], [], [], [] if unused else [problem])
            folders = [self.path / name for name, is_dir in found if is_dir]
            self._scanned = {folder: scan(folder, self._scanned.get(folder)) for folder in folders}
            chosen, problems = self._choose()
            loose = (name for name, is_dir in found if not is_dir and name.endswith((".yaml", ".yml", "agent.py")))
            problems += [
                Problem(self.path / name, None, "it is not read: each agent has a subfolder") for name in loose
            ]
            return self._apply(chosen, problems)

    def watch(self, on_refresh: Callable[[FolderReport], object] | None = None) -> Watcher:
        """Refresh now and at each change, in a thread, until the end of a `with` block or `stop()`."""
        if self._is_default:
            self.path.mkdir(parents=True, exist_ok=True)
        return Watcher(self.path, self.refresh, on_refresh)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def _choose(self) -> tuple[dict[str, _Live], list[Problem]]:
        """For each folder its current version or, if that has a problem, its last good one."""
        last_good = {live.scanned.folder: live for live in self._live.values()}
        offers, problems = [], []
        for folder, scanned in self._scanned.items():
            faults = scanned.problems or list(self._faults(scanned))
            problems += (
                faults + scanned.remarks + ([scanned.code.problem] if scanned.code and scanned.code.problem else [])
            )
            if not faults and scanned.manifest:
                offers.append(_Live(scanned, self._with_tools(scanned.manifest)))
            elif folder in last_good and not scanned.is_empty:
                offers.append(last_good[folder])
        chosen: dict[str, _Live] = {}
        # The folder that has an id keeps it, so that a copy cannot take an agent over.
        holders = {id: live.scanned.folder for id, live in self._live.items()}
        losers: list[_Live] = []
        for offer in sorted(offers, key=lambda offer: holders.get(offer.manifest.id) != offer.scanned.folder):
            if (holder := chosen.setdefault(offer.manifest.id, offer)) is not offer:
                problems.append(offer.scanned.problem(("id",), f"{holder.scanned.folder.name} has this id already"))
                losers += filter(None, [last_good.get(offer.scanned.folder)])
        chosen = {live.manifest.id: live for live in losers} | chosen
        return {id: live for id, live in chosen.items() if not self._batches.is_foreign(_agent(id))}, problems

    def _faults(self, scanned: Scanned) -> Iterator[Problem]:
        manifest = scanned.manifest
        assert manifest is not None
        if self._batches.is_foreign(_agent(manifest.id)):
            yield scanned.problem(("id",), f'the app has an agent "{manifest.id}", and a folder cannot replace it')
        for id, live in self._live.items() if scanned.manifest_file is None else ():
            if live.scanned.folder == scanned.folder and id != manifest.id:  # a new id would get past deny lists
                yield scanned.problem((), f'the manifest is gone. Restore it, or rename the folder to "{id}"')
        if scanned.code and not self._trusted:
            yield Problem(scanned.folder / "agent.py", 1, "it would run code, which needs trusted=True")
        if manifest.mcp_servers and not self._trusted:
            yield scanned.problem(("mcp_servers",), "mcp_servers open connections, which needs trusted=True")
        for number, name in enumerate(manifest.tools if "tools" in manifest.model_fields_set else ()):
            if not self._offers(name):
                known = [*(id.ref for id in self._known), *(d.id.ref for d in self._batches.registry.root.tools.list())]
                yield scanned.problem(("tools", number), f'the app has no tool "{name}".{did_you_mean(name, known)}')

    def _offers(self, tool: str) -> bool:
        return (id := ComponentId(tool, "tool")) in self._known or self._batches.sees(id)

    def _with_tools(self, manifest: AgentManifest) -> AgentManifest:
        if "tools" in manifest.model_fields_set:
            return manifest
        return manifest.model_copy(update={"tools": [name for name in DEFAULT_TOOLS if self._offers(name)]})

    def _apply(self, chosen: dict[str, _Live], problems: list[Problem]) -> FolderReport:
        batches, before = self._batches, self._live
        fresh = {id: live for id, live in chosen.items() if before.get(id) != live or not batches.owns(_agent(id))}
        gone = sorted(before.keys() - chosen.keys())
        sources: dict[ComponentId, Any] = {}
        for id, (scanned, manifest) in fresh.items():
            if scanned.code and id in before and (old := before[id].scanned.code) and old is not scanned.code:
                scanned.code.last_good = old if old.imported else old.last_good
            sources[_agent(id)] = agent_source(scanned, manifest, self._builder, batches.registry)
            for tool in (ComponentId(name, "tool") for name in manifest.tools):
                if tool in self._known and not batches.sees(tool):
                    sources[tool] = known_tool_source(self._known[tool], batches.registry)
        batches.commit(sources, [_agent(id) for id in gone])
        self._live = chosen
        return FolderReport(sorted(fresh.keys() - before), sorted(fresh.keys() & before), gone, problems)


def _agent(id: str) -> ComponentId:
    return ComponentId(id, "agent")
