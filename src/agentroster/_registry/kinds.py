"""How a type checker learns which options each kind's view takes. At run time, `check_kind_takes` decides.

A `TypedDict` cannot be a type parameter of `**options`. So each kind's keywords are written as a function's, and
`view_taking` carries them over to `register` as a `ParamSpec`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, Unpack, overload

from agentroster._registry.view import Name, View
from agentroster._values.descriptors import AgentOptions, CommonOptions, GraphOptions, ListenerOptions, ModelOptions

P = ParamSpec("P")
T = TypeVar("T")


class KindView(View, Generic[P]):
    """A `View` whose `register` takes the keywords `P`. It adds nothing at run time."""

    __slots__ = ()

    if TYPE_CHECKING:

        @overload  # type: ignore[override, no-overload-impl]
        def register(self, name: Name, source: T, *_: P.args, **options: P.kwargs) -> T: ...
        @overload
        def register(self, name: Name = ..., *_: P.args, **options: P.kwargs) -> Callable[[T], T]: ...
        @overload
        def register(self, name: T, *_: P.args, **options: P.kwargs) -> T: ...

        def register_factory(  # type: ignore[override]
            self, name: Name, fn: Callable[..., Any], *_: P.args, **options: P.kwargs
        ) -> None: ...


if TYPE_CHECKING:

    def view_taking(keywords: Callable[P, None]) -> KindView[P]: ...

    def common(*, replace: bool = False, **options: Unpack[CommonOptions]) -> None: ...
    def of_agents(*, replace: bool = False, **options: Unpack[AgentOptions]) -> None: ...
    def of_graphs(*, replace: bool = False, **options: Unpack[GraphOptions]) -> None: ...
    def of_models(*, replace: bool = False, **options: Unpack[ModelOptions]) -> None: ...
    def of_listeners(*, replace: bool = False, **options: Unpack[ListenerOptions]) -> None: ...
