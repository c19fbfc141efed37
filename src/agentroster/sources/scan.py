"""Reading one agent's folder, and parsing it only if its bytes have changed."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from agentroster.sources.code import AgentCode
from agentroster.sources.manifests import MAX_BYTES, AgentManifest, check_id, line_of, read_manifest
from agentroster.sources.misnamed import MANIFESTS, meant_as_manifest, unread_manifests
from agentroster.sources.problems import BadFile, Lines, Problem, read_bytes

MAX_PYTHON_FILES = 200


@dataclass(eq=False)
class Scanned:
    """What a folder's files say, before it is known whether the app can use it."""

    folder: Path
    files: dict[Path, bytes] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    remarks: list[Problem] = field(default_factory=list)
    """Problems that do not keep its agent from loading."""
    manifest: AgentManifest | None = None
    manifest_file: Path | None = None
    lines: Lines = field(default_factory=dict)
    code: AgentCode | None = None
    is_empty: bool = False

    def problem(self, path: tuple[str | int, ...], message: str) -> Problem:
        """A problem at a key of the manifest."""
        return Problem(self.manifest_file or self.folder / "agent.py", line_of(self.lines, path), message)


def scan(folder: Path, before: Scanned | None) -> Scanned:
    try:
        names = os.listdir(folder)
        files = _read(folder, names)
    except BadFile as error:
        return Scanned(folder, problems=error.problems)
    except OSError as error:
        return Scanned(folder, problems=[Problem(folder, None, f"it cannot be read: {error.strerror}")])
    if not files:
        message = f"it has no {', '.join(MANIFESTS)} or agent.py"
        scanned = Scanned(folder, problems=[Problem(folder, None, message)], is_empty=True)
    else:
        scanned = before if before and before.files == files else _parse(folder, files)
    scanned.remarks = unread_manifests(folder, names)
    return scanned


def _read(folder: Path, names: list[str]) -> dict[Path, bytes]:
    paths = [folder / name for name in MANIFESTS if name in names]
    if len(paths) > 1:
        raise BadFile.at(paths[1], None, f"the folder has {paths[0].name} too. Keep one of them")
    if not paths and (misnamed := meant_as_manifest(folder, names)):
        raise BadFile(misnamed)
    for parent, subfolders, files in os.walk(folder) if "agent.py" in names else ():
        # Only what can be imported: not ".git", and not a virtual environment.
        subfolders[:] = sorted(n for n in subfolders if n.isidentifier() and not Path(parent, n, "pyvenv.cfg").exists())
        paths += [Path(parent, name) for name in sorted(files) if name.endswith(".py") and name[:-3].isidentifier()]
        if len(paths) > MAX_PYTHON_FILES:
            raise BadFile.at(folder, None, f"it has more than {MAX_PYTHON_FILES} Python files")
    return {path: read_bytes(path, MAX_BYTES) for path in paths}


def _parse(folder: Path, files: dict[Path, bytes]) -> Scanned:
    scanned = Scanned(folder, files, manifest_file=next((path for path in files if path.name in MANIFESTS), None))
    try:
        if scanned.manifest_file:
            scanned.manifest, scanned.lines = read_manifest(files[scanned.manifest_file], scanned.manifest_file)
        else:
            scanned.manifest = AgentManifest(id=check_id(folder.name), name=folder.name, tools=[])
    except BadFile as error:
        scanned.problems += error.problems
    except ValueError as error:
        scanned.problems.append(Problem(folder, None, f"without a manifest its name is its id, and {error}"))
    if folder / "agent.py" in files:
        try:
            scanned.code = AgentCode(folder, {path: data for path, data in files.items() if path.suffix == ".py"})
        except BadFile as error:
            scanned.problems += error.problems
    return scanned
