"""`invoke`: the one gate for calling a component, with its limits, validation, middleware and events."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from agentroster.components.config import RunConfig
from agentroster.components.frozen import EMPTY, FrozenDict
from agentroster.components.ids import ComponentId
from agentroster.components.json_schema import SchemaCheck
from agentroster.components.signatures import is_async
from agentroster.errors import LimitExceeded, TypeMismatch
from agentroster.registry.blocks import RunBlock
from agentroster.registry.describe import declared_interface, interface_of
from agentroster.registry.spans import SpanBlock, bracket
from agentroster.scopes.build import Build
from agentroster.scopes.context import CURRENT, within
from agentroster.scopes.definition import NOTHING, Definition
from agentroster.scopes.lookup import aprovide, ask, not_found
from agentroster.scopes.position import locate_use
from agentroster.scopes.scope import Scope
from agentroster.scopes.spans import current_span
from agentroster.threads import Slots, in_worker

if TYPE_CHECKING:
    from agentroster.registry.registry import Registry


@dataclass(frozen=True, slots=True)
class Call:
    """What middleware is given. To change the input, pass on `dataclasses.replace(call, input=...)`."""

    id: ComponentId
    input: Any
    config: RunConfig


Next = Callable[[Call], Awaitable[Any]]


@dataclass(frozen=True, slots=True)
class Native:
    """A framework's own tool, which is not registered, and whose arguments the framework has validated."""

    call: Callable[[dict[str, Any]], Awaitable[Any]]


async def invoke(registry: Registry, ref: str, input: Any, native: Native | None = None) -> Any:
    scope, build = locate_use(registry._app, registry._bound, ref)
    if (run := scope.run) is None:
        async with registry.run() as opened:
            return await invoke(opened, ref, input, native)
    if build:
        build.confine()
    lookup = ask(ref, scope, None)
    definition, declared = lookup.definition, lookup.declared
    if native and not (definition and lookup.fakes):
        id = ComponentId(ref)
        definition = declared = Definition(id, scope, value=native) if scope.current_table().admits(id) else None
    if definition is None or declared is None:
        raise not_found(ComponentId(ref), scope)
    id, config = declared.id, run.config
    calls = (current_span(run) or run).calls
    if calls >= config.recursion_limit:
        raise LimitExceeded(
            f"invoking {id.label} would nest {calls + 1} deep {scope.label}, "
            f"and recursion_limit is {config.recursion_limit}"
        )
    if config.max_concurrency and run.slots is None:
        with run.owner.lock:
            run.slots = run.slots or Slots(config.max_concurrency)
    # A nested call takes no slot: its caller holds one, and would wait for it for ever.
    if run.slots and calls == run.calls:
        async with run.slots:
            return await _in_span(registry, definition, declared, scope, build, input)
    return await _in_span(registry, definition, declared, scope, build, input)


async def _in_span(
    registry: Registry, definition: Definition, declared: Definition, scope: Scope, build: Build | None, input: Any
) -> Any:
    if build is None and CURRENT.get() is not scope:  # a run's own registry, used from elsewhere
        with within(scope):
            return await _in_span(registry, definition, declared, scope, None, input)
    if (id := declared.id).kind not in ("agent", "graph"):
        async with SpanBlock(registry._reporter, scope, id, {"input": input}, f"{id.kind}.", 1) as span:
            span.payload["output"] = output = await _call(definition, declared, scope, input)
        return output
    block = RunBlock(registry._main, NOTHING, NOTHING, EMPTY, None)
    block.agent = id, {"input": input}
    caller = scope.run.agent if scope.run and id.kind == "agent" else None
    with bracket(scope, "agent.child", caller, {"child": id}) if caller else nullcontext():
        async with block:
            output = await _call(definition, declared, block.scope, input)
            block.result = {"output": output}
    return output


async def _call(definition: Definition, declared: Definition, scope: Scope, input: Any) -> Any:
    assert scope.run is not None
    id, config, table = declared.id, scope.run.config, scope.current_table()
    target = await aprovide(definition, scope, None)
    prepare = _tool_call if id.kind == "tool" else _runnable_call
    checked, start = prepare(target, definition, declared, scope, input)
    if (stack := table.memo.get("middleware")) is None:
        stack = table.memo["middleware"] = table.stack("middleware")[::-1]
    if not stack:
        return await start()

    async def innermost(call: Call) -> Any:
        if call.id != id:
            raise TypeMismatch(f"middleware may change the input of {id.label}, but not the id of the call")
        return await (start if call.input is checked else prepare(target, definition, declared, scope, call.input)[1])()

    step: Next = innermost
    for middleware, _ in stack:
        step = partial(_through, await aprovide(middleware, scope, None), step)
    return await step(Call(id, checked, config))


async def _in_thread(scope: Scope, fn: Callable[[], Any]) -> Any:
    result = await in_worker(fn, scope.threads)
    return await result if inspect.isawaitable(result) else result


async def _through(middleware: Callable[[Call, Next], Awaitable[Any]], step: Next, call: Call) -> Any:
    result = await middleware(call, step)
    return await result if inspect.iscoroutine(result) else result  # `return next(call)` must still run the call


def _tool_call(
    tool: Any, definition: Definition, declared: Definition, scope: Scope, input: Any
) -> tuple[Any, Callable[[], Any]]:
    if type(tool) is Native:
        return FrozenDict(input), partial(tool.call, dict(input))
    if not callable(tool):
        raise TypeMismatch(f"{declared.id.label} is a {type(tool).__name__}, which cannot be called")
    if not (type(input) is dict or input is None or isinstance(input, Mapping)):
        raise TypeMismatch(f"{declared.id.label} takes a mapping of arguments, not a {type(input).__name__}")
    if "schema" in declared.options:
        if (check := declared.memo.get("check")) is None:
            check = declared.memo["check"] = SchemaCheck(declared.id.label, declared.options["schema"])
        check(input or {})
    own = interface_of(tool, definition)
    # A fake is held to the real tool's signature, so that a test fails where production would.
    interface = (declared is not definition and declared_interface(declared)) or own
    arguments = interface.validate(input or {}) if interface else dict(input or {})
    configs = dict.fromkeys(own.config_names, scope.keeper.config) if own and own.config_names else {}
    fn = partial(tool, **(arguments | configs))
    return FrozenDict(arguments), fn if own and own.is_async else partial(_in_thread, scope, fn)


def _runnable_call(
    target: Any, definition: Definition, declared: Definition, scope: Scope, input: Any
) -> tuple[Any, Callable[[], Any]]:
    fn = getattr(target, "ainvoke", None) or getattr(target, "invoke", None) or target
    if not callable(fn):
        raise TypeMismatch(
            f"{declared.id.label} is a {type(target).__name__}, which has no ainvoke or invoke and is not callable. "
            "A framework's agent needs its adapter's adapt()"
        )
    return input, partial(fn, input) if is_async(fn) else partial(_in_thread, scope, partial(fn, input))
