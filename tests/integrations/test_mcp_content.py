"""Images and other blocks, from a server and to a client."""

import json

import pytest
from mcp import Client, types
from mcp.server import MCPServer

from agentroster import Link, Media, Registry, ToolResult
from agentroster.adapters import as_tool_result
from agentroster.integrations.mcp import add_tools, create_server, http
from tests.integrations.mcp_http import serving
from tests.integrations.mcp_kit import app_of

pytestmark = pytest.mark.anyio

PNG = Media(data=b"\xff\xfe\x00", mime_type="image/png")
IMAGE = {"type": "image", "data": "//4A", "mimeType": "image/png"}
EVERYTHING = ToolResult(
    parts=[
        "The chart:",
        PNG,
        Media(data=b"\0", mime_type="audio/wav"),
        Media(data=b"%PDF", mime_type="application/pdf", uri="file:///a.pdf"),
        Media(data=b"a,b", mime_type="text/csv", uri="file:///a.csv"),
        Link(url="file:///b", name="b"),
    ],
    data={"rows": 3},
)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def ours():
    registry = Registry()
    registry.tools.register("everything", lambda: EVERYTHING)

    @registry.tools.register
    async def frames():
        yield PNG
        yield PNG

    registry.tools.register("media", lambda: PNG)
    registry.tools.register("langchain", lambda: [{"type": "image", "base64": "//4A", "mime_type": "image/png"}])
    registry.tools.register("blocks", lambda: [IMAGE | {"annotations": {"audience": ["user"]}}])
    with serving(create_server(registry).http_app()) as url:
        yield url


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_client_gets_blocks_beside_structured_content(ours, mode):
    async with Client(ours, mode=mode) as client:
        result = await client.call_tool("everything")
        kinds = ["text", "text", "image", "audio", "resource", "resource", "resource_link"]
        assert [block.type for block in result.content] == kinds
        assert result.structured_content == json.loads(result.content[0].text) == {"rows": 3}
        for name in ("media", "langchain"):
            assert (await client.call_tool(name)).content == [types.ImageContent(data="//4A", mime_type="image/png")]
        assert (await client.call_tool("blocks")).content[0].annotations.audience == ["user"]


async def test_a_result_survives_the_round_trip(registry, ours):
    registry.stores.register("hub", http(ours))
    async with registry:
        await add_tools(registry, "hub")
        assert await registry.tools.invoke("hub/everything") == EVERYTHING
        assert await registry.tools.invoke("hub/media") == [IMAGE]
        assert await registry.tools.invoke("hub/frames") == [IMAGE, IMAGE]


async def test_results_of_the_sdks_server(registry):
    server, rows = MCPServer("pictures"), [{"type": "image", "url": "https://example.com/a"}]

    @server.tool()
    def annotated() -> list[types.ImageContent]:
        return [types.ImageContent(data="//4A", mime_type="image/png")]

    @server.tool()
    def lookalike() -> list[dict[str, str]]:
        return rows

    with serving(app_of(lambda: server)) as url:
        registry.stores.register("hub", http(url))
        async with registry:
            await add_tools(registry, "hub", follow=False)
            assert await registry.tools.invoke("hub/annotated") == [IMAGE]
            (shown,) = as_tool_result(await registry.tools.invoke("hub/lookalike")).for_model()
    assert json.loads(shown) == rows
