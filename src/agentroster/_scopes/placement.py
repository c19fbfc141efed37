"""Refusing a run or an override that is opened where the context cannot keep it to its block.

A generator has no context of its own. If it yields inside a run, its consumer is in that run, and it resumes in
whichever run is current then. A sync FastAPI dependency is entered in a worker thread, whose context is thrown
away. Neither can be told from the context afterwards, so the call stack is read when the block is entered.
"""

from __future__ import annotations

import ast
import inspect
import linecache
import math
import pkgutil
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType

from agentroster.errors import ScopeError

GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR

_ON_A_STACK = ("enter_context", "enter_async_context")
_EMPTYING_A_STACK = ("close", "aclose", "pop_all")

ENTERING = frozenset({"__enter__", "__aenter__", *_ON_A_STACK})
"""The functions that enter a block on behalf of their caller."""

# These resume a generator in order to hold its block open around other code: a fixture's, or a factory's.
_FIXTURE_RUNNERS = ("_pytest", "pluggy", "pytest_asyncio", "pytest_trio", "behave", "agentroster")
_THREAD_POOLS = ("anyio", "trio", "asgiref", "concurrent")


def check_placement(what: str, frame: FrameType | None) -> FrameType | None:
    """Raise unless the block that `frame` is entering will be current for its own code, and for no other.

    Returns the frame that holds the block open, beyond any generators and context managers.
    """
    holder = None
    while frame is not None:
        if frame.f_code.co_name in ENTERING:
            if frame.f_code.co_name in _ON_A_STACK:
                holder = _generator_that_holds_stack(frame)
            frame = holder or frame.f_back
            if frame and _package(frame) in _THREAD_POOLS and not _is_coroutine(frame):
                raise ScopeError(
                    f"{what} is opened in a worker thread whose context is thrown away, so it would have no effect. "
                    "If this is a FastAPI dependency, declare it with `async def`"
                )
        elif frame is holder or _is_generator_that_yields_inside_block(frame):
            generator, frame, holder = frame, frame.f_back, None
            if frame and _runs_fixtures(frame):
                break
            if not frame or not (frame.f_code.co_name in ENTERING or _delegates(frame)):
                raise ScopeError(
                    f"{generator.f_code.co_name}() yields inside {what}, which would move its consumer there too. "
                    "Decorate the generator with @agentroster.own_context, or open the block around the code that "
                    "consumes it"
                )
        else:
            break
    return frame


def tell_framework(run: object, holder: FrameType | None) -> None:
    """FastAPI ends a dependency after the response, which is too late to commit. Its adapter sees to that.

    The adapter is found by name, since such an app need not have imported it.
    """
    if holder is not None and holder.f_globals.get("__name__") == "fastapi.dependencies.utils":
        pkgutil.resolve_name("agentroster.integrations.asgi.dependencies:settle_with_response")(run, holder)


def _is_generator_that_yields_inside_block(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & GENERATOR) and _yields_inside_block(frame.f_code.co_filename, frame.f_lineno)


def _generator_that_holds_stack(entering: FrameType) -> FrameType | None:
    """The caller, however far up, that will yield inside `with ... as stack`, for the stack that `entering` adds to."""
    frame = entering.f_back
    helpers: list[FrameType] = []
    while frame is not None:
        if frame.f_code.co_flags & GENERATOR:
            for name in _held_over_a_yield(frame.f_code.co_filename, frame.f_lineno):
                stack = entering.f_locals.get("self")
                if stack is not None and frame.f_locals.get(name) is stack:
                    return None if any(_may_empty(stack, each) for each in (*helpers, frame)) else frame
        helpers.append(frame)
        frame = frame.f_back
    return None


def _may_empty(stack: object, frame: FrameType) -> bool:
    names = _emptied_after(frame.f_code.co_filename, frame.f_lineno)
    return any(frame.f_locals.get(name) is stack for name in names)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_coroutine(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_COROUTINE)


def _runs_fixtures(frame: FrameType) -> bool:
    is_anyios_plugin = _package(frame) == "anyio" and _is_coroutine(frame)
    return is_anyios_plugin or _package(frame) in _FIXTURE_RUNNERS


def _delegates(frame: FrameType) -> bool:
    """Whether it is at a `yield from`, so that its own consumer is the one that counts."""
    return bool(frame.f_code.co_flags & GENERATOR) and _has_yield_from(frame.f_code.co_filename, frame.f_lineno)


@lru_cache(maxsize=1024)
def _has_yield_from(filename: str, line: int) -> bool:
    return any(isinstance(node, ast.YieldFrom) for node in _nodes_around(filename, line))


@lru_cache(maxsize=1024)
def _yields_inside_block(filename: str, line: int) -> bool:
    """Whether a `yield` follows that line inside its `with` statement. Where that is not known, one may."""
    block = None
    for node in _nodes_around(filename, line):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            block = None
        elif isinstance(node, ast.With | ast.AsyncWith):
            block = node
    return block is None or any(node.lineno >= line for node in _own_yields(block))


@lru_cache(maxsize=1024)
def _held_over_a_yield(filename: str, line: int) -> tuple[str, ...]:
    """The names bound by the `with` statements around the line in which a `yield` follows it."""
    return tuple(
        item.optional_vars.id
        for block in _nodes_around(filename, line)
        if isinstance(block, ast.With | ast.AsyncWith) and any(node.lineno >= line for node in _own_yields(block))
        for item in block.items
        if isinstance(item.optional_vars, ast.Name)
    )


@lru_cache(maxsize=1024)
def _emptied_after(filename: str, line: int) -> tuple[str, ...]:
    """The names on which the function calls `close` or the like, between that line and its next `yield`."""
    around = _nodes_around(filename, line)
    functions = [node for node in around if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    if not functions:
        return ()
    next_yield = min((node.lineno for node in _own_yields(functions[-1]) if node.lineno >= line), default=math.inf)
    return tuple(
        node.value.id
        for node in ast.walk(functions[-1])
        if isinstance(node, ast.Attribute) and node.attr in _EMPTYING_A_STACK and line <= node.lineno <= next_yield
        if isinstance(node.value, ast.Name)
    )


def _nodes_around(filename: str, line: int) -> list[ast.AST]:
    """The statements and expressions that contain the line, outermost first. None, without the source."""
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:  # the file has changed since it was imported
        return []
    located = (node for node in ast.walk(tree) if isinstance(node, ast.stmt | ast.expr))
    return [node for node in located if node.lineno <= line <= (node.end_lineno or 0)]


def _own_yields(node: ast.AST) -> Iterator[ast.expr]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Yield | ast.YieldFrom):
            yield child
        elif not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            yield from _own_yields(child)
