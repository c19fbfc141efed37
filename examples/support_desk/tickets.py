"""Reading tickets from a JSON Lines file."""

import io
import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

BUNDLED = Path(__file__).with_name("tickets.jsonl")
MAX_BYTES = 50 * 2**20


class Ticket(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True, coerce_numbers_to_str=True)

    tenant: str = Field(min_length=1, max_length=200)
    customer: str = Field(min_length=1, max_length=200)
    text: str = Field(min_length=1, max_length=10_000)


def read_tickets(path: Path) -> tuple[dict[int, Ticket], dict[int, str]]:
    """The tickets, and what is wrong with the other lines, both by line number."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MB")
    text = data.decode(json.detect_encoding(data), "surrogateescape")  # a bad byte spoils only its own line
    tickets, problems = {}, {}
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if line := line.strip():
                tickets[number] = Ticket.model_validate_json(line)
        except ValidationError as error:
            problems[number] = "; ".join(map(_explain, error.errors()))
    return tickets, problems


def _explain(fault: Any) -> str:
    if fault["type"] == "string_unicode":
        return "the text is not UTF-8. Save the file as UTF-8"
    if fault["type"] == "json_invalid":
        return f"each line must be one JSON object ({fault['ctx']['error'].replace('line 1 ', '')})"
    return ": ".join(map(str, [*fault["loc"], fault["msg"]]))
