import time

import pytest

from tests.integrations.redis_server import running


@pytest.fixture
def advance(monkeypatch):
    """Stops the wall clock, and gives a function that moves it on by some seconds."""
    now = time.time()

    def advance(seconds):
        nonlocal now
        now += seconds

    monkeypatch.setattr(time, "time", lambda: now)
    return advance


@pytest.fixture
def redis_server(tmp_path):
    with running(tmp_path) as server:
        yield server
