"""Descriptors and tool interfaces, derived from definitions without building anything."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import weakref
from typing import Any

from agentroster._names.layers import Definition
from agentroster._names.recipes import NOTHING
from agentroster._values.descriptors import ComponentDescriptor, ComponentMetadata, Lifetime
from agentroster._values.foreign import ForeignTool, converter_for
from agentroster._values.frozen import thaw
from agentroster._values.schemas import ToolInterface, description_of
from agentroster._values.signatures import is_async, signature_of
from agentroster.errors import InvalidSchema
from agentroster.events.filters import EventFilter

_COPIED = {field.name for field in dataclasses.fields(ComponentMetadata)} - {"filter"}


def describe(
    declared: Definition, supplier: Definition | None = None, lifetime: Lifetime = "call"
) -> ComponentDescriptor:
    """`supplier` is the fake that stands in for `declared`, if there is one."""
    supplier, options = supplier or declared, declared.options
    fields = {"display_name": declared.id.spelling, **_from_signature(declared)}
    fields.update({name: value for name, value in options.items() if name in _COPIED})
    for name in fields.keys() & {"schema", "output_schema", "request_defaults", "extra"}:
        fields[name] = thaw(fields[name])
    if declared.id.kind == "agent":
        fields["source"] = options.get("origin", "builtin")
    if declared.id.kind == "listener":
        fields["filter"] = thaw(dataclasses.asdict(options.get("filter") or EventFilter()))
    return ComponentDescriptor(
        id=declared.id,
        metadata=ComponentMetadata(id=declared.id, **fields),
        dependencies=supplier.dependencies(),
        event_kinds=options.get("event_kinds", ()),
        lifetime=lifetime if supplier.compile else None,
        layer=supplier.layer.role,
        required=supplier.required,
    )


def _from_signature(definition: Definition) -> dict[str, Any]:
    if definition.id.kind != "tool" or (interface := declared_interface(definition)) is None:
        return {}
    if isinstance(interface, ForeignTool):
        return {"description": interface.description, "schema": interface.schema}
    memo = definition.memo.get("metadata")
    if memo is None or memo[0] is not interface:
        tool = _known_callable(definition)
        while isinstance(tool, functools.partial):
            tool = tool.func
        cls = tool if definition.compile else type(tool)
        docs = [tool] if inspect.isroutine(tool) or not inspect.isfunction(cls.__call__) else [cls.__call__, cls]
        fields: dict[str, Any] = {
            "description": description_of(docs),
            "output_schema": interface.output_schema(),
        }
        with contextlib.suppress(InvalidSchema):  # `validate` reports it
            fields["schema"] = interface.input_schema()
        memo = definition.memo["metadata"] = interface, fields
    return dict(memo[1])


def _known_callable(definition: Definition) -> Any:
    """The tool itself or, for a factory, the class whose instances are callable."""
    if definition.compile is None:
        return definition.value if callable(definition.value) else None
    target = definition.recipe().target
    return target if inspect.isclass(target) and inspect.isfunction(target.__call__) else None


def declared_interface(definition: Definition) -> ToolInterface | ForeignTool | None:
    """A tool's interface, where its definition tells it."""
    if definition.compile is None:
        return interface_of(definition.value, definition)
    if (tool := _known_callable(definition)) is None:
        return None
    return _remembered(definition, tool, functools.partial(tool.__call__, NOTHING))


def interface_of(tool: Any, definition: Definition) -> ToolInterface | ForeignTool | None:
    """The interface of an instance that `definition` gave, if it is one that can be called."""
    if (memo := definition.memo.get("interface")) and memo[0]() is tool:
        return memo[1]  # type: ignore[no-any-return]
    if convert := converter_for(tool):
        foreign = convert(tool, definition.id.label)
        if definition.compile is None:  # it holds the tool, and one that was built may hold a tenant's key
            definition.memo["interface"] = (lambda: tool), foreign
        return foreign
    if not callable(tool):
        return None
    own = getattr(tool, "__dict__", {})
    by_class = inspect.isfunction(type(tool).__call__) and "__wrapped__" not in own and "__signature__" not in own
    return _remembered(
        definition, type(tool) if by_class and definition.compile else getattr(tool, "__func__", tool), tool
    )


def _remembered(definition: Definition, origin: Any, tool: Any) -> ToolInterface | None:
    """`origin` is what decides the signature. It is held weakly, as a closure may hold a tenant's key."""
    memo = definition.memo.get("interface")
    if memo is None or memo[0]() is not origin:
        signature = signature_of(tool)
        bound = tool.keywords if isinstance(tool, functools.partial) else ()
        interface = ToolInterface(definition.id.label, signature, bound, is_async=is_async(tool)) if signature else None
        try:
            memo = definition.memo["interface"] = weakref.ref(origin), interface
        except TypeError:  # it takes no weak reference
            return interface
    return memo[1]
