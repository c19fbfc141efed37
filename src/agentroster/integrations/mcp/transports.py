"""`stdio` and `http`: an MCP server as the source of a store."""

from __future__ import annotations

import os
import ssl
import sys
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import cache, partial
from http.cookiejar import Cookie, CookieJar, DefaultCookiePolicy
from typing import Any, get_args

import httpx2
from dependency_injector import providers
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from pydantic import SecretStr

from agentroster import Component, ComponentDescriptor, Registry
from agentroster.adapters import check_type
from agentroster.errors import InvalidDefinition
from agentroster.events.secrets import Configurable, strings_in
from agentroster.integrations.mcp.connections import Endpoint, SharedBy
from agentroster.integrations.mcp.failures import ATTEMPT, note_response
from agentroster.integrations.mcp.sessions import Session, open_session

Text = str | SecretStr | os.PathLike[str] | providers.Provider[Any]
"""A setting, or a provider of one such as `credentials["github"]`. What a provider gives counts as a secret."""

MAX_IDLE = 1800
MAX_EVENT_BYTES = 64 * 1024 * 1024


def stdio(
    command: Text,
    *args: Text,
    env: Mapping[str, Text] | None = None,
    timeout: float = 300,
    max_idle: float = MAX_IDLE,
    shared_by: SharedBy = "user",
) -> Component[Session]:
    """A server that runs as a child process. Of this process's environment it gets only the SDK's short list.

    `timeout` is the seconds allowed for starting it and for each request. After `max_idle` seconds without a request
    it is stopped, and the next starts it again. With `math.inf`, it is never stopped for being idle.

    Each user of each tenant has a process of their own, and a tenant's runs without a user share one. With
    `shared_by="tenant"` a tenant's users share one, and with `"app"`, everyone who has the same settings does.
    All servers together get 100 processes, and 25 for one tenant: see `limit_processes`.

    That list is `HOME`, `LOGNAME`, `PATH`, `SHELL`, `TERM` and `USER` on POSIX, and `env` adds to it. The child shares
    this process's stderr, and has ended when `async with registry` does.

    Any setting may be a provider, and the sharing rule then decides who shares the `Session`. Those who share a process
    share what it keeps, and lose their calls together if it crashes. So widen `shared_by`, which saves processes, only
    for a server that keeps nothing of a person's, as a browser would. State is lost with an idle process.
    To keep it while the tenant is loaded, write `Component(stdio(..., max_idle=math.inf), lifetime="tenant")`.
    """
    env = _by_name("env", env)
    line = _values([command, *args])
    return _source(
        _stdio_session, line, tuple(env), _values(env.values()), shared_by=shared_by, timeout=timeout, max_idle=max_idle
    )


def http(
    url: Text,
    *,
    token: Text | None = None,
    auth: httpx2.Auth | providers.Provider[Any] | None = None,
    headers: Mapping[str, Text] | None = None,
    timeout: float = 300,
    max_idle: float = MAX_IDLE,
    shared_by: SharedBy = "user",
) -> Component[Session]:
    """A server over streamable HTTP. `timeout`, `max_idle` and `shared_by` are as for `stdio`.

    `token` is sent as a bearer token. `auth` is one of the SDK's auth objects, such as those in `mcp.client.oauth`,
    or a provider of one, which gives each tenant or run its own.

        def auth_for(config: RunConfig):
            return oauth.auth(URL, user_id=repr((config.tenant, config.user)))

        calendar = http(URL, auth=Component(providers.Factory(auth_for), lifetime="run"))

    The SDK's `OAuthError`s pass through, so catch `AuthorizationRequiredError` to send the user to log in. A login
    during a request counts towards `timeout`. Cookies stay with their connection, and those in the answer to a tool's
    call are ignored.
    """
    headers = _by_name("headers", headers)
    ways = [token is not None, auth is not None, "authorization" in map(str.lower, headers)]
    if sum(ways) > 1:
        raise InvalidDefinition("an MCP server takes only one of a token, auth and an Authorization header")
    if auth is not None and not providers.is_provider(auth):
        check_type("auth", auth, httpx2.Auth)
        auth = providers.Object(auth)  # or each container would copy it, with its tokens
    address = _values([url] if token is None else [url, token])
    auths = providers.Callable(_tuple, *([] if auth is None else [auth]))
    values = _values(headers.values())
    return _source(
        _http_session, address, auths, tuple(headers), values, shared_by=shared_by, timeout=timeout, max_idle=max_idle
    )


def _by_name(what: str, given: Mapping[str, Text] | None) -> Mapping[str, Text]:
    check_type(what, given := given or {}, Mapping)
    for name in given:
        check_type(f"each name in {what}", name, str)
    return given


def _source(factory: Any, *arguments: Any, shared_by: SharedBy, **durations: float) -> Component[Any]:
    if shared_by not in get_args(SharedBy):
        raise InvalidDefinition(f'shared_by is "user", "tenant" or "app", not {shared_by!r}')
    for name, seconds in durations.items():
        if not (isinstance(seconds, int | float) and seconds > 0):
            raise InvalidDefinition(f"{name} is a positive number of seconds, not {seconds!r}")
    return Component(providers.Factory(factory, *arguments, shared_by=shared_by, **durations), lifetime="app")


def _values(values: Iterable[Text]) -> providers.Callable[Any]:
    """Made of `Callable`s, unlike `providers.List`, so that a reloaded tenant compares equal and keeps its session."""
    return providers.Callable(
        _tuple, *(providers.Callable(_secret, value) if providers.is_provider(value) else value for value in values)
    )


def _tuple(*values: Any) -> tuple[Any, ...]:
    return values


def _secret(value: Any) -> Any:
    return SecretStr(value) if isinstance(value, str) else value


def _text(server: str, what: str, value: Any) -> str:
    value = value.get_secret_value() if isinstance(value, SecretStr) else value
    if isinstance(value, os.PathLike) or type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise InvalidDefinition(f'{what} of MCP server "{server}" must be a string, not {type(value).__name__}')
    return value


async def _stdio_session(
    line: tuple[Any, ...],
    names: tuple[str, ...],
    values: tuple[Any, ...],
    timeout: float,
    max_idle: float,
    shared_by: SharedBy,
    store: ComponentDescriptor,
    registry: Registry,
) -> AsyncIterator[Session]:
    server, given = store.id.ref, dict(zip(names, values, strict=True))
    command, *args = (_text(server, "each word in the command", word) for word in line)
    env = {name: _text(server, f"the variable {name}", value) for name, value in given.items()}
    parameters = StdioServerParameters(command=command, args=args, env=env)
    secrets = [*strings_in(Configurable(given)), *strings_in([word for word in line if isinstance(word, SecretStr)])]
    # The real stderr, since a stand-in such as a notebook's has no file descriptor to give a child.
    transport = partial(stdio_client, parameters, sys.__stderr__ or sys.stderr)
    endpoint = Endpoint("stdio", transport, timeout, max_idle, shared_by)
    async with open_session(server, endpoint, secrets, registry) as session:
        yield session


async def _http_session(
    address: tuple[Any, ...],
    auths: tuple[Any, ...],
    names: tuple[str, ...],
    values: tuple[Any, ...],
    timeout: float,
    max_idle: float,
    shared_by: SharedBy,
    store: ComponentDescriptor,
    registry: Registry,
) -> AsyncIterator[Session]:
    server, given = store.id.ref, dict(zip(names, values, strict=True))
    url = _text(server, "the URL", address[0])
    headers = {name: _text(server, f"the header {name}", value) for name, value in given.items()}
    for token in address[1:]:
        headers["Authorization"] = f"Bearer {_text(server, 'the token', token)}"
    for name, value in headers.items():
        if not (value.isascii() and value.isprintable() and value == value.strip()):
            raise InvalidDefinition(
                f'the header {name} of MCP server "{server}" must be printable ASCII, with no blank at either end'
            )
    secrets = [*strings_in(Configurable(given)), *strings_in(address)]
    auth = None
    for auth in auths:  # a provider that gives `None` must not make the session an anonymous one
        check_type(f'the auth of MCP server "{server}"', auth, httpx2.Auth)
    transport = partial(_http_transport, url, headers, auth, timeout)
    endpoint = Endpoint("http", transport, timeout, max_idle, shared_by)
    async with open_session(server, endpoint, secrets, registry) as session:
        yield session


class _NoCookiesFromCalls(DefaultCookiePolicy):
    """A load balancer's cookie keeps a session on its server. One that a call earns would go out with others' calls."""

    def set_ok(self, cookie: Cookie, request: Any) -> bool:
        attempt = ATTEMPT.get(None)
        return not (attempt and attempt.is_call) and super().set_ok(cookie, request)


@cache
def _tls_context() -> ssl.SSLContext:
    """Loading the trusted certificates blocks the event loop, and a session may last only for one run."""
    return httpx2.create_ssl_context()


@asynccontextmanager
async def _http_transport(
    url: str, headers: dict[str, str], auth: httpx2.Auth | None, timeout: float
) -> AsyncIterator[Any]:
    client = httpx2.AsyncClient(
        headers=headers,
        auth=auth,
        cookies=CookieJar(_NoCookiesFromCalls()),
        verify=_tls_context(),
        timeout=httpx2.Timeout(min(timeout, 30), read=None),  # the connection limits the wait for an answer
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),  # no call queues behind slow ones
        event_hooks={"response": [note_response]},
    )
    transport = streamable_http_client(
        url, http_client=client, max_sse_event_size=MAX_EVENT_BYTES, keep_open_on_network_error=True
    )
    async with client, transport as streams:
        yield streams
