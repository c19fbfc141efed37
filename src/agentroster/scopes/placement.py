"""Refusing a run or an override that is opened where the context cannot keep it to its block.

A generator has no context of its own. If it yields inside a run, its consumer is in that run, and it resumes in
whichever run is current then. A sync FastAPI dependency is entered in a worker thread, whose context is thrown
away. Neither can be told from the context afterwards, so the call stack is read when the block is entered.
"""

from __future__ import annotations

import ast
import inspect
import linecache
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType

from agentroster.errors import ScopeError

GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR

ENTERING = frozenset({"__enter__", "__aenter__", "enter_context", "enter_async_context"})
"""The functions that enter a block on behalf of their caller."""

# These resume a generator in order to hold its block open around other code: a fixture's, or a factory's.
_FIXTURE_RUNNERS = ("_pytest", "pluggy", "pytest_asyncio", "pytest_trio", "behave", "agentroster")
_THREAD_POOLS = ("anyio", "trio", "asgiref", "concurrent")


def check_placement(what: str, frame: FrameType | None) -> None:
    """Raise unless the block that `frame` is entering will be current for its own code, and for no other."""
    while frame is not None:
        if frame.f_code.co_name in ENTERING:
            frame = frame.f_back
            if frame and _package(frame) in _THREAD_POOLS and not _is_coroutine(frame):
                raise ScopeError(
                    f"{what} is opened in a worker thread whose context is thrown away, so it would have no effect. "
                    "If this is a FastAPI dependency, declare it with `async def`"
                )
        elif frame.f_code.co_flags & GENERATOR and _yields_inside_block(frame.f_code.co_filename, frame.f_lineno):
            generator, frame = frame, frame.f_back
            if frame and _runs_fixtures(frame):
                return
            if not frame or not (frame.f_code.co_name in ENTERING or _delegates(frame)):
                raise ScopeError(
                    f"{generator.f_code.co_name}() yields inside {what}, which would move its consumer there too. "
                    "Decorate the generator with @agentroster.own_context, or open the block around the code that "
                    "consumes it"
                )
        else:
            return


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
