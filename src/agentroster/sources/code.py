"""A folder's `agent.py` and its neighbours, imported as a package of their own.

They are imported from the bytes that a refresh read, and not from the disk. So an agent never runs half
of an edit or stale bytecode, and the last good version can still be imported after a broken one is saved.
"""

from __future__ import annotations

import ast
import importlib
import itertools
import sys
import traceback
import weakref
from collections.abc import Callable, Mapping
from importlib.abc import SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from agentroster.scopes.context import within
from agentroster.sources.problems import BadFile, Problem

_numbers = itertools.count(1)
_packages: weakref.WeakValueDictionary[str, AgentCode] = weakref.WeakValueDictionary()


class AgentCode(SourceLoader):
    def __init__(self, folder: Path, files: Mapping[Path, bytes]) -> None:
        """Checks the syntax, and that there is a `factory`. It runs nothing."""
        self._folder, self._files = folder, files
        self._package = f"_agentroster_folder_{next(_numbers)}"
        self.last_good: AgentCode | None = None
        """What to fall back on if this version fails to import."""
        self.problem: Problem | None = None
        self.imported = False
        if problems := [problem for file in files if (problem := self._check(file))]:
            raise BadFile(problems)

    def factory(self) -> Callable[..., Any]:
        _packages[self._package] = self
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)
        if self.problem and self.last_good:
            return self.last_good.factory()
        try:
            factory: Callable[..., Any] = importlib.import_module(f"{self._package}.agent").factory
        except (Exception, SystemExit) as error:
            steps = [step for step in traceback.extract_tb(error.__traceback__) if Path(step.filename) in self._files]
            file, line = (Path(steps[-1].filename), steps[-1].lineno) if steps else (self._folder / "agent.py", None)
            missing = f' for "{error.name}"' if isinstance(error, ModuleNotFoundError) else ""
            self.problem = Problem(file, line, f"importing it raised {type(error).__name__}{missing}")
            if self.last_good:
                return self.last_good.factory()
            raise BadFile([self.problem]) from error
        self.imported, self.last_good, self.problem = True, None, None
        return factory

    def exec_module(self, module: ModuleType) -> None:
        with within(None):  # a module is shared by everyone, so it must see nothing of the request that came first
            super().exec_module(module)

    def spec(self, name: str) -> ModuleSpec | None:
        path = self._path(name)
        if not self.is_package(name) and path.with_suffix(".py") not in self._files:
            return None
        inside = [str(path)] if self.is_package(name) else None
        return spec_from_file_location(name, self.get_filename(name), loader=self, submodule_search_locations=inside)

    def is_package(self, name: str) -> bool:
        path = self._path(name)
        is_module = name != self._package and path.with_suffix(".py") in self._files
        return not is_module and any(file.is_relative_to(path) for file in self._files)

    def get_filename(self, name: str) -> str:
        return str(self._path(name) / "__init__.py" if self.is_package(name) else self._path(name).with_suffix(".py"))

    def get_data(self, path: str) -> bytes:
        return self._files.get(Path(path), b"") if path.endswith(".py") else Path(path).read_bytes()

    def _path(self, name: str) -> Path:
        return self._folder.joinpath(*name.split(".")[1:])

    def _check(self, file: Path) -> Problem | None:
        try:
            tree = ast.parse(self._files[file], file)
        except SyntaxError as error:
            return Problem(file, error.lineno, f"invalid Python: {error.msg}")
        except (ValueError, RecursionError, MemoryError):
            return Problem(file, None, "it is not Python in UTF-8, or it nests too deeply")
        names = {getattr(node, field, None) for node in ast.walk(tree) for field in ("name", "asname", "id")}
        if file == self._folder / "agent.py" and names.isdisjoint({"factory", "*"}):
            return Problem(file, 1, "it must define factory(**kwargs), which returns the agent")
        return None


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        code = _packages.get(name.partition(".")[0])
        return code.spec(name) if code else None
