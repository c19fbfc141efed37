"""What the library needs of dependency-injector beyond its public API. After an upgrade, look here first."""

import re
from pathlib import Path

from dependency_injector import providers

import agentroster
from agentroster._providers import private
from agentroster._system import di_changes
from agentroster._system.di_changes import DI_CHANGES, root_of


class Echo(private.CustomProvider):
    def provide(self, args, kwargs):
        return args, kwargs


def test_a_call_reaches_provide_unless_the_provider_is_overridden():
    echo = Echo()
    assert echo(1, a=2) == ((1,), {"a": 2})
    with echo.override("fake"):
        assert echo() == "fake"


def test_provide_tells_a_subclass_that_builds_in_its_own_way():
    class Same(providers.Factory):
        pass

    class Own(providers.Factory):
        def _provide(self, args, kwargs): ...

    assert private.provides_as(Same, providers.Factory)
    assert not private.provides_as(Own, providers.Factory)


def test_copy_overridings_gives_a_copy_its_own_overrides():
    echo, copied = Echo(), Echo()
    echo.override("fake")
    echo.copy_overrides_to(copied, {})
    assert copied() == "fake"
    assert copied.last_overriding is not echo.last_overriding


def test_get_root_gives_the_configuration_of_an_option():
    config = providers.Configuration()
    assert root_of(config.a.b) is config


def test_every_override_and_reset_takes_the_lock_that_is_counted():
    config, service = providers.Configuration(), providers.Singleton(dict)
    changes = [
        lambda: service.override("fake"),
        service.reset_last_overriding,
        lambda: providers.Dependency().override(service),
        service.reset_override,
        lambda: config.a.override(1),
        config.reset_cache,
    ]
    for change in changes:
        before = DI_CHANGES.count
        change()
        assert DI_CHANGES.count > before


def test_no_other_file_uses_these_names():
    package = Path(agentroster.__file__).parent
    names = re.compile(r"\b(_provide|_copy_overridings|_get_root|_patched_registry)\b")
    users = {path for path in package.rglob("*.py") if names.search(path.read_text("utf-8"))}
    assert users == {Path(private.__file__), Path(di_changes.__file__)}


def test_no_file_imports_a_private_name_of_di_blinker_or_pydantic():
    package = Path(agentroster.__file__).parent
    imports = re.compile(r"^\s*(?:from|import) (?:dependency_injector|blinker|pydantic|pydantic_core)\b.*\b_\w", re.M)
    assert [path for path in package.rglob("*.py") if imports.search(path.read_text("utf-8"))] == []
