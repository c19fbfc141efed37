"""One scope's models and policies, as candidates for the resolver and as options for a picker."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import date
from typing import Any

from agentroster._app.catalog_view import Catalog
from agentroster._names.layers import Definition
from agentroster._names.model_rules import tags_of
from agentroster._names.tables import LIST, MODEL_RULES, Lookup, listed
from agentroster._scopes.lookup import not_found
from agentroster._scopes.paths import needed_by
from agentroster._scopes.position import Position
from agentroster._values.frozen import freeze_strings
from agentroster._values.ids import ComponentId
from agentroster._values.policies import AgentModelPolicy, ModelResolverPolicy
from agentroster._values.profiles import profile_of
from agentroster.errors import InvalidDefinition, InvalidName, NoModelAvailable
from agentroster.events.payloads import failure
from agentroster.models.entries import ModelInfo, Prices, Record
from agentroster.models.resolver import Candidate, Preference, ResolvedModel, choose, gate, preferences, scope_default

_BY_POLICY = {"denied": "the {}'s policy denies it", "not_allowed": "the {}'s policy does not allow it"}


class ModelOption(Record):
    """One row of a model picker."""

    name: str
    display_name: str
    description: str | None
    provider: str | None
    model_id: str | None
    aliases: tuple[str, ...]
    labels: tuple[str, ...]
    tags: tuple[str, ...]
    capabilities: tuple[str, ...]
    context_window: int | None
    deprecation_date: date | None
    prices: Prices | None
    is_default: bool


class ModelChoice:
    """The models and policies of one scope. Each thing that it reads is a lookup, under the sharing rule."""

    def __init__(self, catalog: Catalog, position: Position, failed: Collection[str]) -> None:
        self._failed = {ComponentId(name, "model").ref for name in freeze_strings("failed", failed)}
        self._catalog, self.position, self.scope = catalog, position, position.untied
        position.ask(MODEL_RULES)
        self._policies: list[ModelResolverPolicy] = self.scope.current_table().policies()
        self._labels = {label: refs for policy in self._policies for label, refs in policy.labels.items()}
        self._passed: dict[str, Definition] = {}
        self._has_needs = True
        """If nothing is required of a model, nothing is read about it. The first profile may take long to import."""

    def policy_of(self, policy: AgentModelPolicy | str | None) -> AgentModelPolicy:
        if isinstance(policy, str):
            id = ComponentId(policy, "agent")
            if (agent := self.position.ask(id).declared) is None:
                raise not_found(id, self.scope)
            policy = agent.options.get("model_policy")
        if not isinstance(policy, AgentModelPolicy | None):
            raise InvalidDefinition(f"expected an AgentModelPolicy or an agent's name, not a {type(policy).__name__}")
        return policy or AgentModelPolicy()

    @contextmanager
    def resolving(
        self,
        asked: AgentModelPolicy | str | None,
        override: str | None,
        previous: ResolvedModel | None,
        parent: ResolvedModel | None,
        context_tokens: int | None,
    ) -> Iterator[tuple[Definition, ResolvedModel]]:
        """Chooses, lets the block build the winner, and reports all of it."""
        policy, agent = self.policy_of(asked), ComponentId(asked, "agent") if isinstance(asked, str) else None
        for name, record in (("previous", previous), ("parent", parent)):
            if not isinstance(record, ResolvedModel | None):
                raise InvalidDefinition(f"{name} is a ResolvedModel. Read one with ResolvedModel.model_validate_json")
        if not isinstance(override, str | None) or not isinstance(context_tokens, int | None):
            raise InvalidDefinition("override is a name, and context_tokens is a whole number")
        needs = {"required_capabilities": policy.required_capabilities, "context_tokens": context_tokens}
        self._has_needs = bool(policy.required_capabilities) or context_tokens is not None
        try:
            self._report("model.resolution_started", agent, needs)
            wanted = preferences(policy, self._policies, override, previous, parent)
            winner, rejections = choose(wanted, self._candidates, policy.required_capabilities, context_tokens)
            for rejection in rejections:
                self._report("model.resolution_candidate_rejected", _id_of(rejection.model), rejection._asdict())
            if override is not None and not (winner and winner[0].source == "override"):
                self._report("model.override_skipped", _id_of(override), rejections[0]._asdict())
            if winner is None:
                raise self._no_model(agent, rejections)
            preference, model = winner
            info = self._info(model.provider, model.model_id, quietly=False)
            record = ResolvedModel(
                name=model.name,
                provider=model.provider,
                model_id=model.model_id,
                catalog_entry=info.id if info else None,
                catalog_snapshot=self._catalog.edition() if info else None,
                source=preference.source,
                requested=preference.requested,
                selected_at=self._catalog._reporter.bus.now(),
                fallback_from=rejections[0].model if rejections else None,
                inheritable=policy.inherit_parent_model,
                **needs,  # type: ignore[arg-type]
            )
            yield self._passed[model.name], record
        except BaseException as error:
            self._report("model.resolution_failed", agent, failure(error))
            raise
        if self._catalog._reporter.bus.heard["model.resolved"]:
            self._report("model.resolved", _id_of(record.name), dict(vars(record)))

    def check(self, policy: AgentModelPolicy) -> None:
        wanted = preferences(policy, self._policies, None, None, None)
        winner, rejections = choose(wanted, self._candidates, policy.required_capabilities, None)
        if winner is None:
            raise self._no_model(None, rejections)

    def options(self, policy: AgentModelPolicy, context_tokens: int | None) -> Iterator[ModelOption]:
        table = self.scope.current_table()
        default = scope_default(self._policies)
        defaults = self._candidates(Preference("scope_default", default)) if default else ()
        default_name = next((model.name for model in defaults if not model.refusal), None)
        for lookup in listed(self.position.ask(LIST + "model")):
            assert lookup.declared is not None
            id, declared, model = lookup.declared.id, lookup.declared.options, self._candidate(lookup.question, lookup)
            if declared.get("hidden") or gate(model, policy.required_capabilities, context_tokens):
                continue
            info = self._info(model.provider, model.model_id)
            yield ModelOption(
                name=id.ref,
                display_name=declared.get("display_name", id.spelling),
                description=declared.get("description"),
                provider=model.provider,
                model_id=model.model_id,
                aliases=tuple(old.ref for old in sorted(table.aliases()) if self._means(old, lookup)),
                labels=tuple(
                    x for x, refs in self._labels.items() if any(self._means(f"model:{r}", lookup) for r in refs)
                ),
                tags=declared.get("tags", ()),
                capabilities=tuple(sorted(model.capabilities)),
                context_window=model.context_window,
                deprecation_date=info.deprecation_date if info else None,
                prices=info.prices if info else None,
                is_default=id.ref == default_name,
            )

    def _means(self, question: str, lookup: Lookup) -> bool:
        return self.position.ask(question).declared is lookup.declared

    def _candidates(self, preference: Preference) -> Iterator[Candidate]:
        """A word is a model's name or alias, else a label, else a tag. A stored record holds a name."""
        if (id := _id_of(preference.requested)) is None:
            yield Candidate(preference.requested[:128], ("not_registered", "that is not a valid name"))
            return
        lookup = self.position.ask(id)
        found = [(id.ref, lookup)]
        if not (lookup.declared or lookup.refused or preference.record):
            if id.ref in self._labels:
                found = [(ref, self.position.ask(f"model:{ref}")) for ref in self._labels[id.ref]] or found
            else:
                found = self._tagged(id.ref) or found
        for ref, lookup in found:
            yield self._candidate(ref, lookup)

    def _tagged(self, tag: str) -> list[tuple[str, Lookup]]:
        """Of a model's versions, only the one that its name means here, provided that this has the tag."""
        models = {x.declared or x.refused: x for x in self.position.ask(LIST + "model").parts}
        tagged = {model: lookup for model, lookup in models.items() if model and tag in tags_of(model)}
        meant = {model: self.position.ask(model.id.key).declared for model in tagged}
        return [(model.id.ref, x) for model, x in tagged.items() if meant[model] is model or meant[model] not in tagged]

    def _candidate(self, ref: str, lookup: Lookup) -> Candidate:
        if lookup.refused and lookup.refusal:
            role, reason = lookup.refusal
            return Candidate(lookup.refused.id.ref, (reason, _BY_POLICY[reason].format(role)))
        if lookup.declared is None or lookup.definition is None:
            return Candidate(ref, ("not_registered", "no model is registered under that name here"))
        name, options = lookup.declared.id.ref, lookup.declared.options
        if lookup.definition.required:
            return Candidate(name, ("unfilled", "it is Required(), and nothing supplies it here"))
        if name in self._failed:
            return Candidate(name, ("failed", "its provider has just failed"))
        self._passed[name] = lookup.definition
        provider, model_id = options.get("provider"), options.get("model_id")
        if not self._has_needs:
            return Candidate(name, None, provider, model_id)
        info = self._info(provider, model_id)
        declared, in_catalog = options.get("capabilities"), info.capabilities if info else None
        capabilities = {*(declared or ()), *(in_catalog or ())}
        window = options.get("context_window") or (info.context_window if info else None)
        is_described = declared is not None or in_catalog is not None
        if not (is_described and window):
            profile = profile_of(lookup.declared.value, provider, model_id)
            capabilities = capabilities if is_described else {*profile.capabilities}
            window = window or profile.context_window
        return Candidate(name, None, provider, model_id, capabilities, window)

    def _info(self, provider: str | None, model_id: str | None, *, quietly: bool = True) -> ModelInfo | None:
        if not (provider and model_id):
            return None
        found = self._catalog.find(provider, model_id, self.position, quietly=quietly)
        return found.info if found else None

    def _report(self, kind: str, component: ComponentId | None, payload: Any) -> None:
        self._catalog._reporter.emit(self.scope, kind, component, payload)

    def _no_model(self, agent: ComponentId | None, rejections: list[Any]) -> NoModelAvailable:
        lines = "".join(f"\n  {rejection}" for rejection in rejections) or (
            " Nothing names one: give the agent's policy or the scope's a default_model"
        )
        return NoModelAvailable(
            f"no model is available{f' to {agent.label}' if agent else ''} {self.scope.label}.{lines}{needed_by()}",
            rejections,
        )


def _id_of(ref: str) -> ComponentId | None:
    try:
        return ComponentId(ref, "model")
    except InvalidName:
        return None
