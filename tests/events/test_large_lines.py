import json
from pathlib import Path

import pytest

from agentroster.errors import InvalidDefinition
from agentroster.events import read_events

SAMPLE = json.loads((Path(__file__).parents[1] / "samples" / "events_v1.jsonl").read_bytes().splitlines()[0])


def read(tmp_path, value):
    file = tmp_path / "events.jsonl"
    file.write_text(json.dumps({**SAMPLE, "payload": {"x": value}}) + "\n")
    return list(read_events(file))


@pytest.mark.parametrize("item", [[], 0, "text"])
def test_a_line_of_too_many_values_is_refused_with_its_number(tmp_path, item):
    with pytest.raises(InvalidDefinition, match="line 1: more than 250,000 values"):
        read(tmp_path, [item] * 250_001)


def test_what_is_inside_a_text_counts_as_no_value(tmp_path):
    text = '\\",[{' * 300_000
    assert read(tmp_path, text)[0].payload["x"] == text
