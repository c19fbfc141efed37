"""The pytest plugin: the fixtures `override` and `recorder`, for a suite that defines a `registry` fixture.

pytest imports this in every suite of the environment. So it is outside the package, and imports that late.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from agentroster import Registry
    from agentroster.testing import EventRecorder, plugin

_LOSSES: pytest.StashKey[plugin.Losses] = pytest.StashKey()


@pytest.fixture
def _agentroster_losses(request: pytest.FixtureRequest, registry: Registry) -> None:
    from agentroster.testing.plugin import Losses

    request.node.stash[_LOSSES] = Losses(registry)


@pytest.fixture
def override(registry: Registry, _agentroster_losses: None) -> Iterator[Callable[..., None]]:
    """`override(tools={"name": fake})` replaces components for everyone, until the test ends."""
    from agentroster.testing.plugin import Overrides

    with Overrides(registry) as overrides:
        yield overrides


@pytest.fixture
def recorder(registry: Registry, _agentroster_losses: None) -> Iterator[EventRecorder]:
    """The events of this test, with their content."""
    from agentroster.testing import EventRecorder

    with EventRecorder(registry, content=True) as recorder:
        yield recorder


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    try:
        yield
    finally:
        lost = _lost(item)
    if lost:
        pytest.fail(lost, pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    yield
    lost = _lost(item)  # async listeners may have run only now, as the registry closed
    if _LOSSES in item.stash:
        del item.stash[_LOSSES]
    if lost:
        pytest.fail(lost, pytrace=False)


def _lost(item: pytest.Item) -> str | None:
    return item.stash[_LOSSES].since_last_asked() if _LOSSES in item.stash else None
