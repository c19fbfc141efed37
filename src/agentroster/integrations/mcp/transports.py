"""`stdio` and `http`: an MCP server as the source of a store."""

from __future__ import annotations

import os
import sys
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import httpx2
from dependency_injector import providers
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from pydantic import SecretStr

from agentroster.components.descriptors import ComponentDescriptor
from agentroster.errors import InvalidDefinition
from agentroster.events.secrets import Configurable, strings_in
from agentroster.integrations.mcp.sessions import Fault, Session, open_session
from agentroster.providers.arguments import check_type
from agentroster.providers.sources import Component

Text = str | SecretStr | os.PathLike[str] | providers.Provider[Any]
"""A setting, or a provider of one such as `credentials["github"]`. What a provider gives counts as a secret."""

_STATUSES = dict.fromkeys((401, 403), "it refused access") | dict.fromkeys((502, 503, 504), "it is out of service")


def stdio(
    command: Text, *args: Text, env: Mapping[str, Text] | None = None, timeout: float = 300
) -> Component[Session]:
    """A server that runs as a child process. Of this process's environment it gets only the SDK's short list."""
    env = _by_name("env", env)
    return _source(_stdio_session, _values([command, *args]), tuple(env), _values(env.values()), timeout=timeout)


def http(
    url: Text, *, token: Text | None = None, headers: Mapping[str, Text] | None = None, timeout: float = 300
) -> Component[Session]:
    """A server over streamable HTTP. `token` is sent as a bearer token."""
    headers = _by_name("headers", headers)
    if token is not None and "authorization" in map(str.lower, headers):
        raise InvalidDefinition("an MCP server takes a token or an Authorization header, not both")
    address = _values([url] if token is None else [url, token])
    return _source(_http_session, address, tuple(headers), _values(headers.values()), timeout=timeout)


def _by_name(what: str, given: Mapping[str, Text] | None) -> Mapping[str, Text]:
    check_type(what, given := given or {}, Mapping)
    for name in given:
        check_type(f"each name in {what}", name, str)
    return given


def _source(factory: Any, *arguments: Any, timeout: float) -> Component[Any]:
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise InvalidDefinition(f"timeout is a positive number of seconds, not {timeout!r}")
    return Component(providers.Factory(factory, *arguments, timeout), lifetime="app")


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
    line: tuple[Any, ...], names: tuple[str, ...], values: tuple[Any, ...], timeout: float, store: ComponentDescriptor
) -> AsyncIterator[Session]:
    server, given = store.id.ref, dict(zip(names, values, strict=True))
    command, *args = (_text(server, "each word in the command", word) for word in line)
    env = {name: _text(server, f"the variable {name}", value) for name, value in given.items()}
    parameters = StdioServerParameters(command=command, args=args, env=env)
    secrets = [*strings_in(Configurable(given)), *strings_in([word for word in line if isinstance(word, SecretStr)])]
    # The real stderr, since a stand-in such as a notebook's has no file descriptor to give a child.
    transport = partial(stdio_client, parameters, sys.__stderr__ or sys.stderr)
    async with open_session(server, transport, secrets, timeout) as session:
        yield session


async def _http_session(
    address: tuple[Any, ...],
    names: tuple[str, ...],
    values: tuple[Any, ...],
    timeout: float,
    store: ComponentDescriptor,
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
    async with open_session(server, partial(_http_transport, url, headers, timeout), secrets, timeout) as session:
        yield session


@asynccontextmanager
async def _http_transport(url: str, headers: dict[str, str], timeout: float) -> AsyncIterator[Any]:
    limits = httpx2.Timeout(min(timeout, 30), read=None)  # the session limits the wait for an answer
    async with (
        httpx2.AsyncClient(headers=headers, timeout=limits, event_hooks={"response": [_check_status]}) as client,
        streamable_http_client(url, http_client=client, keep_open_on_network_error=True) as streams,
    ):
        yield streams


class _Refused(Fault, httpx2.RequestError):
    """As a `RequestError`, it fails the one request. The SDK's own error would not tell the status."""


async def _check_status(response: httpx2.Response) -> None:
    if response.request.method == "POST" and (meaning := _STATUSES.get(response.status_code)):
        raise _Refused(f"{meaning} with HTTP {response.status_code}")
