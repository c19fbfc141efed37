import pytest

from tests.ledger.postgres import running


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def _postgres():
    with running() as server:
        yield server


@pytest.fixture
def postgres(_postgres):
    _postgres.start()  # a test may have left it down
    return _postgres


@pytest.fixture
def sqlite(tmp_path):
    return f"sqlite:///{tmp_path / 'usage.db'}"


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, sqlite):
    """That of an empty database."""
    return sqlite if request.param == "sqlite" else request.getfixturevalue("postgres").new_database()
