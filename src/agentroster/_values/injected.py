"""Parameters that an agent framework fills in, and that a model must never see or set.

They are recognised by package and name, so the answer is the same whether or not an adapter has been imported.
"""

from __future__ import annotations

import re
import types
from typing import Annotated, Any, Union, get_args, get_origin

_MARKERS = {
    "agents": {"RunContextWrapper", "ToolContext"},
    "fastmcp": {"Context"},
    "langchain_core": {
        "BaseRunManager",
        "InjectedToolArg",
        "InjectedToolCallId",
        "RunnableConfig",
        "_DirectlyInjectedToolArg",
    },
    "langgraph": {"InjectedState", "InjectedStore", "Runtime", "ToolRuntime"},
    "mcp": {"Context"},
    "pydantic_ai": {"RunContext"},
}
_NAMES = frozenset().union(*_MARKERS.values())


def is_injected(annotation: Any) -> bool:
    """Whether the annotation is one of the markers, or a subclass: bare, generic, optional or in `Annotated`."""
    if isinstance(annotation, str):  # its names could not be found, as when they are imported for type checkers only
        return not _NAMES.isdisjoint(re.findall(r"\w+", annotation))
    origin = get_origin(annotation)
    if origin in (Annotated, Union, types.UnionType):
        return any(is_injected(part) for part in get_args(annotation) if not isinstance(part, str))
    if hasattr(annotation, "__forward_arg__"):
        return is_injected(annotation.__forward_arg__)
    marker = origin or annotation
    cls = marker if isinstance(marker, type) else type(marker)
    return any(name in _MARKERS.get(package, ()) for package, name in lineage(cls))


def mentions(annotation: Any, name: str) -> bool:
    """Whether a class of that name is in the annotation, also where that is a string."""
    return name in re.findall(r"\w+", str(annotation))


def lineage(cls: type) -> list[tuple[str, str]]:
    """The top-level package and the name of the class, and of each of its bases."""
    return [(str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__]
