"""`registry.models`: the view of models, which can also choose one and list them for a picker."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from agentroster._app.catalog_view import Catalog
from agentroster._gate.origins import note_model
from agentroster._registry.kinds import KindView, P
from agentroster._registry.model_choice import ModelOption, Shelf
from agentroster._scopes.lookup import aprovide, provide
from agentroster._scopes.position import locate
from agentroster._values.policies import AgentModelPolicy
from agentroster.models.resolver import ResolvedModel


class ModelView(KindView[P]):
    __slots__ = ()

    def resolve(
        self,
        policy: AgentModelPolicy | str | None = None,
        override: str | None = None,
        previous: ResolvedModel | None = None,
        parent: ResolvedModel | None = None,
        *,
        context_tokens: int | None = None,
        failed: Collection[str] = (),
    ) -> tuple[Any, ResolvedModel]:
        """The handle and the record of the first model that may be used.

        `policy` may be an agent's name. `failed` names models to pass over, since their provider has just failed.
        """
        shelf = self._shelf(failed)
        with shelf.resolving(policy, override, previous, parent, context_tokens) as (definition, record):
            return note_model(definition, provide(shelf.position, definition)), record

    async def aresolve(
        self,
        policy: AgentModelPolicy | str | None = None,
        override: str | None = None,
        previous: ResolvedModel | None = None,
        parent: ResolvedModel | None = None,
        *,
        context_tokens: int | None = None,
        failed: Collection[str] = (),
    ) -> tuple[Any, ResolvedModel]:
        """Like `resolve`, where a model's factory is async."""
        shelf = self._shelf(failed)
        with shelf.resolving(policy, override, previous, parent, context_tokens) as (definition, record):
            return note_model(definition, await aprovide(shelf.position, definition)), record

    def check(self, policy: AgentModelPolicy | str | None = None) -> None:
        """Raise `NoModelAvailable` if `resolve` would. It builds nothing, and reports nothing."""
        shelf = self._shelf()
        shelf.check(shelf.policy_of(policy))

    def options(
        self, policy: AgentModelPolicy | str | None = None, *, context_tokens: int | None = None
    ) -> builtins.list[ModelOption]:
        """For a picker: the models that this scope may use and, given a policy, that meet its needs. Builds nothing."""
        shelf = self._shelf()
        return builtins.list(shelf.options(shelf.policy_of(policy), context_tokens))

    def _shelf(self, failed: Collection[str] = ()) -> Shelf:
        app, bound = self._app, self._bound
        return Shelf(Catalog(app, app.reporter, bound), locate(app, bound, "a model"), failed)


if TYPE_CHECKING:

    def model_view_taking(keywords: Callable[P, None]) -> ModelView[P]: ...
