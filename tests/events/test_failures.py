"""What the log says when a listener fails."""

import errno
import sqlite3
from contextlib import closing, suppress

import pytest

from agentroster import EventFilter

MINE = EventFilter(kinds=["my.*"])


def full_disk(event):
    raise OSError(errno.ENOSPC, "s3cret words", "/logs/s3cret")


def test_a_repeating_failure_is_logged_once_in_a_while_with_its_cause(registry, caplog, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    registry.listeners.register("file", full_disk, filter=MINE)
    with registry:
        for second in range(100):
            now[0] = second
            registry.emit(f"my.kind{second % 2}")
    said = 'listener "file" raised OSError: No space left on device'
    assert [message.partition("\n")[0] for message in caplog.messages] == [
        f"on my.kind0, {said}",
        f"on my.kind0, {said} (60 times)",
        f"{said} (39 times)",
    ]
    assert "in full_disk" in caplog.messages[0]
    assert (registry.events.failures, "s3cret" in caplog.text) == (100, False)


def test_another_listener_or_another_cause_is_logged_at_once(registry, caplog):
    registry.listeners.register("one", full_disk, filter=MINE)
    registry.listeners.register("two", lambda event: 1 / event.payload["n"], filter=MINE)
    for n in (0, "s3cret", 0):
        registry.emit("my.event", payload={"n": n})
    assert len(caplog.messages) == 3


def wrapped(event):
    try:
        full_disk(event)
    except OSError:
        raise RuntimeError("s3cret")  # noqa: B904


def bad_query(event):
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("select * from s3cret")


@pytest.mark.parametrize(
    ("listener", "cause"),
    [(wrapped, "RuntimeError, after OSError: No space left on device"), (bad_query, "OperationalError: SQLITE_ERROR")],
)
def test_the_cause_is_the_listeners_own_and_quotes_no_message(registry, caplog, listener, cause):
    registry.listeners.register("x", listener, filter=EventFilter("run.failed"))
    with suppress(KeyError), registry.run():
        raise KeyError
    assert caplog.messages[0].partition("\n")[0] == f'on run.failed, listener "x" raised {cause}'
    assert "s3cret" not in caplog.text
