import base64
import contextvars
import dataclasses
import gc
import io
import itertools
import json
import logging
import math
from datetime import date
from decimal import Decimal
from urllib.parse import quote, unquote

import anyio
import pytest
from dependency_injector import providers
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, SecretStr

from agentroster import Content, EventFilter, Ref, Registry, RegistryEvent, Tenant
from agentroster.errors import ListenerFailed
from agentroster.events import ConsoleListener, LogListener

MINE = EventFilter(kinds=["my.*"])


@pytest.fixture
def shown(hear):
    """What a listener with `content=True` gets of a payload."""

    def shown(registry, payload):
        events = hear(registry.root, filter=MINE, content=True, replace=True)
        registry.emit("my.event", None, payload)
        (event,) = events
        assert RegistryEvent.model_validate_json(event.model_dump_json()) == event
        return event.payload

    return shown


@pytest.mark.anyio
async def test_content_is_summarised_unless_asked_for_and_signals_get_only_summaries(registry, hear):
    def search(query: str):
        registry.emit("model.delta", "model:x", {"anything": query, "index": 1})
        registry.emit("my.event", None, {"step": 2, "mine": Content(query)})
        raise LookupError(query)

    registry.tools.register(search)
    plain, full, signalled = hear(registry, "plain"), hear(registry, content=True), []
    registry.events.signal("*").connect(lambda sender, event: signalled.append(event))
    with pytest.raises(LookupError):
        await registry.tools.invoke("search", {"query": "private"})
    text = {"type": "str", "size": 7}
    assert [event.payload for event in signalled[1:5]] == [
        {"input": {"type": "dict", "size": 1}},
        {"anything": text, "index": 1},
        {"step": 2, "mine": text},
        {"error": "LookupError", "error_message": text, "cancelled": False},
    ]
    assert plain[-6:] == signalled
    assert [event.id for event in full] == [event.id for event in signalled]
    assert all("private" in event.model_dump_json() for event in full[1:])


def test_secret_looking_keys_and_secret_strs_are_redacted_and_token_counts_are_not(registry, shown):
    secret = ["api_key", "X-Auth-Token", "clientSecret", "PASSWORD", "Authorization", "crm_key", "set-cookie", "dsn"]
    harmless = {"input_tokens": 5, "max_tokens": 9, "token_count": 1, "keyword": "a", "author": "b", "monkey": "c"}
    payload = shown(registry, {"nested": [dict.fromkeys(secret, "x")], "wrapped": SecretStr("x"), **harmless})
    assert payload == {"nested": [dict.fromkeys(secret, "[redacted]")], "wrapped": "[redacted]", **harmless}


@pytest.mark.anyio
@pytest.mark.parametrize(
    "message",
    [
        "401 from https://crm.test/v1?limit=1&api_key=s3cret-value",
        "cannot reach postgres://app:s3cret-value@db.test/main",
        "sent Authorization: Bearer s3cret-value",
        "the setting was s3cret-in-configurable",
        "the pin was s3cret",
        "redirected to https://app.test/#access_token=s3cret-value",
        "host=db.test password=s3cret-value",
        "cannot reach postgres://app:p@s3cret-value@db.test/main",
        "sent Authorization: Basic s3cretvalue==",
    ],
)
async def test_a_key_in_configurable_or_in_a_url_is_in_no_event_or_log_line(registry, hear, caplog, message):
    def fail():
        raise OSError(message)

    caplog.set_level(logging.DEBUG, "agentroster")
    registry.tools.register(fail)
    registry.listeners.register("log", LogListener(), content=True)
    events = hear(registry, content=True)
    with pytest.raises(OSError):
        async with registry.run(configurable={"crm": "s3cret-in-configurable", "login": {"password": "s3cret"}}):
            await registry.tools.invoke("fail")
    assert "[redacted]" in events[-1].payload["error_message"]
    assert "s3cret" not in caplog.text + "".join(event.model_dump_json() for event in events)


@dataclasses.dataclass
class Login:
    value: str = dataclasses.field(repr=False)


@pytest.mark.parametrize(
    "credential",
    [
        "p@ss word/+1",
        "p@ss word/+1\n",
        b"p@ss word/+1",
        SecretStr("p@ss word/+1"),
        {"oauth": ["p@ss word/+1"]},
        Login("p@ss word/+1"),
        providers.Object("p@ss word/+1"),
    ],
)
def test_a_credential_of_any_shape_is_found_in_any_spelling(registry, shown, credential):
    with registry.run(credentials={"x": credential}):
        payload = shown(registry, {"note": ["a p@ss word/+1 b", quote("p@ss word/+1", safe="")], "p@ss word/+1": 1})
    assert payload == {"note": ["a [redacted] b", "[redacted]"], "[redacted]": 1}


@pytest.mark.parametrize(
    "credential",
    [
        "postgres://app:inner-part@db.test",
        "Bearer inner-part",
        '{"private_key": "inner-part"}',
        "pwd=inner%2Dpart;db=x",
    ],
)
def test_the_secret_part_of_a_credential_is_found_by_itself(registry, shown, credential):
    with registry.run(credentials={"x": credential}):
        assert shown(registry, {"note": "bad inner-part"}) == {"note": "bad [redacted]"}


@pytest.mark.parametrize("key", ["sk-live-0123456789", "k?>~?>~?>~?>~é", "abcdef", b"\xff\xfe\xfb\x00 raw bytes"])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
def test_a_credential_is_found_in_base64_wherever_it_starts_and_ends(registry, shown, key, encode):
    raw = key if isinstance(key, bytes) else key.encode()
    with registry.run(credentials={"x": key}):
        for before, after in itertools.product([b"", b"u:", b"me:", b"you:"], [b"", b":", b":x"]):
            padded = encode(before + raw + after).decode()
            for form in (padded, padded.rstrip("="), quote(padded, safe="")):
                start, hidden, end = shown(registry, {"note": f"sent {form}."})["note"].partition("[redacted]")
                assert hidden
                # No character that holds a bit of the key is left.
                assert len(start.removeprefix("sent ")) <= len(before) * 8 // 6
                assert len(unquote(end).rstrip("=.")) <= math.ceil(len(after) * 8 / 6)
        other = encode(b"nothing secret in here").decode().rstrip("=")
        assert shown(registry, {"note": other}) == {"note": other}


def test_pairs_of_header_and_value_are_redacted(registry, shown):
    payload = shown(registry, {"headers": [("Cookie", "a"), ["accept", "b"]]})
    assert payload == {"headers": [["Cookie", "[redacted]"], ["accept", "b"]]}


def test_a_credential_from_a_resolver_is_redacted(registry, shown):
    with registry.run(resolver=lambda id: "from-the-vault"):
        assert shown(registry, {"note": registry.credentials["crm"]}) == {"note": "[redacted]"}


def test_an_event_that_has_lost_its_run_still_holds_no_credential(shared, shown):
    with shared.run(tenant="acme", credentials={"token": "the-runs-token"}, configurable={"password": "configured"}):
        payload = contextvars.Context().run(shown, shared, {"note": "acme-key-123 the-runs-token configured"})
    assert payload == {"note": "[redacted] [redacted] [redacted]"}


def test_outside_a_run_redaction_follows_tenants_that_come_go_and_get_credentials(shown):
    def hidden(*notes):
        return [note == "[redacted]" for note in shown(registry, {"notes": notes})["notes"]]

    def load(id):
        credentials = {"key": f"{id}-own-key", "common": "the-common-key", "oauth": oauth if id == "b" else "x"}
        return Tenant(credentials=credentials, configurable={"dsn": f"{id}-dsn"}, resolver=lambda name: f"{id}-vault")

    oauth = {"token": "first-token"}
    registry = Registry(tenants=load)
    registry.credentials.register_factory("built", lambda: "built-for-a-tenant", lifetime="tenant")
    assert hidden("a-own-key") == [False]
    for tenant in "ab":
        with registry.run(tenant=tenant):
            pass
    assert hidden("a-own-key", "b-dsn", "first-token", "a-vault", "built-for-a-tenant") == [True] * 3 + [False] * 2
    with registry.run(tenant="a"):
        registry.credentials.get("built")
    assert hidden("built-for-a-tenant") == [True]
    with registry.run(tenant="a"):
        registry.credentials.get("crm")
    oauth["token"] = "refreshed-token"
    assert hidden("a-vault", "refreshed-token") == [True, True]
    registry.tenants.invalidate("a")
    assert hidden("a-own-key", "b-own-key", "the-common-key") == [False, True, True]
    registry.tenants.invalidate("b")
    gc.collect()
    assert hidden("b-own-key", "the-common-key", "refreshed-token") == [False] * 3


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(keys=st.lists(st.text('abc1/+ é"', min_size=1, max_size=20), min_size=1, max_size=4), cut=st.integers(0, 3))
def test_an_event_outside_a_run_is_redacted_as_in_a_run_that_has_every_tenants_key(keys, cut):
    registry, heard = Registry(tenants=lambda id: Tenant(credentials={"key": keys[int(id)]})), []
    registry.listeners.register("ear", heard.append, filter=MINE, content=True)
    for number in range(len(keys)):
        with registry.run(tenant=str(number)):
            pass
    spellings = [str, quote, lambda key: quote(quote(key)), json.dumps, lambda key: key[cut:]]
    spellings.append(lambda key: base64.urlsafe_b64encode(b"." * cut + key.encode()).decode())
    payload = {"notes": [f"<{spell(key)}>" for key in keys for spell in spellings]}
    registry.emit("my.event", None, payload)
    with registry.run(credentials={f"key{number}": key for number, key in enumerate(keys)}):
        registry.emit("my.event", None, payload)
    assert heard[0].payload == heard[1].payload


def test_an_event_outside_a_run_does_not_read_every_tenants_key_again(shown):
    class Counted(SecretStr):
        reads = 0

        def get_secret_value(self):
            Counted.reads += 1
            return super().get_secret_value()

    registry = Registry(tenants=lambda id: Tenant(credentials={"key": Counted(f"key-of-{id}")}, configurable={"a": 1}))
    for number in range(20):
        with registry.run(tenant=str(number)):
            pass
    shown(registry, None)
    before = Counted.reads
    assert (shown(registry, {"note": "key-of-7"}), Counted.reads) == ({"note": "[redacted]"}, before)


@pytest.mark.parametrize("content", [False, True])
def test_usage_survives_a_huge_output_and_is_no_content(registry, hear, content):
    events = hear(registry, content=content)
    registry.emit("my.event", None, {"output": [[0.5] * 2000] * 4, "usage": {"input": 3, "output_tokens": 4}})
    assert events[0].payload["usage"] == {"input": 3, "output_tokens": 4}


def test_short_and_overlapping_credentials_go_whole_and_garble_nothing_else(registry, shown):
    with registry.run(credentials={"a": "eu", "b": "abcdef12", "c": "ef123456", "pin": 987654}):
        payload = shown(registry, {"note": "queue in eu: abcdef123456", "number": 987654, "other": 5})
    assert payload == {"note": "queue in [redacted]: [redacted]", "number": "[redacted]", "other": 5}


@pytest.mark.parametrize("lifetime", ["call", "tenant"])
def test_a_credential_behind_a_cached_instance_is_redacted_in_a_run_that_never_looked_it_up(shared, shown, lifetime):
    issued = (f"issued-token-{number}" for number in itertools.count())
    shared.credentials.register_factory("token", lambda: next(issued), lifetime=lifetime)
    shared.stores.register("client", providers.Factory(dict, token=Ref("credential:token")), lifetime="tenant")
    with shared.run(tenant="acme"):
        token = shared.stores["client"]["token"]
    with shared.run(tenant="acme"):
        assert shown(shared, {"note": token}) == {"note": "[redacted]"}


def test_a_credential_that_was_replaced_or_was_a_childs_is_still_redacted(registry, shown):
    registry.credentials.register("key", "the-old-key")
    with registry.run():
        registry.root.credentials.register("key", "the-new-key", replace=True)
        with registry.run(credentials={"key": "the-childs-key"}, configurable={"token": "configured"}):
            pass
        payload = shown(registry, {"note": "the-old-key the-new-key the-childs-key configured"})
    assert payload == {"note": " ".join(["[redacted]"] * 4)}


class Model(BaseModel):
    field: object


@dataclasses.dataclass
class Record:
    field: object


class Opaque:
    def __init__(self, field):
        self.field = field

    def __repr__(self):
        return f"Opaque({self.field!r})"


WRAPPERS = [
    *(lambda x: [1, x], lambda x: (x,), lambda x: {"field": x}, lambda x: {"input": x}, lambda x: {repr(x): 1}),
    *(lambda x: Model(field=x), Record, Opaque, ValueError, Content, lambda x: ExceptionGroup(str(x), [KeyError(x)])),
    *(lambda x: f"before {x} after", lambda x: str(x).encode(), lambda x: {str(x)}, lambda x: "." * 199_990 + str(x)),
]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    tail=st.text("abc/+= &é", max_size=6),
    wrappers=st.lists(st.sampled_from(WRAPPERS), max_size=6),
    depth=st.sampled_from([0, 0, 10, 50]),
    place=st.sampled_from(["app", "tenant", "run", "built"]),
)
def test_a_planted_credential_reaches_no_receiver(backend, tail, wrappers, depth, place):
    secret = planted = f"zq7xK9{tail}w"
    for wrap in [*wrappers, *[lambda x: [x]] * depth]:
        planted = wrap(planted)
    own = {"credentials": {"key": secret}}
    registry = Registry(tenants={"acme": Tenant(**own if place == "tenant" else {})})
    if place in ("app", "built"):
        registry.credentials.register("key", secret if place == "app" else providers.Factory(str, secret))
    received, console = [], io.StringIO()

    async def later(event):
        received.append(event)

    def echo(value, fails):
        registry.emit("my.event", "tool:echo", {"note": value})
        if fails:
            raise ValueError(value)
        return value

    async def main():
        async with registry, registry.root.events.subscribe(content=True) as events, registry.run(tenant="acme"):
            registry.credentials.get("key") if place == "built" else None
            async with registry.run(tags=[f"for {secret}"], metadata={"m": planted}, **own if place == "run" else {}):
                await registry.tools.invoke("echo", {"value": planted, "fails": False})
                await registry.tools.invoke("echo", {"value": planted, "fails": True})
        return events

    registry.tools.register(echo)
    registry.events.signal("*").connect(lambda sender, event: received.append(event))
    for name, listener in (("sync", received.append), ("async", later), ("console", ConsoleListener(console))):
        registry.listeners.register(name, listener, content=True)
    registry.listeners.register("summaries", received.append)
    with pytest.raises(ValueError):
        anyio.run(main, backend=backend)
    assert (len(received) > 40, registry.events.failures) == (True, 0)
    assert "zq7" not in console.getvalue() + "".join(event.model_dump_json() + repr(event) for event in received)


class Hostile:
    def __repr__(self):
        raise RuntimeError

    __str__ = __len__ = __iter__ = __repr__


class HostileError(Hostile, Exception):
    pass


def cyclic():
    loop = {"list": []}
    loop["list"].append(loop)
    return loop


def deep():
    value = []
    for _ in range(100_000):
        value = [value]
    return value


def bomb():
    value = ["x" * 1000]
    for _ in range(30):
        value = [value] * 10
    return value


@pytest.mark.anyio
@pytest.mark.parametrize(
    "make",
    [
        *(cyclic, deep, bomb, Hostile, HostileError, itertools.count, lambda: "x=" * 10**7, lambda: "://" * 10**6),
        *(lambda: dict.fromkeys(range(10**5)), lambda: 10**5000, lambda: "\ud800", lambda: {(1, 2): float("nan")}),
    ],
)
async def test_cyclic_huge_and_non_json_payloads_are_bounded_and_crash_nothing(registry, hear, make):
    async def echo(value):
        return value

    registry.tools.register(echo)
    events, value = hear(registry, content=True), make()
    assert await registry.tools.invoke("echo", {"value": value}) is value
    assert (len(events), registry.events.failures) == (4, 0)
    assert all(len(json.dumps(json.loads(event.model_dump_json()), allow_nan=False)) < 10**6 for event in events)


def test_ordinary_values_arrive_as_json(registry, shown):
    payload = {"cost": Decimal("0.10"), "day": date(2000, 1, 2), "m": Model(field={1}), "o": Opaque(1), "c": cyclic()}
    assert shown(registry, payload) == {
        "cost": "0.10",
        "day": "2000-01-02",
        "m": {"field": [1]},
        "o": {"type": "Opaque", "size": None},
        "c": {"list": ["[cycle]"]},
    }


def stamp(name):
    return lambda event: event.model_copy(update={"tags": (*event.tags, name)})


def test_hooks_apply_by_component_then_bus_then_listener(hear):
    registry = Registry(redact=stamp("bus"))
    registry.tools.register("x", print, redact=stamp("component"))
    own, other = hear(registry, "own", filter=MINE, redact=stamp("listener")), hear(registry, filter=MINE)
    registry.emit("my.event", "tool:x")
    registry.emit("my.event", "tool:y")
    assert [event.tags for event in own] == [("component", "bus", "listener"), ("bus", "listener")]
    assert [event.tags for event in other] == [("component", "bus"), ("bus",)]


@pytest.mark.parametrize("hook", [lambda event: 1 / 0, lambda event: None])
@pytest.mark.parametrize(("place", "others_get_it"), [("component", False), ("bus", False), ("listener", True)])
def test_a_hook_that_raises_withholds_the_event(registry, hear, place, others_get_it, hook):
    registry.tools.register("x", print, redact=hook if place == "component" else None)
    own = hear(registry, "own", filter=MINE, redact=hook if place == "listener" else None)
    other, failures = hear(registry, filter=MINE), hear(registry, "failures", filter=EventFilter("listener.failed"))
    if place == "bus":
        registry.events.redact(lambda event: hook(event) if event.kind == "my.event" else event)
    registry.emit("my.event", "tool:x")
    assert (own, bool(other)) == ([], others_get_it)
    assert [event.payload["error"] for event in failures] == ["RedactionFailed"]


def test_an_event_withheld_from_a_required_listener_fails_the_run(registry):
    registry.listeners.register("audit", print, filter=MINE, required=True, redact=lambda event: 1 / 0)
    with pytest.raises(ListenerFailed, match="RedactionFailed"):
        registry.emit("my.event")
