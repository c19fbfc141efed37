"""What a compiled graph is made of: its subgraphs, its routers and its metadata."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, get_type_hints, is_typeddict

from langchain_core.runnables import RunnableSequence, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase
from langgraph.constants import START
from langgraph.graph.state import CompiledStateGraph
from langgraph.pregel import Pregel
from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter
from typing_extensions import TypedDict

Graph = Pregel[Any, Any, Any, Any]
Path = tuple[str, ...]
"""The names of the nodes that lead to a subgraph or a node."""


def walk(graph: Graph, path: Path = ()) -> Iterator[tuple[Path, Graph]]:
    """The graph and its subgraphs. `get_subgraphs` would leave out those with `checkpointer=False`."""
    yield path, graph
    for name, node in graph.nodes.items():
        for part in {id(part): part for part in (*unwrapped(node.bound), *node.subgraphs)}.values():
            if isinstance(part, Pregel):
                yield from walk(part, (*path, name))


def unwrapped(runnable: object) -> Iterator[object]:
    """What a node runs, inside `|`, `with_config`, `with_retry` and `with_fallbacks`."""
    if isinstance(runnable, RunnableSequence):
        for step in runnable.steps:
            yield from unwrapped(step)
    elif isinstance(runnable, RunnableWithFallbacks):
        for choice in runnable.runnables:
            yield from unwrapped(choice)
    elif isinstance(runnable, RunnableBindingBase):
        yield from unwrapped(runnable.bound)
    else:
        yield runnable


def path_of(metadata: Mapping[str, Any]) -> Path:
    """That of the node which a callback's metadata belongs to."""
    outer = metadata["langgraph_checkpoint_ns"].split("|")[:-1]  # each is "node:task", or a count of calls
    return *(part.partition(":")[0] for part in outer if ":" in part), metadata["langgraph_node"]


def routers(graph: Graph) -> Mapping[str, Mapping[str, Any]]:
    """The conditional edges, by the node they leave and then by name."""
    return graph.builder.branches if isinstance(graph, CompiledStateGraph) else {}


def describe(graph: Graph, *, has_checkpointer: bool) -> dict[str, Any]:
    """Read from the builder, since `get_graph()` invents edges for a router without a path map."""
    nodes = [name for name, node in graph.nodes.items() if name != START and not node.is_error_handler]
    edges: set[tuple[str, str]] = set()
    routes = []
    for source, named in routers(graph).items():
        for name, router in named.items():
            targets = None if router.ends is None else sorted(set(router.ends.values()))
            routes.append({"name": name, "source": source, "targets": targets})
            edges.update((source, target) for target in targets or ())
    if isinstance(graph, CompiledStateGraph):
        edges |= graph.builder.edges
        edges.update((source, target) for sources, target in graph.builder.waiting_edges for source in sources)
        edges.update((source, target) for source, node in graph.builder.nodes.items() for target in node.ends or ())
        start = sorted(target for source, target in edges if source == START)
    else:
        start = [name for name in nodes if START in graph.nodes[name].triggers]
    builder = getattr(graph, "builder", None)
    pauses = any(part.interrupt_before_nodes or part.interrupt_after_nodes for _, part in walk(graph))
    return {
        "nodes": nodes,
        "edge_count": len(edges),
        "routes": routes,
        "start": start,
        "requires_checkpoints": has_checkpointer or pauses,
        "can_interrupt": True if pauses else None,  # unknown, since any node or tool may call `interrupt()`
        "input_schema": _schema(graph.get_input_jsonschema, getattr(builder, "input_schema", None)),
        "output_schema": _schema(graph.get_output_jsonschema, getattr(builder, "output_schema", None)),
    }


def _schema(derive: Callable[[], dict[str, Any]], declared: Any) -> dict[str, Any] | None:
    with suppress(PydanticUserError, PydanticUndefinedAnnotation):
        return derive()
    if is_typeddict(declared):  # before Python 3.12, pydantic refuses the one from `typing`
        remake: Any = TypedDict
        with suppress(PydanticUserError, PydanticUndefinedAnnotation):
            hints = get_type_hints(declared, include_extras=True)
            return TypeAdapter(remake(declared.__name__, hints, total=declared.__total__)).json_schema()
    return None  # state may hold any object
