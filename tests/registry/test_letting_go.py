"""What a run was given, and what it returned, is freed when it ends, and not when the garbage collector comes by."""

import gc
import weakref

import anyio
import pytest

from agentroster import Registry, Tenant

pytestmark = pytest.mark.anyio


class Thing:
    pass


@pytest.fixture(autouse=True)
def without_the_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("is_heard", [False, True])
@pytest.mark.parametrize("view", ["agents", "tools"])
async def test_a_calls_result_and_the_runs_credential_are_freed(view, is_heard):
    async def answer(input=None):
        return Thing()

    registry, token = Registry({"acme": Tenant()}), Thing()
    getattr(registry, view).register("answer", answer)
    if is_heard:
        registry.listeners.register("ear", lambda event: None)

    async with registry.run(tenant="acme", credentials={"token": token}):
        left = [weakref.ref(await getattr(registry, view).invoke("answer")), weakref.ref(token)]
    del token

    assert [each() for each in left] == [None, None]


async def test_an_async_generators_instance_is_freed():
    async def session():
        yield Thing()

    registry = Registry()
    registry.stores.register_factory("session", session, lifetime="run")

    async with registry.run():
        left = weakref.ref(await registry.stores.aget("session"))
    await anyio.wait_all_tasks_blocked()

    assert left() is None
