"""Reading a callable's parameters, also where annotations are strings."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable, Collection
from typing import Annotated, Any, ForwardRef, Union, get_args, get_origin


def function_of(target: Any) -> Any:
    """The function whose code runs when `target` is called."""
    while isinstance(target, functools.partial):
        target = target.func
    if inspect.isclass(target):
        return target.__init__
    return target if inspect.isroutine(target) else type(target).__call__


def is_async(target: Any) -> bool:
    """Whether calling `target` is known to give a coroutine."""
    return inspect.iscoroutinefunction(target) or inspect.iscoroutinefunction(function_of(target))


def is_plain_class(target: Any) -> bool:
    """Whether calling it only passes the arguments to `__init__`, and returns the instance."""
    return type(target) is type and inspect.getattr_static(target, "__new__") is object.__new__


def positional_names(target: Any) -> tuple[str, ...]:
    """The parameters that certainly mean the same by position as by name: those of a plain function or class."""
    is_class = is_plain_class(target)
    function = target.__init__ if is_class else target
    if not inspect.isfunction(function) or function.__code__.co_posonlyargcount:
        return ()
    return function.__code__.co_varnames[is_class : function.__code__.co_argcount]


def signature_of(target: Callable[..., Any]) -> inspect.Signature | None:
    """The signature, with each string annotation evaluated where its names can be found.

    Annotations are taken one at a time, because one name imported under `TYPE_CHECKING` would
    make `get_type_hints` give up on all of them.
    """
    try:
        signature = inspect.signature(target)
    except (TypeError, ValueError):
        return None
    function = inspect.unwrap(function_of(target))
    module = sys.modules.get(getattr(target, "__module__", None) or "")
    names = {**getattr(module, "__dict__", {}), **getattr(function, "__globals__", {})}

    def evaluate(annotation: Any) -> Any:
        if isinstance(annotation, ForwardRef):
            annotation = annotation.__forward_arg__
        try:
            return eval(annotation, names) if isinstance(annotation, str) else annotation
        except (NameError, AttributeError, TypeError, SyntaxError):
            return annotation

    # Twice, for an annotation that is quoted although the module defers them all.
    parameters = [p.replace(annotation=evaluate(evaluate(p.annotation))) for p in signature.parameters.values()]
    return signature.replace(parameters=parameters, return_annotation=evaluate(signature.return_annotation))


def annotated_as(annotation: Any, classes: Collection[type]) -> type | None:
    """Which of `classes` the annotation names, bare, optional or `Annotated`."""
    if isinstance(annotation, str):
        name = annotation.removesuffix(" | None").rpartition(".")[2]
        return next((cls for cls in classes if cls.__name__ == name), None)
    if get_origin(annotation) is Annotated:
        return annotated_as(get_args(annotation)[0], classes)
    if get_origin(annotation) in (Union, types.UnionType):
        members = [member for member in get_args(annotation) if member is not types.NoneType]
        return annotated_as(members[0], classes) if len(members) == 1 else None
    return next((cls for cls in classes if annotation is cls), None)
