"""A model that declares no capabilities or window has those of its framework's profile."""

import subprocess
import sys

import pytest
from dependency_injector import providers
from langchain_openai import ChatOpenAI
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from agentroster import AgentModelPolicy, CatalogEntry
from agentroster.errors import NoModelAvailable

NAMED = {"provider": "openai", "model_id": "gpt-4.1"}


def pydantic_model(name, **profile):
    return OpenAIChatModel(name, provider=OpenAIProvider(api_key="key"), profile=profile or None)


def needing(*capabilities):
    return AgentModelPolicy(default_model="main", required_capabilities=capabilities)


SOURCES = {
    "Pydantic AI": lambda: (pydantic_model("gpt-4.1"), {}),
    "LangChain": lambda: (ChatOpenAI(model="gpt-4.1", api_key="key").bind(temperature=0), {}),
    "a name": lambda: ("openai:gpt-4.1", {}),
    "a factory": lambda: (providers.Factory(pytest.fail, "it was built"), NAMED),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_gpt_4_1_calls_tools_and_has_a_window_without_being_built(registry, kind):
    source, options = SOURCES[kind]()
    registry.models.register("main", source, **options)
    registry.models.check(needing("tool_calling", "structured_output"))
    assert [option.name for option in registry.models.options(context_tokens=900_000)] == ["main"]
    with pytest.raises(NoModelAvailable, match="reasoning"):
        registry.models.check(needing("reasoning"))


@pytest.mark.parametrize("framework", ["pydantic_ai", "langchain_core"])
def test_either_framework_alone_knows_a_factorys_model_by_its_name(framework):
    program = f"""
import {framework}
from dependency_injector import providers
from agentroster import Registry
registry = Registry()
registry.models.register("main", providers.Factory(object), provider="openai", model_id="gpt-4.1")
registry.models.register("other", providers.Factory(object), provider="nobody", model_id="gpt-4.1")
print(["tool_calling" in option.capabilities for option in registry.models.options()])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[True, False]"


def test_what_is_declared_or_in_the_catalog_stands_in_place_of_the_profile(registry):
    registry.models.register("declared", pydantic_model("gpt-4.1"), capabilities=["vision"], context_window=5)
    registry.models.register("listed", pydantic_model("gpt-4.1"), **NAMED)
    registry.catalog.override(CatalogEntry(**NAMED, capabilities=(), context_window=7))
    found = [(option.capabilities, option.context_window) for option in registry.models.options()]
    assert found == [(("vision",), 5), ((), 7)]


def test_a_fallback_model_has_only_what_all_its_members_have(registry):
    members = pydantic_model("gpt-5"), pydantic_model("gpt-4.1", supports_tools=False, context_window=8)
    registry.models.register("main", FallbackModel(*members))
    (option,) = registry.models.options()
    assert (option.capabilities, option.context_window) == (("structured_output",), 8)
