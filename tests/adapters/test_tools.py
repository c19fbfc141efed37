import copy
import dataclasses
from datetime import date
from typing import Annotated, Protocol

import pytest
from langchain_core.runnables import RunnableConfig
from langgraph.prebuilt import InjectedState, ToolRuntime
from mcp.server.mcpserver import Context
from pydantic import AfterValidator, TypeAdapter
from pydantic_ai import RunContext

from agentroster import adapters
from agentroster.adapters import access_digest, call_tool, offered_tools
from agentroster.errors import ToolFailed, TypeMismatch

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    "annotation",
    [
        RunContext[str],
        RunContext[str] | None,
        Annotated[str, InjectedState("user")],
        Annotated[dict, InjectedState],
        ToolRuntime,
        RunnableConfig,
        Context,
        "only_for_type_checkers.RunContext[Deps]",
    ],
    ids=range(8),
)
async def test_an_injected_parameter_is_hidden_and_only_a_framework_can_fill_it(registry, annotation):
    def orders(user, limit: int, **more):
        return user, limit

    orders.__annotations__["user"] = annotation
    registry.tools.register(orders)
    tool = (await offered_tools(registry))["orders"]
    assert (list(tool.schema["properties"]), list(tool.injected)) == (["limit"], ["user"])
    assert await call_tool(registry, "orders", {"limit": "1"}, injected={"user": "ann"}) == ("ann", 1)
    for arguments, injected in (({"limit": 1}, {}), ({"limit": 1, "user": "bob"}, {"user": "ann"})):
        with pytest.raises(TypeMismatch, match="'user'"):
            await call_tool(registry, "orders", arguments, injected=injected)


async def test_invalid_arguments_are_for_the_model_and_a_tools_own_validation_error_is_not(registry):
    @registry.tools.register
    def parse(text: str):
        return TypeAdapter(int).validate_python("a secret")

    with pytest.raises(ToolFailed, match="text"):
        await call_tool(registry, "parse", {})
    with pytest.raises(RuntimeError) as raised:
        await call_tool(registry, "parse", {"text": ""})
    assert "secret" not in str(raised.value)


async def test_editing_an_offer_changes_no_later_one(registry):
    registry.tools.register("find", lambda order: order)
    (await offered_tools(registry))["find"].schema["properties"].clear()
    assert list((await offered_tools(registry))["find"].schema["properties"]) == ["order"]


@pytest.mark.parametrize("clone", [dict, lambda input: copy.deepcopy(dict(input))])
async def test_middleware_that_edits_one_argument_leaves_the_others_as_they_were_converted(registry, clone):
    schema = {"properties": {"day": {"type": "string"}}}

    @registry.tools.register(schema=schema)
    def refund(cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)], day: date, note: int = 0):
        return cents, day, note

    @registry.middleware.register
    async def stamp(call, next):
        return await next(dataclasses.replace(call, input=clone(call.input) | {"note": "7"}))

    assert await registry.tools.invoke("refund", {"cents": 5, "day": "2030-01-02"}) == (500, date(2030, 1, 2), 7)


async def test_positional_only_parameters_are_passed_by_position(registry):
    registry.tools.register("join", lambda a, b="b", c="c", /, d="d": a + b + c + d)
    assert await registry.tools.invoke("join", {"a": "1", "c": "3"}) == "1b3d"


def test_get_checks_a_protocol_by_its_members(registry):
    class Named(Protocol):
        def title(self) -> str: ...

    registry.stores.register("text", "x")
    registry.stores.register("number", 1)
    assert registry.stores.get("text", Named) == registry.stores.get("text", Named | None) == "x"
    with pytest.raises(TypeMismatch, match="not a Named"):
        registry.stores.get("number", Named)


def test_the_digest_of_access_follows_the_filters(registry):
    def digest(**options):
        with registry.run(**options):
            return access_digest(registry)

    assert digest() == digest(user="ann") != digest(deny={"tools": ["own"]}) == digest(deny={"tools": ["own"]})


async def test_an_offer_is_read_again_once_the_layers_change_or_a_factory_has_a_say(registry):
    offer = adapters.ToolOffer(registry, ["shop/*"])
    registry.tools.register("shop/find", lambda: "")
    first = await offer.current()
    assert await offer.current() is first
    async with registry.run(deny={"tools": ["shop/find"]}):
        assert await offer.current() == {}
    tools = iter([lambda old: "", lambda new: ""])
    registry.tools.register_factory("shop/find", lambda: next(tools), replace=True)
    assert [[*(await offer.current())["shop__find"].schema["properties"]] for _ in range(2)] == [["old"], ["new"]]
