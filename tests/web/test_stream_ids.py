"""The stream's ids resume it, and tell a tenant nothing of the others' events."""

import base64

import anyio
import pytest

from agentroster.events import MemoryLog
from agentroster.integrations.redis import RedisLog
from agentroster.web import create_app
from tests.integrations.redis_server import running, until
from tests.web.test_api import messages, serving
from tests.web.test_history import authorize, run


@pytest.fixture
def server(tmp_path):
    with running(tmp_path) as server:
        yield server


def opening(client, last_id=None):
    """The kinds of message with which acme's stream opens, and its position after them."""
    headers = {"x-who": "acme", **({"last-event-id": last_id} if last_id else {})}
    kinds = []
    with client.stream("GET", "/events/stream", headers=headers) as response:
        for message in messages(response):
            if message.get("event") == "position":
                return kinds, message["id"]
            kinds.append(message.get("event", "event"))
    raise AssertionError("the stream ended")


def test_ids_show_neither_how_many_events_there_are_nor_whether_there_are_more(shared):
    log, ids = MemoryLog(), []
    with serving(create_app(shared, authorize, log=log)) as client:
        for events in (0, 0, 10, 1000):
            if events:
                run(shared, "globex", events)
            ids.append(opening(client)[1])
        epoch = anyio.run(log.head).partition("-")[0]
        assert not any(epoch in id or epoch.encode() in base64.urlsafe_b64decode(id) for id in ids)
        assert (len(set(ids)), len(set(map(len, ids)))) == (4, 1)
        run(shared, "acme")
        assert opening(client, ids[-1])[0] == ["event"] * 2


def test_a_guessed_cursor_is_answered_alike_whether_or_not_the_log_has_reached_it(shared):
    log = MemoryLog()
    with serving(create_app(shared, authorize, log=log)) as client:
        run(shared, "globex", 10)
        epoch = anyio.run(log.head).partition("-")[0]
        for guess in (f"{epoch}-5", f"{epoch}-500", "é".encode("latin-1")):
            assert opening(client, guess)[0] == ["gap"]


def test_an_id_outlives_its_worker_and_is_given_even_when_redis_is_full(shared, server):
    with RedisLog(server.url) as log, serving(create_app(shared, authorize, log=log)) as client:
        run(shared, "acme")
        until(lambda: len(server.stored()) == 2)
        server.client.config_set("maxmemory", 1)
        _, id = opening(client)
        server.client.config_set("maxmemory", 0)
    with RedisLog(server.url) as log, serving(create_app(shared, authorize, log=log)) as client:
        run(shared, "acme", 1)
        until(lambda: len(server.stored()) == 5)
        assert opening(client, id)[0] == ["event"] * 3


def test_a_stream_that_is_open_while_redis_loses_its_data_gives_ids_that_resume(shared, server):
    with RedisLog(server.url) as log, serving(create_app(shared, authorize, log=log)) as client:
        with client.stream("GET", "/events/stream", headers={"x-who": "acme"}) as response:
            stream = messages(response)
            next(stream)
            server.client.flushall()
            run(shared, "acme")
            id = next(message["id"] for message in stream if "run.completed" in message["data"])
        assert opening(client, id)[0] == []
