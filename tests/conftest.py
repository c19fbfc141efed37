import threading

import anyio.lowlevel
import anyio.to_thread
import pytest

from agentroster import Registry, Tenant


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def registry():
    """A registry without tenants."""
    return Registry()


@pytest.fixture
def tenants():
    return {
        "acme": Tenant(credentials={"key": "acme-key-123"}, configurable={"region": "eu"}),
        "globex": Tenant(credentials={"key": "globex-key-456"}, configurable={"region": "us"}),
    }


@pytest.fixture
def shared(tenants):
    """A registry that serves acme and globex."""
    return Registry(tenants=tenants)


class Ledger:
    """Makes generator factories, and notes what they open and close."""

    def __init__(self):
        self.opened, self.closed, self.errors = [], [], []

    def settle(self):
        """Waits for the teardowns that are going on in the background, and returns all that is closed."""
        for thread in threading.enumerate():
            if thread.name == "agentroster-teardown":
                thread.join(10)
        return self.closed

    async def asettle(self):
        return await anyio.to_thread.run_sync(self.settle)

    def sync(self, name, fail=None):
        def factory(**parts):
            self.opened.append(name)
            try:
                yield {"name": name, **parts}
            except BaseException as error:
                self.errors.append((name, error))
                raise
            finally:
                self.closed.append(name)
                if fail:
                    raise fail

        return factory

    def later(self, name, fail=None):
        async def factory(**parts):
            await anyio.lowlevel.checkpoint()
            self.opened.append(name)
            try:
                yield {"name": name, **parts}
            except BaseException as error:
                self.errors.append((name, error))
                raise
            finally:
                await anyio.lowlevel.checkpoint()
                self.closed.append(name)
                if fail:
                    raise fail

        return factory


@pytest.fixture
def ledger():
    return Ledger()
