"""One agent run's model: chosen under the scope's policies, and changed when its provider fails."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, UserPromptPart
from pydantic_ai.models import Model, infer_model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import AgentInfo, FunctionModel
from pydantic_ai.models.wrapper import WrapperModel

from agentroster.components.ids import ComponentId
from agentroster.components.policies import AgentModelPolicy, as_name
from agentroster.errors import NoModelAvailable, TypeMismatch
from agentroster.models.resolver import ResolvedModel
from agentroster.registry.registry import Registry
from agentroster.scopes.position import locate_use
from agentroster.scopes.scope import Scope
from agentroster.testing.fakes import FakeModel


class Choice(NamedTuple):
    model: Model
    id: ComponentId
    provider: str | None
    model_id: str | None
    defaults: dict[str, Any] | None = None
    record: ResolvedModel | None = None


@dataclass
class Chooser:
    registry: Registry
    policy: AgentModelPolicy | str | None
    override: str | None
    previous: ResolvedModel | None
    parent: ResolvedModel | None
    root_run_id: str
    current: Choice | None = None
    failed: list[str] = field(default_factory=list)

    async def select(self, ctx: object = None) -> Model:
        if self.current is None:
            handle, record = await self.registry.models.aresolve(
                self.policy, self.override, self.previous, self.parent, failed=self.failed
            )
            id = ComponentId(record.name, "model")
            defaults = self.registry.models.describe(id).metadata.request_defaults
            self.current = Choice(_as_model(handle, id), id, record.provider, record.model_id, defaults, record)
        return self.current.model

    async def after_failure(self, model: Model) -> Model | None:
        """The next model that may be used, if there is one and `model` was the chosen one."""
        if self.current is None or not _wraps(model, self.current.model):
            return None
        self.failed.append(self.current.id.ref)
        self.current = None
        try:
            return await self.select()
        except NoModelAvailable:
            return None

    def identify(self, model: Model) -> Choice:
        """What is about to serve a request. An agent's own model, or `agent.override`, gets past no policy."""
        scope, _ = locate_use(self.registry._app, self.registry._bound, "a model")
        if is_restricted := scope.current_table().restricts_models():
            _refuse_denied_parts(model, scope)
        if self.current and self.current.model is model:
            return self.current
        models = self.registry.models
        for each in models.list(include_hidden=True):
            known = each.metadata
            is_plain = each.lifetime is None and not each.required
            if (known.provider, known.model_id) == (model.system, model.model_name) or (
                is_plain and models.get(each.id) is model
            ):
                return Choice(model, each.id, known.provider or model.system, known.model_id or model.model_name)
        if is_restricted:
            raise NoModelAvailable(
                f"the agent's own model, {model.system}/{model.model_name}, is no registered model that may be used "
                f"{scope.label}. Register it with that provider and model_id, or give the agent a model_policy",
                [],
            )
        name = as_name(f"{model.system}/{model.model_name}") or "unregistered"
        return Choice(model, ComponentId(name, "model"), model.system, model.model_name)


def _refuse_denied_parts(model: Model, scope: Scope) -> None:
    """A registered object that the scope may not use stays forbidden under another name, or inside a wrapper."""
    table = scope.current_table()
    usable = {id(d.value) for lookup in table.visible("model") for d in (lookup.declared, lookup.definition) if d}
    others = {id(part) for part in _parts(model)} - usable
    if others and any(id(definition.value) in others for definition in table.definitions()):
        raise NoModelAvailable(f"the agent's own model, or a part of its chosen one, may not be used {scope.label}")


def _parts(model: Model) -> Iterator[Model]:
    yield model
    inner = model.models if isinstance(model, FallbackModel) else []
    for each in [model.wrapped] if isinstance(model, WrapperModel) else inner:
        yield from _parts(each)


def _wraps(outer: Model, inner: Model) -> bool:
    return outer is inner or (isinstance(outer, WrapperModel) and _wraps(outer.wrapped, inner))


def _as_model(handle: Any, id: ComponentId) -> Model:
    if isinstance(handle, Model | str):
        return infer_model(handle)
    if not isinstance(handle, FakeModel):
        raise TypeMismatch(f"{id.label} is a {type(handle).__name__}, not a Pydantic AI model or the name of one")

    async def reply(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
        prompts = [part.content for message in messages for part in message.parts if isinstance(part, UserPromptPart)]
        answer = await handle.ainvoke(prompts[-1] if prompts else None)
        return ModelResponse([TextPart(answer) if isinstance(answer, str) else answer])

    return FunctionModel(reply, model_name="fake")
