import logging
from pathlib import Path

import pytest

from agentroster.errors import InvalidDefinition
from agentroster.events import ConsoleListener, JsonlListener, LogListener, read_events, sinks
from agentroster.testing import deterministic

SAMPLE = Path(__file__).parents[1] / "samples" / "events_v1.jsonl"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "events.jsonl"


@pytest.mark.anyio
async def test_version_1_is_written_and_opens_whole(shared, log):
    shared.tools.register("crm/search@2", lambda query: [1, 2])
    shared.listeners.register("file", JsonlListener(log))
    log.unlink()  # as when it is rotated
    with deterministic(shared):
        async with shared.run(tenant="acme", user="zoë", thread_id="t-17", tags=["support"], metadata={"ticket": 17}):
            await shared.tools.invoke("crm/search", {"query": "x"})
    assert log.read_bytes() == SAMPLE.read_bytes()
    assert [event.model_dump_json() for event in read_events(SAMPLE)] == SAMPLE.read_text("utf-8").splitlines()
    assert log.stat().st_mode & 0o077 == 0


def test_the_reader_gets_past_a_line_torn_at_any_byte_also_after_more_is_appended(log, caplog):
    events, whole = list(read_events(SAMPLE)), SAMPLE.read_bytes()
    for size in range(whole.rindex(b'{"version"') + 1, len(whole) - 1):
        log.write_bytes(whole[:size])
        assert list(read_events(log)) == events[:3]
        JsonlListener(log)(events[3])
        assert list(read_events(log)) == events
    assert "line 4 is cut short" in caplog.text


def test_a_bom_crlf_and_blank_lines_change_nothing(log):
    log.write_bytes(b"\xef\xbb\xbf" + SAMPLE.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert list(read_events(log)) == list(read_events(SAMPLE))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'{"version":1,"id":"id-2"', b'{"version":2,"id":"id-2"', "line 2.*version"),
        (b'{"version":1,"id":"id-3"', b"not json", "line 3.*Invalid JSON"),
        ("ë".encode(), b"\xeb", "line 1.*UTF-8"),
        (b'{"version":1,"id":"id-1"', b'{\n"version":1,"id":"id-1"', "line 2.*one line of JSON"),
        (b'"ticket":17', b'"ticket":' + b"[" * 5000, "line 1.*recursion"),
    ],
)
def test_any_other_fault_is_an_error_with_its_line(log, old, new, cause):
    log.write_bytes(SAMPLE.read_bytes().replace(old, new))
    with pytest.raises(InvalidDefinition, match=cause):
        list(read_events(log))


def test_a_line_past_the_limit_is_refused(log):
    log.write_bytes(b"x" * (sinks.MAX_LINE + 1))
    with pytest.raises(InvalidDefinition, match="line 1: longer than"):
        list(read_events(log))


def test_the_log_and_the_console_get_one_line_for_each_event(shared, caplog, capsys):
    caplog.set_level(logging.WARNING, "agentroster.events")
    with shared.run(tenant="acme", user="a\nb", listeners={"log": LogListener(), "console": ConsoleListener()}) as run:
        shared.emit("my.event", "tool:x", {"note": "100%s\n"}, level="warn")
    line = rf'my.event tool:x tenant=acme user=a\nb run={run.config.run_id} {{"note": "100%s\n"}}'
    assert [(r.levelname, r.getMessage(), r.event.kind) for r in caplog.records] == [("WARNING", line, "my.event")]
    printed = capsys.readouterr().err.splitlines()
    assert (len(printed), printed[1][13:]) == (3, f"warn  {line}")
