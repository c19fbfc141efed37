"""The library's container, which has what is built in. `open_library` adds a plugin and agent folders to it."""

from pathlib import Path

from dependency_injector import providers

from agentroster import Component, Components, Registry, RegistryContainer
from agentroster.sources import AgentFolder, FolderReport, Plugin
from examples import library
from examples.library.builder import RuleAgent, build
from examples.library.tools import FileSearch, Rag, convert_length

HERE = Path(library.__file__).parent


class Library(RegistryContainer):
    notes = providers.Object(HERE / "notes")

    tools = Components(rag=providers.Factory(Rag, notes), file_search=providers.Factory(FileSearch, notes))
    agents = Components(
        chat=Component(providers.Factory(RuleAgent, ["rag"]), lifetime="app", description="Answers from the notes.")
    )


def open_library() -> tuple[Registry, FolderReport]:
    registry = Library().registry()
    Plugin.load(HERE / "definition.json").install(registry, handlers={"convert-length": convert_length})
    return registry, AgentFolder(registry, HERE / "agents", builder=build, trusted=True).discover()
