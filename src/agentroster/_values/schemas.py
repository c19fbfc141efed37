"""A tool's interface: JSON Schemas and argument validation, both from its signature."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from inspect import Parameter, Signature
from typing import Annotated, Any, get_args, get_origin

from dependency_injector.wiring import Closing, Provide, Provider
from pydantic import ConfigDict, PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter

from agentroster._values.config import RunConfig
from agentroster._values.injected import is_injected
from agentroster._values.signatures import annotated_as
from agentroster.errors import InvalidSchema, TypeMismatch

# Arguments are content: an error names the field and leaves its value out.
_CONFIG = ConfigDict(arbitrary_types_allowed=True, hide_input_in_errors=True)


class ToolInterface:
    """The parameters that a caller, usually a model, may set.

    Not among them: those that DI's wiring or an agent framework injects, those annotated `RunConfig`, and those
    that are `bound` already, as by `functools.partial`.
    """

    def __init__(self, name: str, signature: Signature, bound: Iterable[str], *, is_async: bool) -> None:
        self.is_async = is_async
        self._name = name
        self._returns = signature.return_annotation
        parameters = signature.parameters.values()
        self.config_names = [p.name for p in parameters if annotated_as(p.annotation, [RunConfig])]
        self._reserved = {*bound, *self.config_names, *(p.name for p in parameters if _is_wired(p))}
        from_framework = [p for p in parameters if p.name not in self._reserved and is_injected(p.annotation)]
        self.injected: Mapping[str, Any] = {p.name: p.annotation for p in from_framework}
        """The annotation of each parameter that an agent framework fills, by name."""
        self._needed = {p.name for p in from_framework if p.default is p.empty}
        self._positional = [p for p in parameters if p.kind is p.POSITIONAL_ONLY]
        self._reserved.update(self.injected)
        self._parameters = [
            p if p.kind is p.VAR_KEYWORD else p.replace(kind=p.KEYWORD_ONLY)
            for p in parameters
            if p.name not in self._reserved and p.kind is not p.VAR_POSITIONAL
        ]

    def validate(self, input: Mapping[str, Any]) -> dict[str, Any]:
        """The keyword arguments for a call. Raises pydantic's `ValidationError`."""
        arguments: dict[str, Any] = self._adapter.validate_python(dict(input))
        if self._reserved and (taken := self._reserved.intersection(arguments)):  # they get this far by **kwargs
            raise TypeMismatch(f"{self._name} takes no argument {min(taken)!r} from its caller")
        for parameter in self._parameters:  # plain defaults are left to the callee, which may be a simpler fake
            if parameter.name not in input and arguments.get(parameter.name, self) is parameter.default:
                del arguments[parameter.name]
        return arguments

    def bind(self, tool: Any, arguments: dict[str, Any], injected: Mapping[str, Any]) -> Callable[[], Any]:
        """The call with validated `arguments`, and those of a framework's values that the tool asks for."""
        if self.injected:
            if missing := self._needed - injected.keys():
                raise TypeMismatch(
                    f"{self._name} has the parameter {min(missing)!r}, which only its own framework's agent can fill"
                )
            arguments |= {name: injected[name] for name in self.injected if name in injected}
        by_position = [arguments.pop(p.name, p.default) for p in self._positional]
        return partial(tool, *by_position, **arguments)

    def input_schema(self) -> dict[str, Any]:
        if unknown := [p.annotation for p in self._parameters if isinstance(p.annotation, str)]:
            reason = f"the annotation {unknown[0]!r} names something that its module does not define"
        else:
            try:
                return self._adapter.json_schema()
            except (PydanticUserError, PydanticUndefinedAnnotation) as error:
                reason = error.message
        raise InvalidSchema(f"{self._name} has a parameter without a JSON Schema: {reason}. Pass schema=...")

    def output_schema(self) -> dict[str, Any] | None:
        """`None` where the result is not annotated, or has no JSON form: a tool may return any object."""
        if self._returns is Signature.empty or isinstance(self._returns, str):
            return None
        try:
            return TypeAdapter(self._returns).json_schema(mode="serialization")
        except (PydanticUserError, PydanticUndefinedAnnotation):
            return None

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        def arguments(**keywords: Any) -> dict[str, Any]:
            return keywords

        parameters = [
            p.replace(annotation=Any) if isinstance(p.annotation, str) or p.annotation is p.empty else p
            for p in self._parameters
        ]
        arguments.__name__ = arguments.__qualname__ = self._name
        arguments.__annotations__ = {p.name: p.annotation for p in parameters}
        arguments.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        return TypeAdapter(arguments, config=_CONFIG)  # type: ignore[arg-type]


def _is_wired(parameter: Parameter) -> bool:
    annotated = get_origin(parameter.annotation) is Annotated
    candidates = (parameter.default, *(get_args(parameter.annotation)[1:] if annotated else ()))
    markers: Any = (Provide, Provider, Closing)
    # FastAPI's `Depends(Provide[...])` keeps the marker in `.dependency`.
    return any(isinstance(getattr(c, "dependency", c), markers) or isinstance(c, markers) for c in candidates)


def description_of(candidates: Iterable[Any]) -> str | None:
    """The first docstring that one of `candidates` has of its own."""
    return next((inspect.cleandoc(c.__doc__) for c in candidates if isinstance(c.__doc__, str)), None)
