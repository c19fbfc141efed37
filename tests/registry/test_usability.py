import pytest
from dependency_injector import providers

from agentroster import Registry, Release, Tenant
from agentroster.errors import TypeMismatch


class Plain:
    pass


class Callable:
    def __call__(self, *args):
        return args


@pytest.mark.parametrize(
    ("view", "source", "message"),
    [
        ("tools", 42, "has the type int, but it must be a function"),
        ("prompts", lambda: "text", "register_factory"),
        ("prompts", None, "must be text"),
        ("agents", "myapp.agents:support", "can be run"),
        ("graphs", 1.5, "can be run"),
        ("models", None, "a model, or its name"),
        ("middleware", Plain(), "must be callable"),
        ("middleware", lambda call: call, "fn(call, next)"),
        ("listeners", lambda: None, "fn(event)"),
    ],
)
def test_validate_reports_once_what_its_kind_cannot_use(view, source, message):
    registry = Registry({"acme": Tenant(), "globex": Tenant()})
    getattr(registry, view).register("odd", source)
    (problem,) = registry.validate()
    assert isinstance(problem, TypeMismatch)
    assert problem.id.name == "odd"
    assert message in str(problem)


@pytest.mark.parametrize(
    ("view", "source"),
    [
        ("tools", providers.Factory(Callable)),
        ("tools", providers.Factory(lambda: 42)),
        ("prompts", providers.Factory(str)),
        ("agents", Plain()),
        ("models", "openai:gpt-4.1"),
        ("middleware", Callable()),
        ("stores", 42),
        ("credentials", None),
    ],
)
def test_validate_passes_what_may_work(registry, view, source):
    getattr(registry, view).register("fine", source)
    assert registry.validate() == []


def test_validate_reports_a_release_that_cannot_work():
    config = providers.Configuration(default={"canary": 150})
    registry = Registry(
        {
            "acme": Tenant(prompts={"support": Release("7")}),
            "globex": Tenant(prompts={"support": Release("1")}, middleware={"guard": Release("1")}),
        }
    )
    registry.middleware.register("guard@1", Callable())
    registry.prompts.register("support@1", "Be brief.")
    registry.prompts.register("support", Release("1", canary="2", percent=config.canary))
    assert [str(problem).removeprefix("the release of ") for problem in registry.validate()] == [
        'prompt "support" names version "2", which is not registered in the app. Its versions: 1',
        'in the release of prompt "support", percent is a number from 0 to 100, not 150',
        'prompt "support" names version "7", which is not registered for tenant "acme". Its versions: 1',
        'middleware "guard" names version "1", which is not registered in its own layer. Its versions: none',
    ]


def test_a_snapshot_shows_a_rollback(registry):
    for version in "12":
        registry.prompts.register(f"support@{version}", version)
    registry.prompts.register("support", Release("2"))
    before = registry.snapshot()
    registry.prompts.register("support", Release("1"), replace=True)
    assert sorted(registry.snapshot().diff(before).changed) == ["prompt:support@1", "prompt:support@2"]
