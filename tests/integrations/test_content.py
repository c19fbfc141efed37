import json

import pytest
from langchain_core.messages import content as langchain
from mcp import types
from pydantic import ValidationError
from pydantic_core import to_json

from agentroster._values.content import Link, Media, ToolResult, as_tool_result

PNG = Media(data=b"\xff\xfe\x00", mime_type="image/png")
MCP_BLOCKS = [
    types.TextContent(text="Look:"),
    types.ImageContent(data="//4A", mime_type="image/png", annotations=types.Annotations(priority=1)),
    types.AudioContent(data="AAAA", mime_type="audio/wav"),
    types.ResourceLink(uri="file:///a.txt", name="a"),
    types.EmbeddedResource(resource=types.TextResourceContents(uri="file:///b", text="bee")),
    types.EmbeddedResource(resource=types.BlobResourceContents(uri="file:///c", blob="AAAA")),
]


@pytest.mark.parametrize("as_dicts", [False, True])
def test_mcp_blocks_are_recognised(as_dicts):
    dicts = [block.model_dump(mode="json", by_alias=True, exclude_none=True) for block in MCP_BLOCKS]
    assert as_tool_result(dicts if as_dicts else MCP_BLOCKS).parts == (
        "Look:",
        PNG,
        Media(data=b"\0\0\0", mime_type="audio/wav"),
        Link(url="file:///a.txt", name="a"),
        Media(data=b"bee", mime_type="text/plain", uri="file:///b"),
        Media(data=b"\0\0\0", mime_type="application/octet-stream", uri="file:///c"),
    )


def test_langchain_blocks_are_recognised():
    blocks = [
        "plain",
        langchain.create_text_block("Look:"),
        langchain.create_image_block(base64="//4A", mime_type="image/png"),
        langchain.create_image_block(url="data:image/png;base64,//4A"),
        langchain.create_image_block(url="https://example.com/a"),
        langchain.create_plaintext_block("body", title="Title"),
    ]
    link = Link(url="https://example.com/a", mime_type="image/*", embed=True)
    assert as_tool_result(blocks).parts == ("plain", "Look:", PNG, PNG, link, "Title\nbody")


@pytest.mark.parametrize(
    "value",
    [
        None,
        "text",
        [],
        ["a", "b"],
        [1],
        {"type": "text", "text": "a row"},
        [{"type": "image", "url": "https://example.com/a", "likes": 3}],
        [{"type": "text", "text": "a"}, {"id": 1}],
        [{"type": "image", "data": "not base64!", "mimeType": "image/png"}],
        [{"type": "resource_link", "uri": "a:b", "name": "a", "description": 3}],
        [{"type": ["image"]}],
    ],
)
def test_ordinary_data_is_left_alone(value):
    assert as_tool_result(value) is None


def test_a_model_gets_the_data_first_and_text_for_what_it_cannot_be_shown():
    note = Media(data=b"hello", mime_type="text/markdown", uri="file:///a.md")
    result = ToolResult(parts=[PNG, note, Link(url="file:///b", name="b")], data={"rows": 3})
    assert result.for_model() == ['{"rows":3}', PNG, "file:///a.md:\nhello", '{"url":"file:///b","name":"b"}']


def test_a_result_has_a_json_form():
    assert json.loads(to_json(as_tool_result(PNG)))["parts"][0]["mime_type"] == "image/png"


def test_media_takes_bytes_and_not_base64():
    with pytest.raises(ValidationError, match="valid bytes"):
        Media(data="//4A", mime_type="image/png")
