"""The schemas of registered tools in a provider's dialect. Pydantic AI would rewrite each one for every request."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, wraps

from pydantic_ai import ToolDefinition, models
from pydantic_core import from_json, to_json

from agentroster.integrations.pydantic_ai.private import REWRITE_TOOL
from agentroster.integrations.pydantic_ai.toolsets import is_registered


def rewrite_schemas_once() -> None:
    original: Callable[[type, ToolDefinition], ToolDefinition] = getattr(models, REWRITE_TOOL)

    @lru_cache(maxsize=1024)
    def rewritten(dialect: type, name: str, schema: bytes, strict: bool | None) -> tuple[bytes, bool | None]:
        """The key is all that goes into the result, and each caller gets a copy. So tenants can share it."""
        tool = original(dialect, ToolDefinition(name=name, parameters_json_schema=from_json(schema), strict=strict))
        return to_json(tool.parameters_json_schema), tool.strict

    @wraps(original)
    def rewrite(dialect: type, tool: ToolDefinition) -> ToolDefinition:
        # An app's own dialect may read more than the schema, such as the current tenant.
        if not (is_registered(tool) and dialect.__module__.startswith("pydantic_ai.")):
            return original(dialect, tool)
        schema, strict = rewritten(dialect, tool.name, to_json(tool.parameters_json_schema), tool.strict)
        result = object.__new__(type(tool))  # `replace` and `copy` take longer than all the rest
        vars(result).update(vars(tool), parameters_json_schema=from_json(schema), strict=strict)
        return result

    setattr(models, REWRITE_TOOL, rewrite)
