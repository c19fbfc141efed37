"""A run stays alive in the Redis log for as long as a process has it open."""

from datetime import UTC, datetime, timedelta

import anyio
import pytest

from agentroster.integrations.redis import RedisLog
from tests.integrations.redis_server import PATIENCE, running

pytestmark = pytest.mark.anyio

LONG_AGO = datetime.now(UTC) - timedelta(hours=1)


@pytest.fixture
def url(tmp_path):
    with running(tmp_path) as server:
        yield server.url


async def until_abandoned(log, ids, expected):
    with anyio.fail_after(PATIENCE):
        while await log.abandoned(dict.fromkeys(ids, LONG_AGO)) != expected:
            await anyio.sleep(0.01)


async def test_a_quiet_run_is_abandoned_only_once_its_process_has_stopped(url, registry):
    with RedisLog(url, lease=0.6) as worker, RedisLog(url, lease=0.6) as reader:
        registry.events.record(worker)
        async with registry.run() as run:
            ids = [run.config.run_id, "of a dead worker"]
            await until_abandoned(reader, ids, {"of a dead worker"})
            worker.close()
            await until_abandoned(reader, ids, set(ids))


async def test_a_run_that_was_heard_of_lately_needs_no_lease(url):
    with RedisLog(url, lease=600) as log:
        assert await log.abandoned({"new": datetime.now(UTC), "old": LONG_AGO}) == {"old"}
