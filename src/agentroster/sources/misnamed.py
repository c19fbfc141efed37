"""Files in an agent's folder that look like its manifest, but are not named like one."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path

from agentroster.sources.problems import Problem

MANIFESTS = ("manifest.yaml", "manifest.yml", "agent.yaml")
_SNIFFED_BYTES = 2**16

_NEARLY_NAMED = re.compile(r"manifest(?!.*\.(?:py|in)$)|.*\.ya?ml\.txt$|agent\.ya?ml", re.IGNORECASE)
_SAYS_AGENT = re.compile(r".*(?:agent|manifest).*\.(?:ya?ml|json|toml)$", re.IGNORECASE)
_ENDS_LIKE_ONE = re.compile(r".*(?:agent|manifest)\.ya?ml$", re.IGNORECASE)
_YAML = re.compile(r".*\.ya?ml$", re.IGNORECASE)
_TOP_KEY = re.compile(r"""^["']?(id|name)["']?[ \t]*[:=]""", re.MULTILINE)
_JSON_KEY = re.compile(r'"(id|name)"\s{0,9}:')


def meant_as_manifest(folder: Path, names: Iterable[str]) -> list[Problem]:
    """For a folder without a manifest, whose agent would lose its id and `hidden` if it were loaded without these."""
    found = (n for n in names if _NEARLY_NAMED.match(n) or (_SAYS_AGENT.match(n) and "id" in _keys(folder / n)))
    rule = f"a manifest must be named {', '.join(MANIFESTS[:-1])} or {MANIFESTS[-1]}"
    return [Problem(folder / name, None, rule) for name in sorted(found) if not name.startswith(".")]


def unread_manifests(folder: Path, names: Iterable[str]) -> list[Problem]:
    """Those with a manifest's ending or its two required keys. They may be data, so they do not stop the agent."""
    others = (n for n in names if n not in MANIFESTS and not n.startswith("."))
    suspects = (n for n in others if _YAML.match(n) or _SAYS_AGENT.match(n))
    found = (n for n in suspects if _ENDS_LIKE_ONE.match(n) or _keys(folder / n) == {"id", "name"})
    message = f"it looks like a manifest, but only {', '.join(MANIFESTS[:-1])} or {MANIFESTS[-1]} is read"
    return [Problem(folder / name, None, message) for name in sorted(found)]


def _keys(file: Path) -> set[str]:
    """Which of `id` and `name` the file has near its start. It need not be valid."""
    try:
        if not file.is_file():  # a pipe would block for ever
            return set()
        with file.open("rb") as stream:
            data = stream.read(_SNIFFED_BYTES)
    except OSError:
        return set()
    text = "\n".join(data.decode(json.detect_encoding(data), "replace").splitlines())
    return set((_JSON_KEY if text.lstrip().startswith("{") else _TOP_KEY).findall(text))
