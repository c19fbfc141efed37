"""A rule-based stand-in for a language model, which makes an agent from any manifest."""

import re
from collections.abc import Sequence

from agentroster import Registry
from agentroster.sources import AgentManifest

_LENGTH = re.compile(r"(\d+(?:\.\d+)?) ?(km|m|miles|feet) (?:in|to) (km|m|miles|feet)\b")
_PATTERN = re.compile(r"[\w*-]*\*[\w*.-]*\w")


class RuleAgent:
    def __init__(self, tools: Sequence[str], registry: Registry) -> None:
        self._own, self._tools = tools, registry.tools

    async def ainvoke(self, text: str) -> str:
        if (length := _LENGTH.search(text)) and self._has("units/convert-length"):
            arguments = {"amount": float(length[1]), "from": length[2], "to": length[3]}
            return str(await self._tools.invoke("units/convert-length", arguments))
        if (pattern := _PATTERN.search(text)) and self._has("file_search"):
            return ", ".join(await self._tools.invoke("file_search", {"pattern": pattern[0]})) or "No such file."
        if self._has("rag") and (found := await self._tools.invoke("rag", {"question": text})):
            return str(found[0])
        return "I do not know."

    def _has(self, tool: str) -> bool:
        return tool in self._own and tool in self._tools


def build(manifest: AgentManifest, registry: Registry) -> RuleAgent:
    return RuleAgent(manifest.tools, registry)
