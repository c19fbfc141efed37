"""Every error that the registry raises."""

from collections.abc import Sequence
from typing import Any


class RegistryError(Exception):
    """The base of all errors in this module."""


class ComponentError(RegistryError):
    """An error that a lookup or a registration can raise. Its attributes say what was asked for, and by whom.

    `id` is the component that was asked for, and `path` has the ids that led to it, the outermost first. `tenant` is
    the id of the tenant that asked. Each is empty where it does not apply.
    """

    def __init__(
        self, *args: object, id: str | None = None, path: Sequence[str] = (), tenant: str | None = None
    ) -> None:
        super().__init__(*args)
        self.id, self.path, self.tenant = id, tuple(path), tenant


class DuplicateComponent(ComponentError):
    """The id is taken, by a component or an alias."""


class ComponentNotFound(ComponentError, KeyError):
    """Nothing with this id is visible in the current scope."""

    __str__ = Exception.__str__  # KeyError would print the message as a quoted repr


class InvalidName(RegistryError, ValueError):
    """The text is not a valid id."""


class InvalidSchema(RegistryError):
    """A component's JSON Schema is malformed, or cannot be derived from its signature."""


class InvalidDefinition(RegistryError, ValueError):
    """A component, tenant or run was declared with something that cannot work."""


class MissingDependency(ComponentError):
    """No layer supplies a component that is required."""


class DependencyCycle(ComponentError):
    """Components, or aliases, lead back to themselves."""


class CaptiveDependency(RegistryError):
    """A DI singleton would keep one scope's component for everyone."""


class TypeMismatch(ComponentError, TypeError):
    """The component is not what the caller took it for: another type, async, or not callable."""


class RegistryLocked(RegistryError):
    """The app's layer was changed after `lock()`."""


class ScopeError(ComponentError):
    """The call needs a scope that is not there."""


class ScopeClosed(ScopeError):
    """The run or registry has ended."""


class TenantError(RegistryError):
    """An error about the tenant whose id is `tenant`, or `None` if the caller named none."""

    def __init__(self, *args: object, tenant: str | None = None) -> None:
        super().__init__(*args)
        self.tenant = tenant


class UnknownTenant(TenantError):
    """`tenants` does not know the id."""


class TenantUnavailable(TenantError):
    """The `tenants` function did not answer within `load_timeout`."""


class TeardownTimeout(RegistryError, TimeoutError):
    """A teardown did not finish within `teardown_timeout`."""


class LimitExceeded(RegistryError):
    """Invocations nest deeper than `recursion_limit`."""


class ListenerFailed(RegistryError):
    """A required listener raised."""


class EventQueueFull(RegistryError):
    """A queue with `overflow="fail"` had no room for an event."""


class RedactionFailed(RegistryError):
    """A redaction hook raised, so the event was withheld."""


class NoModelAvailable(RegistryError):
    """Every candidate model was rejected. Each of `rejections` has a `model`, `source`, `reason` and `detail`."""

    def __init__(self, message: str, rejections: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.rejections = tuple(rejections)


class CatalogStale(RegistryError):
    """The catalog's snapshot is older than its `max_age`, and was loaded with `on_stale="fail"`."""


class ToolFailed(RegistryError):
    """A tool or an MCP server answered a call with an error, which is meant for the model."""


class LogUnavailable(RegistryError):
    """The event log's store cannot be reached."""
