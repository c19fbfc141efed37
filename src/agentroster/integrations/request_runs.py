"""Which requests get a run, and whose it is: the options that the ASGI and WSGI middleware share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from agentroster import Registry
from agentroster._values.frozen import freeze_strings
from agentroster.adapters import RunBlock, check_type, has_tenants, request_run
from agentroster.errors import InvalidDefinition, TypeMismatch, UnknownTenant


class RequestRuns:
    """A middleware calls each of `functions` in order, passes each answer through `checked`, and calls `run_for`."""

    def __init__(
        self,
        registry: Registry,
        functions: Mapping[str, Callable[[Any], Any] | None],
        *,
        anonymous: bool,
        exclude: Iterable[str],
    ) -> None:
        check_type("registry", registry, Registry)
        self.functions = {option: function for option, function in functions.items() if function is not None}
        if not all(map(callable, self.functions.values())):
            raise InvalidDefinition("tenant, user and thread_id are functions of the request")
        paths = freeze_strings("exclude", exclude)
        if not all(path.startswith("/") for path in paths):
            raise InvalidDefinition('exclude is a list of paths that start with "/"')
        if patterns := [path for path in paths if any(sign in path for sign in "*?{}")]:
            raise InvalidDefinition(
                f"exclude takes plain paths, not the pattern {patterns[0]!r}. Each path covers all that is below it"
            )
        self.excluded = {path.rstrip("/") or "/" for path in paths}
        self._excluded_below = tuple(f"{path}/" for path in self.excluded - {"/"})
        self._registry, self._anonymous = registry, anonymous

    def excludes(self, path: str) -> bool:
        """`path` is the one within the app."""
        is_excluded = path in self.excluded or path.startswith(self._excluded_below)
        return is_excluded and ".." not in path.split("/")  # which an app further in might resolve

    def checked(self, option: str, answer: object) -> str | None:
        """A request that needs a tenant and names none is refused here, before the other functions are asked."""
        if isinstance(answer, str):
            return answer
        if answer is not None:
            raise TypeMismatch(f"the `{option}` function must return a string or None, not {type(answer).__name__}")
        if option == "tenant" and has_tenants(self._registry) and not self._anonymous:
            raise UnknownTenant("the request names no tenant")
        return None

    def run_for(self, answers: Mapping[str, Any]) -> RunBlock[Registry]:
        return request_run(self._registry, anonymous=self._anonymous, **answers)
