import pytest
from dependency_injector import providers

from agentroster import Components, Ref, Registry, RegistryContainer, RunConfig, Tenant
from agentroster.errors import ComponentNotFound


def test_a_tenant_brings_its_own_prompt_and_the_others_share_the_agent():
    class App(RegistryContainer):
        prompts = Components(support="Be brief.")
        agents = Components(support=providers.Factory(dict, instructions=prompts["support"]))
        tenants = providers.Object({"acme": Tenant(prompts={"support": "Speak Dutch."}), "globex": Tenant()})

    registry = App().registry()
    for tenant, text in (("acme", "Speak Dutch."), ("globex", "Be brief.")):
        with registry.run(tenant=tenant):
            assert registry.agents["support"] == {"instructions": text}


def test_a_prompt_is_text_as_it_was_given():
    registry = Registry()
    registry.prompts.register("odd", "{user} ${HOME} {{ 1 + 1 }} %s")
    assert registry.get("prompt:odd") == "{user} ${HOME} {{ 1 + 1 }} %s"


def test_a_factory_writes_a_prompt_for_each_run():
    def greet(tone: str, config: RunConfig):
        return f"{tone} Greet {config.user}."

    registry = Registry()
    registry.prompts.register("tone", "Be kind.")
    registry.prompts.register("support", providers.Factory(greet, Ref("prompt:tone")))
    for user in ("ada", "bo"):
        with registry.run(user=user):
            assert registry.prompts["support"] == f"Be kind. Greet {user}."


def test_prompts_are_filtered_and_faked_like_any_kind():
    registry = Registry()
    registry.prompts.register("support", "Be brief.")
    with registry.run(deny={"prompts": ["support"]}), pytest.raises(ComponentNotFound):
        registry.prompts.get("support")
    with registry.override(prompts={"support": "A fake."}):
        assert registry.prompts["support"] == "A fake."
