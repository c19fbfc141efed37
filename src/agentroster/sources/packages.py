"""A folder's Python files, imported as a package of their own.

They are imported from the bytes that a refresh read, and not from the disk. So an agent never runs half
of an edit or stale bytecode, and the last good version can still be imported after a broken one is saved.
"""

from __future__ import annotations

import importlib
import itertools
import sys
import weakref
from collections.abc import Mapping
from importlib.abc import SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from agentroster._scopes.context import within

_numbers = itertools.count(1)
_packages: weakref.WeakValueDictionary[str, Package] = weakref.WeakValueDictionary()


class Package(SourceLoader):
    """Its modules stay in `sys.modules` while `owner` lives, and in memory while any of their code is held."""

    def __init__(self, folder: Path, files: Mapping[Path, bytes], owner: object) -> None:
        self._folder, self._files, self._owner = folder, files, weakref.ref(owner)
        self._package = f"_agentroster_folder_{next(_numbers)}"
        self._modules: dict[str, ModuleType] = {}

    def load(self, module: str) -> ModuleType:
        if self._package not in _packages:
            _unload_ownerless()
            _packages[self._package] = self
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)
        return importlib.import_module(f"{self._package}.{module}")

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._modules.get(spec.name)  # an old agent that imports late gets the modules that it had

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ not in self._modules:
            with within(None):  # a module is shared by everyone, so it must see nothing of the request that came first
                super().exec_module(module)
            self._modules[module.__name__] = module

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


def _unload_ownerless() -> None:
    """Not a finaliser, which could change `sys.modules` while any other code walks it."""
    for reference in _packages.valuerefs():
        if (package := reference()) and package._owner() is None:
            for name in list(package._modules):
                sys.modules.pop(name, None)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package = _packages.get(name.partition(".")[0])
        return package.spec(name) if package else None
