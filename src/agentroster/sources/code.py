"""One version of a folder's `agent.py`: checked when it is read, and imported on first use."""

from __future__ import annotations

import ast
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from agentroster.sources.packages import Package
from agentroster.sources.problems import BadFile, Problem


class AgentCode:
    def __init__(self, folder: Path, files: Mapping[Path, bytes]) -> None:
        """Checks the syntax, and that there is a `factory`. It runs nothing."""
        self._folder, self._files = folder, files
        self._package = Package(folder, files, self)
        self.last_good: AgentCode | None = None
        """What to fall back on if this version fails to import."""
        self.problem: Problem | None = None
        self.imported = False
        if problems := [problem for file in files if (problem := self._check(file))]:
            raise BadFile(problems)

    def factory(self) -> Callable[..., Any]:
        if self.problem and self.last_good:
            return self.last_good.factory()
        try:
            factory: Callable[..., Any] = self._package.load("agent").factory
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
