"""Hooks for mkdocs, which add the README as the home page, and a page of docstrings for each public module."""

import inspect
import pkgutil
from importlib import import_module
from pathlib import Path

from mkdocs.structure.files import File

import agentroster

README = Path(__file__).parents[1] / "README.md"


def public_names():
    """By module, the names that it offers to users."""
    errors = import_module("agentroster.errors")
    names = {
        "agentroster": agentroster.__all__,
        "agentroster.errors": [name for name, value in vars(errors).items() if is_error(value)],
    }
    for package in (agentroster, import_module("agentroster.integrations")):
        for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            module = import_module(found.name)
            if "._" not in found.name and hasattr(module, "__all__"):
                names[found.name] = module.__all__
    return names


def is_error(value):
    return inspect.isclass(value) and issubclass(value, Exception)


def page_of(module, names):
    entries = "".join(f"::: {module}.{name}\n\n" for name in names)
    return f"# {module.removeprefix('agentroster.')}\n\n{inspect.getdoc(import_module(module))}\n\n{entries}"


def page_of_attributes():
    """Users reach these classes through a registry, and never import them."""
    registry = agentroster.Registry()
    page = "# A registry's attributes\n\n"
    for name in ("models", "catalog", "tenants", "events"):
        cls = type(getattr(registry, name))
        page += f"::: {cls.__module__}.{cls.__name__}\n    options:\n      heading: registry.{name}\n"
        page += f"      toc_label: registry.{name}\n      merge_init_into_class: false\n\n"
    return page


def api_pages():
    pages = {f"api/{module}.md": page_of(module, names) for module, names in public_names().items()}
    return {**pages, "api/attributes.md": page_of_attributes()}


def on_config(config):
    [section] = [entry["API"] for entry in config.nav if isinstance(entry, dict) and "API" in entry]
    section.extend(api_pages())


def on_files(files, config):
    home = README.read_text("utf-8").replace("](docs/", "](")
    for path, content in {"index.md": home, **api_pages()}.items():
        files.append(File.generated(config, path, content=content))
