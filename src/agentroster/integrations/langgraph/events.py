"""LangGraph's callbacks, as `graph.*` events."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from uuid import UUID

from langgraph.callbacks import GraphCallbackHandler, GraphInterruptEvent
from langgraph.constants import START
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.types import Command, Send

from agentroster.adapters import SpanBlock
from agentroster.errors import ScopeError
from agentroster.integrations.langgraph.callbacks import OwnHandler
from agentroster.integrations.langgraph.invocation import in_invocation
from agentroster.integrations.langgraph.keys import ON_READ, Owner
from agentroster.integrations.langgraph.structure import Path, path_of


@dataclass(slots=True)
class _Node:
    path: Path
    span: SpanBlock | None


class GraphEvents(OwnHandler, GraphCallbackHandler):
    """One invocation's. A callback runs in the node's own task, so the span that it opens is current there alone."""

    ignore_llm = True

    def __init__(self, owner: Owner, routers: Mapping[Path, Mapping[str, Any]]) -> None:
        self._owner, self._registry, self._id, self._routers = owner, owner.registry, owner.graph, routers
        self._tasks: set[str | None] = {None}
        self._nodes: dict[UUID, _Node] = {}
        self._routing: dict[UUID, tuple[_Node, str]] = {}
        self._steps: dict[UUID | None, int] = {}
        self._isolated: set[UUID] = set()

    def on_chain_start(
        self,
        serialized: Any,
        inputs: Any,
        *,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        tags: list[str] | None = None,
        metadata: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        tags, metadata = tags or [], metadata or {}
        self._check_task(metadata.get("langgraph_checkpoint_ns"))
        if not self._isolated:  # the first is the adapted graph itself
            self._isolated.add(run_id)
        ON_READ.set(partial(self._isolated.add, run_id))
        if f"graph:step:{metadata.get('langgraph_step')}" in tags:
            self._start_node(run_id, parent_run_id, metadata)
        elif parent_run_id and (node := self._nodes.get(parent_run_id)) and "seq:step:1" not in tags:
            # A node is a sequence: its function first, and its routers after that.
            for name, router in self._routers.get(node.path, {}).items():
                if kwargs.get("name") in (router.path.name, router.path.get_name()):
                    self._routing[run_id] = node, name

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if routing := self._routing.pop(run_id, None):
            self._route(*routing, outputs)
        elif node := self._nodes.pop(run_id, None):
            self._complete(node, outputs)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self._routing.pop(run_id, None)
        if (node := self._nodes.pop(run_id, None)) is None or node.span is None:
            return
        if isinstance(error, ParentCommand):
            self._complete(node, error.args[0])
        elif isinstance(error, GraphBubbleUp):
            self._complete(node, None, interrupted=True)
        else:
            node.span.__exit__(type(error), error, None)

    def on_chat_model_start(self, *args: Any, **kwargs: Any) -> None:
        self._check_context("a model")

    def on_tool_start(self, *args: Any, **kwargs: Any) -> None:
        self._check_context("a tool")

    def on_interrupt(self, event: GraphInterruptEvent) -> None:
        interrupts = [{"id": interrupt.id, "value": interrupt.value} for interrupt in event.interrupts]
        payload = {"checkpoint_id": event.checkpoint_id, "interrupts": interrupts}
        self._registry.emit("graph.interrupted", self._id, payload)

    def abandon(self, error: BaseException) -> None:
        """End the nodes that LangGraph gave up without a callback, as it may when it is cancelled."""
        for run_id in reversed(list(self._nodes)):
            self.on_chain_error(error, run_id=run_id)

    def _check_task(self, namespace: str | None) -> None:
        """The result of a node or a `@task` is saved and cached as the owner's, so it must run as the owner."""
        if namespace in self._tasks:  # a chain inside one has the same namespace, and saves nothing
            return
        self._check_context("a graph")
        self._owner.check()
        self._tasks.add(namespace)

    def _check_context(self, what: str) -> None:
        """A thread may have been given the node's config, and still lack the context by which the gate finds a run."""
        if not in_invocation():
            raise ScopeError(
                f"a node of {self._id.label} calls {what} in a thread that lacks the context. "
                "Start the thread with asyncio.to_thread or contextvars.copy_context().run"
            )

    def _start_node(self, run_id: UUID, graph_run: UUID | None, metadata: Mapping[str, Any]) -> None:
        name, step = metadata["langgraph_node"], metadata["langgraph_step"]
        node = self._nodes[run_id] = _Node(path_of(metadata), None)
        if len(node.path) == 1 and graph_run not in self._isolated:
            # With a thread of its own, LangGraph hands a graph none of its caller's storage.
            raise ScopeError(
                f"a node of {self._id.label} calls a graph with a thread_id of its own, whose storage all tenants "
                "would share. Leave the thread_id out, or register that graph with adapt() and invoke it"
            )
        if name == START:
            return
        if self._steps.get(graph_run) != step:
            self._steps[graph_run] = step
            self._registry.emit("graph.step_started", self._id, {"step": step})
        node.span = self._registry.span(self._id, {"node": name, "step": step}, kind="graph.node").__enter__()

    def _complete(self, node: _Node, output: Any, **more: Any) -> None:
        if node.span is None:
            return
        parts = output if isinstance(output, list | tuple) else [output]
        if commands := [part for part in parts if isinstance(part, Command)]:
            updates = [part.update if isinstance(part, Command) else part for part in parts]
            output = updates[0] if len(updates) == 1 else updates
        try:
            for command in commands:
                if command.goto:
                    self._route(node, None, command.goto)
        finally:
            node.span.payload.update(node=node.path[-1], update=output, **more)
            node.span.__exit__(None, None, None)

    def _route(self, node: _Node, router: str | None, choice: Any) -> None:
        ends = None if router is None else self._routers[node.path][router].ends
        targets = [
            one.node if isinstance(one, Send) else ends.get(one) if ends else one
            for one in (choice if isinstance(choice, list | tuple) else [choice])
        ]
        payload = {"node": node.path[-1], "route": router, "targets": targets}
        if node.span:
            node.span.emit("graph.route_selected", payload)
        else:
            self._registry.emit("graph.route_selected", self._id, payload)
