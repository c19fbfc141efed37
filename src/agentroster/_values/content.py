"""A tool's result that holds images, audio, files or links, in a form that belongs to no framework."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, StrictBytes, StrictStr
from pydantic_core import to_json

_UNKNOWN_TYPE = "application/octet-stream"


class _Value(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True, ser_json_bytes="base64"
    )


class Media(_Value):
    """An image, a sound or a file: `Media(data=png, mime_type="image/png")`.

    `data` is the bytes themselves, not base64. `uri` says where they come from, and is never fetched.
    """

    data: StrictBytes = Field(repr=False)
    mime_type: str
    uri: str | None = None

    @property
    def base64(self) -> str:
        """`data` in standard base64."""
        return base64.b64encode(self.data).decode()


class Link(_Value):
    """Something that lies elsewhere. A model is told the address, and nothing is fetched.

    With `embed=True` the model is to see the thing itself, so its framework or provider fetches `url`.
    `mime_type` may then be as vague as `image/*`.
    """

    url: str
    mime_type: str | None = None
    name: str | None = None
    description: str | None = None
    embed: bool = False


class ToolResult(_Value):
    """What a tool returns to show more than text: `ToolResult(parts=["The chart:", Media(...)], data={"rows": 3})`.

    `parts` are texts, `Media` and `Link`s, in order. `data` is structured content beside them, if there is any.

    The framework adapters show a model its images and files. A lone `Media` or `Link` counts as such a result too, and
    so does a list of MCP's content blocks or of LangChain's standard ones.
    """

    parts: tuple[StrictStr | Media | Link, ...] = ()
    data: Any = None

    def for_model(self) -> list[str | Media | Link]:
        """All that a model should get: `data` as JSON text, and then the parts.

        A text file and a link that is not embedded become text, which every model takes.
        """
        shown = [_for_model(part) for part in self.parts]
        if self.data is not None:
            shown.insert(0, to_json(self.data, inf_nan_mode="null", fallback=str).decode())
        return shown


def _for_model(part: str | Media | Link) -> str | Media | Link:
    if isinstance(part, Link) and not part.embed:
        return part.model_dump_json(exclude_defaults=True)
    if isinstance(part, Media) and _is_text(part.mime_type):
        text = part.data.decode(errors="replace")
        return f"{part.uri}:\n{text}" if part.uri else text
    return part


def _is_text(mime_type: str) -> bool:
    essence = mime_type.partition(";")[0].strip().lower()
    return essence.startswith("text/") or essence.endswith(("/json", "+json", "/xml", "+xml", "/yaml"))


def as_tool_result(value: Any) -> ToolResult | None:
    """What a tool returned as a `ToolResult`, or `None` if it is ordinary text or data.

    It recognises a `ToolResult`, a lone `Media` or `Link`, and a list of content blocks: `Media`, `Link`, MCP's
    blocks and LangChain's standard ones, with or without plain strings between them. A list is data as soon as one
    item is not exactly a block, so that rows which happen to have a `type` lose no field.
    """
    if isinstance(value, ToolResult):
        return value
    if isinstance(value, Media | Link):
        return ToolResult(parts=(value,))
    if not isinstance(value, list | tuple) or all(isinstance(item, str) for item in value):
        return None
    try:
        return ToolResult(parts=tuple(_part(item) for item in value))
    except ValueError:
        return None


_MCP_KEYS = {"type", "annotations", "_meta"}
_LANGCHAIN_KEYS = {"type", "id", "index", "extras"}
_LANGCHAIN_MEDIA_KEYS = _LANGCHAIN_KEYS | {"base64", "url", "mime_type"}
_RESOURCE_LINK_KEYS = _MCP_KEYS | {"uri", "name", "title", "description", "mimeType", "size", "icons"}


def _part(block: Any) -> str | Media | Link:
    """Raises `ValueError` for what is not a block."""
    if isinstance(block, str | Media | Link):
        return block
    if isinstance(block, BaseModel) and "type" in type(block).model_fields:  # as the MCP SDK's blocks are
        block = block.model_dump(by_alias=True, exclude_none=True)
    keys = set(block) if isinstance(block, Mapping) else set()
    match block:
        case {"type": "text", "text": str(text)} if keys <= _MCP_KEYS | _LANGCHAIN_KEYS | {"text"}:
            return text
        case {"type": "image" | "audio", "data": str(data), "mimeType": str(mime_type)}:
            if keys <= _MCP_KEYS | {"data", "mimeType"}:
                return Media(data=_decoded(data), mime_type=mime_type)
        case {"type": "resource", "resource": {"uri": str(uri)} as resource} if keys <= _MCP_KEYS | {"resource"}:
            return _resource(uri, resource)
        case {"type": "resource_link", "uri": str(uri), "name": str(name)} if keys <= _RESOURCE_LINK_KEYS:
            return Link(url=uri, name=name, mime_type=block.get("mimeType"), description=block.get("description"))
        case {"type": "text-plain", "text": str(text)}:
            if keys <= _LANGCHAIN_KEYS | {"text", "mime_type", "title", "context"}:
                return "\n".join(str(line) for line in (block.get("title"), block.get("context"), text) if line)
        case {"type": "image" | "audio" | "video" | "file" | "text-plain"} if keys <= _LANGCHAIN_MEDIA_KEYS:
            return _langchain_media(block)
    raise ValueError("not a content block")


def _resource(uri: str, resource: Mapping[Any, Any]) -> Media:
    mime_type = resource.get("mimeType")
    match resource:
        case {"text": str(text)}:
            if not (isinstance(mime_type, str) and _is_text(mime_type)):
                mime_type = "text/plain"
            return Media(data=text.encode(errors="replace"), mime_type=mime_type, uri=uri)
        case {"blob": str(blob)}:
            return Media(data=_decoded(blob), mime_type=mime_type or _UNKNOWN_TYPE, uri=uri)
    raise ValueError("not a resource")


def _langchain_media(block: Mapping[Any, Any]) -> Media | Link:
    match block:
        case {"base64": str(data), "mime_type": str(mime_type)}:
            return Media(data=_decoded(data), mime_type=mime_type)
        case {"url": str(url)} if url.startswith("data:"):
            mime_type, _, data = url.removeprefix("data:").partition(";base64,")
            if data:
                return Media(data=_decoded(data), mime_type=mime_type)
        case {"type": "image" | "audio" | "video" as kind, "url": str(url)}:
            return Link(url=url, mime_type=block.get("mime_type") or f"{kind}/*", embed=True)
        case {"url": str(url)}:
            return Link(url=url, mime_type=block.get("mime_type"), embed=True)
    raise ValueError("neither data nor an address")


def _decoded(data: str) -> bytes:
    """Some encoders break their lines, and some leave the padding out."""
    data = "".join(data.split())
    return base64.b64decode(data + "=" * (-len(data) % 4), validate=True)
