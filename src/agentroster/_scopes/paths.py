"""The path of builds that led to the current code, and the errors that show it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from agentroster._graph.nodes import Node
from agentroster._names.layers import Definition
from agentroster._scopes.context import CURRENT, Frame
from agentroster._scopes.scope import Scope
from agentroster.errors import DependencyCycle, ScopeClosed, TypeMismatch


class PathFrame(Frame):
    """What a path needs to know of a `Build`."""

    __slots__ = ()

    scope: Scope
    """The requester's."""
    top: Node
    node: Node | None
    """The one whose factory is running: `top`, or one of its arguments."""
    parent: PathFrame | None
    """The build that needs `top`."""
    is_over = False

    @property
    def requester(self) -> Frame | None:
        """Where the context pointed when `top` was asked for or, if that is an argument, when its dependent was."""
        parent = self.parent
        if parent is not None and parent is self.outer and parent.node is None and not parent.is_over:
            return parent.requester
        return self.outer


def builds_from(frame: Frame | None) -> Iterator[PathFrame]:
    """The builds that are waiting for the code at `frame`, innermost first.

    A task also has the build of the factory that started it in its context. That one waits only while the factory runs.
    """
    needed = frame
    while frame is not None:
        if isinstance(frame, PathFrame) and not frame.is_over and (frame is needed or frame.node is not None):
            yield frame
            needed = frame.parent
        frame = frame.outer


def path_here(frame: Frame | None = None, next_node: Node | None = None) -> list[Node]:
    """The nodes that led to `frame` or the current code, outermost first, and then one that is about to be built."""
    path = [next_node] if next_node else []
    for build in builds_from(frame or CURRENT.get()):
        if build.node is not None:
            path = build.top.path_to(build.node) + path
        elif path:  # it is getting an argument, which heads the path
            path = build.top.path_to(path[0])[:-1] + path
    return path


def needed_by(further: Sequence[Node] = ()) -> str:
    """A line for a message, with the path that led here. Empty outside a build."""
    path = " -> ".join(node.definition.id for node in (*path_here(), *further))
    return f"\n  needed by {path}" if path else ""


def about(id: str, scope: Scope, further: Sequence[Node] = ()) -> dict[str, Any]:
    """The attributes of an error about `id`."""
    path = [node.definition.id for node in (*path_here(), *further)]
    if path[-1:] == [id]:  # its own factory has shown the fault
        path.pop()
    return {"id": id, "path": path, "tenant": scope.tenant.id if scope.tenant else None}


def cycle(path: list[Node]) -> DependencyCycle:
    ids = " -> ".join(node.definition.id for node in path)
    return DependencyCycle(
        f"{path[-1].definition.id.label} depends on itself: {ids}. "
        "Break the cycle by taking one of them as `.provider` and calling that later",
        id=path[-1].definition.id,
        path=[node.definition.id for node in path[:-1]],
    )


def needs_aget(definition: Definition, scope: Scope) -> TypeMismatch:
    return TypeMismatch(
        f"{definition.id.label} is async, so it and what depends on it come from `await ....aget(...)`, "
        f"not from get{needed_by()}",
        **about(definition.id, scope),
    )


def ended_meanwhile(home: Scope, node: Node) -> ScopeClosed:
    return ScopeClosed(f"the {home.role} ended while {node.definition.id.label} was being built")
