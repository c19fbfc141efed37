"""Model policies: what an agent needs, and what a scope may have."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from agentroster._values.access import covers, parse_patterns
from agentroster._values.frozen import EMPTY, FrozenDict, freeze_strings
from agentroster._values.ids import ComponentId
from agentroster.errors import InvalidDefinition, InvalidName


def _ref(name: str) -> str:
    return ComponentId(name, "model").ref


def _refs(field: str, names: Iterable[str] | None) -> tuple[str, ...]:
    return tuple(map(_ref, freeze_strings(field, names)))


@dataclass(frozen=True)
class ModelHint:
    """A model, alias, label or tag that an agent would like. The highest `priority` is tried first.

    Raises `InvalidName` for a bad name, and `InvalidDefinition` if the priority is not a number.
    """

    model: str
    priority: float = 0

    def __post_init__(self) -> None:
        vars(self)["model"] = _ref(self.model)
        if not isinstance(self.priority, int | float) or self.priority != self.priority:
            raise InvalidDefinition(f"a hint's priority is a number, not {self.priority!r}")


@dataclass(frozen=True, kw_only=True)
class AgentModelPolicy:
    """What an agent wants of a model: its `model_policy` option, or an argument of `registry.models.resolve`.

        AgentModelPolicy(default_model="fast", fallback_models=["smart"], required_capabilities=["tools"])

    `default_model`, `fallback_models` and `hints` name the candidates, each of which must have the
    `required_capabilities`. With `reuse_resolved_model`, a conversation keeps its earlier model while that may be used.
    The scope's `ModelResolverPolicy` can refuse any of them. A bad name raises `InvalidName`.
    """

    default_model: str | None = None
    fallback_models: Sequence[str] = ()
    hints: Sequence[ModelHint] = ()
    required_capabilities: Collection[str] = ()
    reuse_resolved_model: bool = False
    inherit_parent_model: bool = False
    """The agent takes its parent's model, and hands its own to children. Both must say so."""

    def __post_init__(self) -> None:
        hints = [self.hints] if isinstance(self.hints, str | ModelHint) else self.hints
        vars(self).update(
            default_model=None if self.default_model is None else _ref(self.default_model),
            fallback_models=_refs("fallback_models", self.fallback_models),
            hints=tuple(hint if isinstance(hint, ModelHint) else ModelHint(hint) for hint in hints),
            required_capabilities=freeze_strings("required_capabilities", self.required_capabilities),
        )

    def words(self) -> list[str]:
        """Every name, alias, label or tag that it mentions."""
        return list(filter(None, [self.default_model, *self.fallback_models, *(hint.model for hint in self.hints)]))


@dataclass(frozen=True, kw_only=True)
class ModelResolverPolicy:
    """Which models a scope may use: the `model_policy` of the registry, a tenant or a run. Every enclosing one applies.

        ModelResolverPolicy(denied_models=["openai/*"], default_model="fast", labels={"cheap": ["fast"]})

    `allowed_models` and `denied_models` take names, aliases, labels, tags, `provider/model_id` and `prefix/*`.
    `default_model` and `fallback_order` add candidates to the agent's own. `labels` gives a name to a list of models.

    Raises `InvalidDefinition` for a version in `allowed_models`, and for a label inside a label.

    Every scope must allow a model, and any scope can deny it. `allowed_models=None` allows all, and `[]` none. The
    innermost `default_model` and `fallback_order` win, and so does the innermost meaning of each label.

    A denied entry matches in every meaning that it has: name, label and tag alike. `provider/model_id` also matches
    that id with a date suffix, and its aliases in the catalog. A model without a `provider` is denied if the one that
    it replaces is. An allowed entry uses only the labels, aliases and tags of its own scope and outer ones, so an inner
    scope cannot widen it.

    The lists apply to a tenant's own models and to fakes too, by the name and `provider` that they declare. A refused
    model is absent from `get`, `list`, `invoke` and dependencies.
    """

    allowed_models: Sequence[str] | None = None
    """`None` allows all, and an empty list none."""
    denied_models: Sequence[str] = ()
    default_model: str | None = None
    fallback_order: Sequence[str] = ()
    labels: Mapping[str, Sequence[str]] = field(default_factory=lambda: EMPTY)

    def __post_init__(self) -> None:
        def patterns(name: str, texts: Iterable[str]) -> tuple[str, ...]:
            parsed = parse_patterns(name, {"models": map(_without_colons, freeze_strings(name, texts))})["models"]
            return tuple(sorted({pattern.partition("@")[0] for pattern in parsed}))  # a policy covers every version

        vars(self)["allowed_models"] = allowed = self.allowed_models and freeze_strings(
            "allowed_models", self.allowed_models
        )
        if pinned := [text for text in allowed or () if "@" in text]:
            raise InvalidDefinition(f"allowed_models covers every version of a name, so it cannot take {pinned[0]!r}")
        labels = FrozenDict({_ref(label): _refs("a label's models", names) for label, names in self.labels.items()})
        if len(labels) < len(self.labels):
            raise InvalidDefinition("a label is given twice, in two spellings")
        if nested := [ref for refs in labels.values() for ref in refs if ref in labels]:
            raise InvalidDefinition(f'a label holds models and aliases, and not another label such as "{nested[0]}"')
        vars(self).update(
            allowed_models=None if self.allowed_models is None else patterns("allowed_models", self.allowed_models),
            denied_models=patterns("denied_models", self.denied_models),
            default_model=None if self.default_model is None else _ref(self.default_model),
            fallback_order=_refs("fallback_order", self.fallback_order),
            labels=labels,
        )

    def words(self) -> list[str]:
        """Every name, alias, label, tag or pattern that it mentions."""
        lists = [self.allowed_models or (), self.denied_models, self.fallback_order, *self.labels.values()]
        return list(filter(None, [self.default_model, *(word for words in lists for word in words)]))

    def denies(self, names: Collection[str]) -> bool:
        """Whether `denied_models` covers any of one model's `names`."""
        return any(covers(self.denied_models, name) for name in names)

    def allows(self, name: str, other_names: Collection[str]) -> bool:
        """Whether `allowed_models` has the model. A wildcard counts only for its own `name`, not for `other_names`."""
        allowed = self.allowed_models
        return allowed is None or covers(allowed, name) or any(each in allowed for each in other_names)


def _without_colons(text: str) -> str:
    """Providers' ids have them, as in `ollama/llama3:8b`, and names cannot."""
    provider, slash, rest = text.partition("/")
    return provider + slash + rest.replace(":", "_")


def as_name(text: str) -> str | None:
    """A tag or a `provider/model_id` as a policy's list would spell it, if it can be spelt there."""
    try:
        return ComponentId(_without_colons(text), "model").path
    except InvalidName:
        return None
