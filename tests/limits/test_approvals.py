import base64
import dataclasses
import enum
import json
import os
import pickle
import subprocess
import sys
import time
import uuid
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import anyio
import pydantic
import pytest

from agentroster import Approval, Registry, Release, RunConfig, Tenant
from agentroster.errors import ApprovalNeeded, InvalidDefinition, LimitUnavailable, RateLimited, TypeMismatch
from agentroster.limits import Rate
from tests.integrations.redis_server import PATIENCE

pytestmark = pytest.mark.anyio

REFUNDS = {"tools": ["refund"]}
KEY = "a key of thirty-two bytes or more"
SAMPLE = Path(__file__).parents[1] / "samples" / "approval_v1.json"


class Desk:
    def __init__(self, approve=REFUNDS, limits=(), **options):
        self.registry = Registry(lambda id: Tenant(approve=approve, limits=limits), **options)
        self.paid = []
        self.registry.tools.register("refund", self.refund)
        self.registry.tools.register("credit", self.refund)

    async def refund(self, order: int, note=None):
        self.paid.append(order)
        return "paid"

    async def call(self, input, approval=None, name="refund", tenant="acme", user="ada", **options):
        async with self.registry.run(tenant=tenant, user=user, **options):
            return await self.registry.tools.invoke(name, input, approval=approval)

    async def needed(self, *args, **kwargs):
        with pytest.raises(ApprovalNeeded) as raised:
            await self.call(*args, **kwargs)
        return raised.value

    async def approval(self, *args, **kwargs):
        return (await self.needed(*args, **kwargs)).approve(by="a manager")


async def test_a_listed_tool_runs_only_once_it_is_approved():
    desk = Desk()
    needed = pickle.loads(pickle.dumps(await desk.needed({"order": "7"})))
    assert (needed.id, needed.input, needed.tenant, needed.user) == ("tool:refund", {"order": 7}, "acme", "ada")
    assert "7" not in str(needed) and desk.paid == []
    assert await desk.call({"order": 7}, needed.approve(by="a manager")) == "paid"
    assert await desk.call({"order": 8}, name="credit") == "paid"


@pytest.mark.parametrize(
    "other", [{"input": {"order": 8}}, {"name": "credit"}, {"tenant": "globex"}, {"user": "bob"}, {"user": None}]
)
async def test_an_approval_fits_no_other_call_and_is_not_used_up_by_one(other):
    desk = Desk({"tools": ["*"]})
    approval = await desk.approval({"order": 7})
    await desk.needed(**{"input": {"order": 7}, "approval": approval, **other})
    await desk.call({"order": 7}, approval)
    assert desk.paid == [7]


async def test_an_approval_is_used_once_even_by_racing_calls():
    desk, refusals = Desk(), []
    approval = await desk.approval({"order": 7})

    async def attempt():
        try:
            await desk.call({"order": 7}, Approval.from_token(approval.to_token(KEY), KEY))
        except ApprovalNeeded as needed:
            refusals.append(str(needed))

    async with anyio.create_task_group() as tasks:
        for _ in range(5):
            tasks.start_soon(attempt)
    assert desk.paid == [7] and len(refusals) == 4 and all("has been used" in text for text in refusals)
    await desk.call({"order": 7}, [approval, await desk.approval({"order": 7})])
    assert desk.paid == [7, 7]


async def test_workers_know_of_each_others_uses_through_redis_and_refuse_without_it(redis_server):
    first, second = (Desk(limit_storage=f"{redis_server.url}?socket_timeout={PATIENCE}") for _ in range(2))
    async with first.registry, second.registry:
        approval = await first.approval({"order": 7})
        await second.call({"order": 7}, approval)
        assert "has been used" in str(await first.needed({"order": 7}, approval))
        redis_server.kill()
        with pytest.raises(LimitUnavailable):
            await first.call({"order": 7}, await first.approval({"order": 7}))
    assert (first.paid, second.paid) == ([], [7])


async def test_an_approval_expires(advance):
    desk = Desk()
    approval = (await desk.needed({"order": 7})).approve(by="a manager", expires_in=60)
    advance(61)
    assert "has expired" in str(await desk.needed({"order": 7}, approval))


async def test_a_use_is_remembered_for_as_long_as_the_approval_lasts(advance):
    desk = Desk()
    lasting = (await desk.needed({"order": 7})).approve(by="a manager", expires_in=86_400)
    await desk.call({"order": 7}, lasting)
    advance(86_000)
    await desk.call({"order": 8}, await desk.approval({"order": 8}))
    assert "has been used" in str(await desk.needed({"order": 7}, lasting))


async def test_json_cannot_be_an_approval():
    desk = Desk()
    approval = await desk.approval({"order": 7})
    fields = {name: getattr(approval, name) for name in ("id", "fingerprint", "by", "expires_at")}
    for forged in (fields, [fields], approval.fingerprint, approval.to_token(KEY), True, False, ""):
        with pytest.raises(TypeMismatch, match="approval takes"):
            await desk.call({"order": 7}, forged)
    with pytest.raises(pydantic.PydanticUserError):
        pydantic.TypeAdapter(Approval)
    with pytest.raises(pydantic.ValidationError):
        await desk.call({"order": 7, "approval": fields})
    assert desk.paid == []


async def test_a_token_is_read_only_unchanged_and_with_its_key():
    approval = await Desk().approval({"order": 7})
    version, body, signature = (token := approval.to_token(KEY)).split(".")
    renewed = json.loads(base64.urlsafe_b64decode(body)) | {"id": "another"}
    edited = f"{version}.{base64.urlsafe_b64encode(json.dumps(renewed).encode()).decode()}.{signature}"
    for forged in (edited, approval.to_token(KEY + "!"), token[:-1], f"{version}.{body}.", token + "é", "", None, {}):
        with pytest.raises(ValueError, match="no approval that was signed with this key"):
            Approval.from_token(forged, KEY)
    for key in ("short", b"", None):
        with pytest.raises(ValueError, match="at least 32 bytes"):
            approval.to_token(key)


async def test_a_stored_fingerprint_and_token_of_version_1_still_serve():
    sample, desk = json.loads(SAMPLE.read_text()), Desk()
    approval = Approval.from_token(sample["token"], KEY)
    assert (approval.by, approval.fingerprint) == ("a manager", sample["fingerprint"])
    assert await desk.call(sample["input"], Approval(sample["fingerprint"], by="a manager")) == "paid"


async def test_an_approval_from_another_process_serves_only_where_its_use_is_shared(redis_server, advance):
    sample = json.loads(SAMPLE.read_text())
    approval = Approval.from_token(sample["token"], KEY)
    advance(approval.expires_at - 1 - time.time())
    with pytest.raises(LimitUnavailable, match="made in another process"):
        await Desk().call(sample["input"], approval)
    desk = Desk(limit_storage=f"{redis_server.url}?socket_timeout={PATIENCE}")
    async with desk.registry:
        assert await desk.call(sample["input"], approval) == "paid"


def test_a_forked_worker_cannot_use_what_its_parent_may_use_too():
    program = """
import os, anyio
from agentroster import Registry
registry = Registry(approve={"tools": ["*"]})
registry.tools.register("refund", lambda: "paid")
async def attempt(approval=None):
    try:
        return await registry.tools.invoke("refund", approval=approval)
    except Exception as error:
        return error
approval = anyio.run(attempt).approve(by="a manager")
if os.fork():
    os.wait()
print(type(anyio.run(attempt, approval)).__name__)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["LimitUnavailable", "str"]


async def test_two_registries_of_one_process_do_not_both_accept_an_approval():
    approval = await Desk().approval({"order": 7})
    await Desk().call({"order": 7}, approval)
    assert "has been used" in str(await Desk().needed({"order": 7}, approval))


def test_a_fingerprint_is_the_same_in_every_process():
    program = """
import anyio
from agentroster import Registry
registry = Registry(approve={"agents": ["*"]})
registry.agents.register("support", print)
try:
    anyio.run(registry.agents.invoke, "support", dict.fromkeys({"a", "b", "c", "d"}, {"w", "x", "y", "z"}))
except Exception as needed:
    print(needed.fingerprint)
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", program], env={**os.environ, "PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second and len(first.strip()) == 64


class Card(pydantic.BaseModel):
    number: pydantic.SecretStr = pydantic.SecretStr("1")
    owner: str | None = pydantic.Field(None, exclude=True)


@dataclasses.dataclass
class Line:
    amount: object


Size = enum.IntEnum("Size", ["SMALL", "LARGE"])


def notes():
    return [
        *(None, True, 1, 1.0, "1", b"1", Decimal(1), 10**5000, Size.SMALL, Size.LARGE, ["int", "0x1"], float("nan")),
        *([1, 2], [2, 1], {1, 2}, {1: 2}, {"1": 2}, Line(1), Line("1"), Path("1")),
        *(Card(), Card(number="2"), Card(number="3"), Card(owner=None), Card(owner="ada")),
        *(datetime(2030, 1, 1), datetime(2030, 1, 1, tzinfo=UTC)),
        *(pydantic.AnyUrl("https://a.example"), pydantic.AnyUrl("https://b.example")),
    ]


async def test_arguments_that_differ_in_any_way_have_different_fingerprints():
    desk = Desk()
    first = [(await desk.needed({"order": 7, "note": note})).fingerprint for note in notes()]
    again = [(await desk.needed({"note": note, "order": 7})).fingerprint for note in notes()]
    assert first == again and len(set(first)) == len(first)


async def test_what_is_not_data_cannot_be_approved_but_passes_where_it_need_not_be():
    desk, circle = Desk(), []
    desk.registry.middleware.register("plain", lambda call, next: next(call))
    circle.append(circle)
    approval = await desk.approval({"order": 7})
    for note in (object(), iter([1]), circle):
        with pytest.raises(TypeMismatch, match="cannot be approved"):
            await desk.call({"order": 7, "note": note}, approval)
        assert await desk.call({"order": 7, "note": note}, approval, "credit") == "paid"


async def ask_above_100(call, next):
    if call.input["order"] > 100 and not call.approval:
        raise ApprovalNeeded("large orders need a manager")
    return await next(call)


async def double(call, next):
    return await next(dataclasses.replace(call, input={"order": call.input["order"] * 2}))


async def test_middleware_asks_on_a_condition_and_sees_only_an_approval_that_fits():
    desk = Desk(approve=None)
    desk.registry.middleware.register("large", ask_above_100)
    await desk.call({"order": 7})
    needed = await desk.needed({"order": 200})
    assert (str(needed), needed.id, needed.input) == ("large orders need a manager", "tool:refund", {"order": 200})
    approval = needed.approve(by="a manager")
    await desk.needed({"order": 300}, approval)
    await desk.call({"order": 200}, approval)
    await desk.needed({"order": 200}, approval)
    assert desk.paid == [7, 200]


async def test_the_approver_is_asked_about_the_arguments_that_middleware_makes():
    desk = Desk()
    before = await desk.approval({"order": 7})
    desk.registry.middleware.register("double", double)
    needed = await desk.needed({"order": 7}, before)
    assert needed.input == {"order": 14}
    await desk.call({"order": 7}, await desk.approval({"order": 7}))
    assert desk.paid == [14]


async def test_arguments_that_change_after_middleware_has_asked_are_asked_about_too():
    desk = Desk(approve=None)
    desk.registry.middleware.register("large", ask_above_100)
    desk.registry.middleware.register("double", double)
    second = await desk.needed({"order": 200}, await desk.approval({"order": 200}))
    assert second.input == {"order": 400} and desk.paid == []
    await desk.call({"order": 200}, second.approve(by="a manager"))
    assert desk.paid == [400]


async def test_middleware_cannot_change_an_approved_argument_in_place():
    desk = Desk()
    approval = await desk.approval({"order": 7, "note": []})

    async def add(call, next):
        call.input["note"].append("and more")
        return await next(call)

    desk.registry.middleware.register("add", add)
    assert (await desk.needed({"order": 7, "note": []}, approval)).input["note"] == ["and more"]


async def test_one_error_that_middleware_raises_for_all_keeps_nobodys_input():
    desk, shared = Desk(approve=None), ApprovalNeeded("always")

    async def always(call, next):
        raise shared

    desk.registry.middleware.register("always", always)
    await desk.needed({"order": 1})
    assert (await desk.needed({"order": 2}, tenant="globex")).input == {"order": 2}
    assert shared.input is None


async def test_middleware_can_approve_and_can_retry_an_approved_call():
    desk = Desk()

    async def approve_and_repeat(call, next):
        try:
            return await next(call)
        except ApprovalNeeded as needed:
            approved = dataclasses.replace(call, approval=needed.approve(by="the policy"))
        return [await next(approved), await next(approved)]

    desk.registry.middleware.register("policy", approve_and_repeat)
    assert await desk.call({"order": 7}) == ["paid", "paid"]


async def test_approvals_reach_nested_calls_and_streams_and_end_with_their_call():
    desk = Desk({"tools": ["refund"], "agents": ["support"]})
    registry = desk.registry

    async def support(order):
        yield await registry.tools.invoke("refund", {"order": order})

    async def ask(*approvals):
        async with registry.agents.stream("support", 7, approval=approvals) as stream:
            return [item async for item in stream]

    registry.agents.register("support", support)
    async with registry.run(tenant="acme"):
        with pytest.raises(ApprovalNeeded, match='agent "support"') as outer:
            await ask()
        with pytest.raises(ApprovalNeeded, match='tool "refund"') as inner:
            await ask(outer.value.approve(by="a manager"))
        await registry.tools.invoke("credit", {"order": 1}, approval=inner.value.approve(by="a manager"))
        with pytest.raises(ApprovalNeeded):
            await registry.tools.invoke("refund", {"order": 7})
        assert await ask(outer.value.approve(by="a manager"), inner.value.approve(by="a manager")) == ["paid"]


async def test_the_lists_of_the_app_the_tenant_and_the_runs_all_apply():
    registry = Registry({"acme": Tenant(approve={"tools": ["b"]})}, approve={"tools": ["a"]})
    for name in "abcd":
        registry.tools.register(name, lambda: "ran")
    async with registry.run(tenant="acme", approve={"tools": ["c"]}) as run:
        job = RunConfig.from_json(run.config.to_json())
        for options in ({"approve": {"tools": []}}, {"user": "ada"}, {"parent": job, "approve": {}}):
            async with registry.run(**options):
                for name in "abc":
                    with pytest.raises(ApprovalNeeded):
                        await registry.tools.invoke(name)
                assert await registry.tools.invoke("d") == "ran"


@pytest.mark.parametrize("listed", ["refund", "pay_back"])
async def test_no_alias_version_replacement_or_fake_gets_past_a_list(listed):
    desk = Desk({"tools": [listed]})
    desk.registry.tools.register("refund@2", desk.refund)
    desk.registry.tools.alias("pay_back", "refund", reason="renamed")
    for name in ("refund", "pay_back", "refund@2"):
        await desk.needed({"order": 7}, name=name)
    for name in ("refund", "pay_back"):
        await desk.needed({"order": 7}, name=name, tools={name: desk.refund})
    with desk.registry.override(tools={"refund": lambda order: "fake"}):
        await desk.needed({"order": 7})


async def test_asking_uses_up_no_rate_and_a_full_rate_no_approval(advance):
    desk = Desk(limits=[Rate("1/minute")])
    first, second = await desk.approval({"order": 1}), await desk.approval({"order": 2})
    await desk.call({"order": 1}, first)
    with pytest.raises(RateLimited):
        await desk.call({"order": 2}, second)
    advance(61)
    await desk.call({"order": 2}, second)
    assert desk.paid == [1, 2]


async def test_events_name_the_approver_and_waiting_is_no_failure():
    desk, events = Desk(), []
    desk.registry.listeners.register("all", events.append)
    await desk.call({"order": 7}, await desk.approval({"order": 7}))
    events = [event for event in events if event.kind.startswith(("tool.", "approval."))]
    assert [event.kind for event in events] == [
        *("tool.started", "approval.needed", "tool.completed"),
        *("tool.started", "approval.used", "tool.completed"),
    ]
    assert events[2].payload == {"interrupted": True}
    assert events[4].payload["approved_by"] == "a manager"


@pytest.mark.parametrize("lists", [["refund"], {"tool": ["refund"]}, {"stores": ["crm"]}, {"models": ["*"]}])
def test_a_list_that_would_protect_nothing_is_refused(lists):
    for make in (Tenant, Registry, Registry().run):
        with pytest.raises(InvalidDefinition, match="approve"):
            make(approve=lists)


async def test_an_approval_needs_a_call_an_approver_and_a_life():
    needed = await Desk().needed({"order": 7})
    for options in ({"by": ""}, {"by": None}, {"by": "a", "expires_in": 0}, {"by": "a", "expires_in": float("inf")}):
        with pytest.raises(ValueError, match=r"by must|expires_in is"):
            needed.approve(**options)
    with pytest.raises(ValueError, match="fingerprint"):
        ApprovalNeeded("of no call").approve(by="a manager")


def test_sync_code_is_asked_and_limited_too():
    desk = Desk(limits=[Rate("1/day")])
    with desk.registry, desk.registry.run(tenant="acme") as run:
        with pytest.raises(ApprovalNeeded) as raised:
            run.tools.invoke_sync("refund", {"order": 7})
        assert run.tools.invoke_sync("refund", {"order": 7}, approval=raised.value.approve(by="a manager")) == "paid"
        with pytest.raises(RateLimited):
            run.tools.invoke_sync("credit", {"order": 7})


async def test_a_default_that_is_new_each_time_is_approved_as_it_was_shown():
    async def pay(key: Annotated[uuid.UUID, pydantic.Field(default_factory=uuid.uuid4)]):
        return key

    desk = Desk({"tools": ["pay"]})
    desk.registry.tools.register(pay)
    needed = await desk.needed({}, name="pay")
    approval = needed.approve(by="a manager")
    assert "other arguments" in str(await desk.needed({}, approval, "pay"))
    assert await desk.call(needed.input, approval, "pay") == needed.input["key"]


async def test_a_list_with_a_version_covers_that_version_however_it_is_reached():
    desk = Desk({"tools": ["pay@2"]})
    for name, source in {"pay@1": desk.refund, "pay@2": desk.refund, "pay": Release("2")}.items():
        desk.registry.tools.register(name, source)
    assert (await desk.needed({"order": 7}, name="pay")).id == "tool:pay@2"
    assert await desk.call({"order": 7}, name="pay@1") == "paid"
    await desk.needed({"order": 7}, name="pay@2", tools={"pay": desk.refund})
