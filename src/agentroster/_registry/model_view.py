"""`registry.models`: the view of models, which can also choose one and list them for a picker."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from agentroster._app.catalog_view import Catalog
from agentroster._registry.kinds import KindView, P
from agentroster._registry.model_choice import ModelChoice, ModelOption
from agentroster._scopes.lookup import aprovide, provide
from agentroster._scopes.position import locate
from agentroster._values.policies import AgentModelPolicy
from agentroster.models.resolver import ResolvedModel


class ModelView(KindView[P]):
    """`registry.models`: a `View` that can also choose a model by policy, and list the models for a picker."""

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
        """The instance of the first model that may be used, and a `ResolvedModel` that says why it was chosen.

        `policy` may be an agent's name. `override` names a model to try first. `previous` is the conversation's earlier
        choice and `parent` the calling agent's, which count if the policy says so. A model's window must hold
        `context_tokens`. `failed` names models to pass over, since their provider has just failed.

        Raises `NoModelAvailable`, with the reason that each candidate was rejected.

        The candidates are tried in this order, which names the record's `source`, and only the winner is built:

        - `override`;
        - `previous`, if the policy has `reuse_resolved_model`;
        - `parent`, if this policy and the one that chose it both have `inherit_parent_model`;
        - `hint`: the policy's `hints`, the highest priority first;
        - `agent_default` and `scope_default`: the `default_model` of the policy, and then of the scope;
        - `agent_fallback` and `scope_fallback`: the policy's `fallback_models`, and then the scope's `fallback_order`.

        A candidate is read as a model's name or alias, else as a label, else as a tag. A label's models are tried in
        order, and a tag's alphabetically. The `reason` of a rejection is one of these:

        - `not_registered`: no model has that name, or `allow` or `deny` filters it out;
        - `denied` or `not_allowed`: a scope's policy refuses it;
        - `failed`: it is in `failed`;
        - `unfilled`: it is a `Required()` that nothing supplies;
        - `changed`: it comes from a record, and the name now has another `provider` or `model_id`;
        - `missing_capability`: it is not known to have all of the policy's `required_capabilities`;
        - `context_unknown` or `context_too_small`: its window is not known to hold `context_tokens`.
        """
        choice = self._choice(failed)
        with choice.resolving(policy, override, previous, parent, context_tokens) as (definition, record):
            return provide(choice.position, definition), record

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
        """Like `resolve`, but it awaits async factories."""
        choice = self._choice(failed)
        with choice.resolving(policy, override, previous, parent, context_tokens) as (definition, record):
            return await aprovide(choice.position, definition), record

    def check(self, policy: AgentModelPolicy | str | None = None) -> None:
        """Raise `NoModelAvailable` if `resolve` would. It builds nothing, and reports nothing."""
        choice = self._choice()
        choice.check(choice.policy_of(policy))

    def options(
        self, policy: AgentModelPolicy | str | None = None, *, context_tokens: int | None = None
    ) -> builtins.list[ModelOption]:
        """For a picker: the models that this scope may use and, given a policy, that meet its needs. Builds nothing."""
        choice = self._choice()
        return builtins.list(choice.options(choice.policy_of(policy), context_tokens))

    def _choice(self, failed: Collection[str] = ()) -> ModelChoice:
        app, bound = self._app, self._bound
        return ModelChoice(Catalog(app, app.reporter, bound), locate(app, bound, "a model"), failed)


if TYPE_CHECKING:

    def model_view_taking(keywords: Callable[P, None]) -> ModelView[P]: ...
