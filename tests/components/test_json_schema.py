import datetime
import enum
import json

import pytest
from pydantic import ValidationError

from agentroster.errors import InvalidSchema

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def call(registry):
    async def call(schema, value, **around):
        registry.tools.register("x", lambda a: "ran", schema={"properties": {"a": schema}, **around}, replace=True)
        return await registry.tools.invoke("x", {"a": value})

    return call


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [(r"^\p{L}+$", "größe", "a1"), (r"^(?<year>\d{4})$", "2027", "٢٠٢٧"), (r"^(?!_)\w+$", "a_", "a\n")],
)
async def test_patterns_are_ecma_262(call, pattern, good, bad):
    assert await call({"pattern": pattern}, good) == "ran"
    with pytest.raises(ValidationError, match="must meet pattern"):
        await call({"pattern": pattern}, bad)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[\w-.]+$", "a-b.c", "a,b"),
        (r"^[+-\d]+$", "+-1", ","),
        (r"^[^\s-_a-c]+$", "d", "b"),
        (r"^[\w-a-c]+$", "a-", "."),
        (r"^{{\w{2}}}$", "{{ab}}", "{{a}}"),
        (r"^\<a\>\é$", "<a>é", "aé"),
        (r"^a{,2}\Z", "aa", "aaa"),
        (r"^\\Z[{]$", r"\Z{", "\\"),
    ],
)
async def test_patterns_may_be_spelled_as_javascript_or_python_allows(call, pattern, good, bad):
    assert await call({"pattern": pattern}, good) == "ran"
    with pytest.raises(ValidationError) as caught:
        await call({"pattern": pattern}, bad)
    assert json.dumps(pattern) in str(caught.value)
    keys = {"patternProperties": {pattern: True}, "additionalProperties": False}
    assert await call(keys, {good: 1}) == "ran"
    with pytest.raises(ValidationError):
        await call(keys, {bad: 1})


async def test_only_a_keyword_is_taken_for_a_pattern(call):
    data = {"pattern": "{"}
    assert await call({"const": data}, data) == "ran"
    assert await call({"properties": {"const": {"pattern": "^{$"}}}, {"const": "{"}) == "ran"


async def test_a_pattern_that_backtracks_without_end_is_a_misfit(call):
    with pytest.raises(ValidationError, match="must meet pattern"):
        await call({"pattern": r"^(?=a)(a+)+\1$"}, "a" * 50 + "b")


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (False, "s3cret"),
        ({"const": 1}, "s3cret"),
        ({"not": {}}, "s3cret"),
        ({"type": ["integer", "null"], "maxLength": 1, "pattern": "^x"}, "s3cret"),
        ({"oneOf": [{}, {}]}, "s3cret"),
        ({"anyOf": [{"type": "null"}, {"type": "integer"}]}, "s3cret"),
        ({"uniqueItems": True, "contains": False, "unevaluatedItems": False}, ["s3cret", "s3cret"]),
        ({"items": False}, ["s3cret"]),
        ({"additionalProperties": False, "propertyNames": {"maxLength": 0}}, {"key": "s3cret"}),
        ({"unevaluatedProperties": False, "dependentRequired": {"key": ["other"]}}, {"key": "s3cret"}),
    ],
)
async def test_no_error_quotes_the_value(call, schema, value):
    with pytest.raises(ValidationError) as raised:
        await call(schema, value)
    assert "s3cret" not in str(raised.value) + raised.value.json()
    assert raised.value.__context__ is None


async def test_no_file_is_read_for_a_reference(call, tmp_path):
    file = tmp_path / "schema.json"
    file.write_text("{}")
    for keyword in ("$ref", "$dynamicRef"):
        with pytest.raises(InvalidSchema, match="never fetched"):
            await call({keyword: file.as_uri()}, 1)


async def test_a_schema_is_read_in_the_draft_that_it_names(call):
    with pytest.raises(ValidationError, match=r"a\.0"):
        await call({"items": [{"type": "string"}]}, [1], **{"$schema": "https://json-schema.org/draft-07/schema"})
    assert await call({"format": "email"}, "no address", **{"$schema": "urn:unknown"}) == "ran"


async def test_values_that_are_not_json_are_checked_too(call):
    for text in (enum.StrEnum("Colour", "red").red, type("Text", (str,), {})("a"), "\ud800"):
        assert await call({"type": "string"}, text) == "ran"
    assert await call({"required": ["1"]}, {1: object()}) == "ran"
    with pytest.raises(ValidationError, match="must meet type"):
        await call({"type": "string"}, datetime.date(2027, 1, 1))
    endless = []
    endless.append(endless)
    with pytest.raises(ValidationError, match="nested too deeply"):
        await call({}, endless)
