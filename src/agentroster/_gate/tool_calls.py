"""One call of a tool: its arguments checked, and the function that takes them."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from agentroster._app.describe import declared_interface, interface_of
from agentroster._gate.fingerprints import Validations
from agentroster._names.layers import Definition
from agentroster._scopes.scope import Scope
from agentroster._system.threads import in_worker
from agentroster._values.foreign import ForeignTool
from agentroster._values.frozen import FrozenDict
from agentroster._values.json_schema import SchemaCheck
from agentroster.errors import TypeMismatch


@dataclass(frozen=True, slots=True)
class Native:
    """A framework's own tool, which is not registered, and whose arguments the framework has validated."""

    call: Callable[[dict[str, Any]], Awaitable[Any]]


class ToolCall:
    """`input` is the validated arguments, which middleware sees. `definition` may be a fake of `declared`."""

    __slots__ = ("_declared", "_given", "_injected", "_interface", "_own", "_scope", "_tool", "input")

    def __init__(
        self, tool: Any, definition: Definition, declared: Definition, scope: Scope, given: Any, injected: Any
    ) -> None:
        self._tool, self._declared, self._scope, self._injected = tool, declared, scope, injected
        self._own = None if type(tool) is Native else interface_of(tool, definition)
        if not (callable(tool) or self._own or type(tool) is Native):
            raise TypeMismatch(f"{declared.id.label} is a {type(tool).__name__}, which cannot be called")
        # A fake is held to the real tool's signature, so that a test fails where production would.
        self._interface = (declared is not definition and declared_interface(declared)) or self._own
        self._given = self._as_mapping(given)
        self.input = FrozenDict(self._validate(self._given))

    def arguments(self, input: Any) -> dict[str, Any]:
        """What the tool is to run with, given `self.input` or what middleware has made of it."""
        return dict(input) if input is self.input else self._after_edit(self._as_mapping(input))

    def validations(self) -> Validations:
        return Validations(self._given, self.input, self._validate(self._given))

    def start(self, arguments: dict[str, Any]) -> Awaitable[Any]:
        tool, own = self._tool, self._own
        if type(tool) is Native:
            return tool.call(arguments)
        if isinstance(own, ForeignTool):
            foreign = partial(own.call, arguments, dict(self._injected))
            return foreign() if inspect.iscoroutinefunction(own.call) else in_thread(self._scope, foreign)
        if own is None:
            return in_thread(self._scope, partial(tool, **arguments))
        if own.config_names:
            arguments |= dict.fromkeys(own.config_names, self._scope.keeper.config)
        call = own.bind(tool, arguments, self._injected)
        return call() if own.is_async else in_thread(self._scope, call)

    def _after_edit(self, edited: Mapping[str, Any]) -> dict[str, Any]:
        """Only what middleware has changed is converted. The rest is checked as the caller gave it."""
        kept = {name: old for name, old in self.input.items() if name in edited and _same(old, edited[name])}
        given = {name: value for name, value in self._given.items() if name in kept or name not in self.input}
        changed = {name: value for name, value in edited.items() if name not in kept}
        return self._validate(given | changed) | kept

    def _validate(self, given: Mapping[str, Any]) -> dict[str, Any]:
        declared = self._declared
        if "schema" in declared.options:
            if (check := declared.memo.get("check")) is None:
                check = declared.memo["check"] = SchemaCheck(declared.id.label, declared.options["schema"])
            check(given)
        return self._interface.validate(given) if self._interface else dict(given)

    def _as_mapping(self, input: Any) -> Mapping[str, Any]:
        if type(input) is dict or isinstance(input, Mapping):
            return input
        if input is None:
            return {}
        raise TypeMismatch(f"{self._declared.id.label} takes a mapping of arguments, not a {type(input).__name__}")


def _same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and (old == new) is True)


async def in_thread(scope: Scope, fn: Callable[[], Any]) -> Any:
    result = await in_worker(fn, scope.threads)
    return await result if inspect.isawaitable(result) else result
