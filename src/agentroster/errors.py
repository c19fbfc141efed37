"""Every error that the registry raises."""

from collections.abc import Mapping, Sequence
from typing import Any

from agentroster._approval import DEFAULT_LIFE, Approval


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


class InvalidTenant(InvalidDefinition):
    """`Tenant.from_data` was given data that is not a tenant's.

    `fields` says what is wrong with each field, by a path such as `"limits.0.rate"`. It quotes no secret.
    """

    def __init__(self, fields: Mapping[str, str]) -> None:
        self.fields = dict(fields)
        super().__init__(self.fields)

    def __str__(self) -> str:
        faults = (f"{path}: {fault}" if path else fault for path, fault in self.fields.items())
        return "\n  ".join(["the tenant's data is not valid", *faults])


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
    """A limit has refused a call. By itself, it says that invocations nest deeper than `recursion_limit`.

    `limit` is the `Budget`, `Rate` or `Concurrency`, and `set_by` is `"app"`, `"tenant"` or `"run"`. `retry_after` is
    the number of seconds after which it is worth trying again. Each is `None` where it does not apply.
    """

    def __init__(
        self, *args: object, limit: Any = None, set_by: str | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(*args)
        self.limit, self.set_by, self.retry_after = limit, set_by, retry_after


class BudgetExceeded(LimitExceeded):
    """A `Budget` has no room for another request to a model."""


class RateLimited(LimitExceeded):
    """A `Rate` has no room for another call, or a call has waited in vain for its turn under a `Concurrency`."""


class LimitUnavailable(LimitExceeded):
    """A limit or an approval cannot be checked, as when its storage is down, so the call is refused."""


class LedgerUnavailable(RegistryError):
    """There is no ledger to report from, or its database cannot be reached."""


class ApprovalNeeded(RegistryError):
    """The call has not started, because a person must approve it. Repeat it with `approval=needed.approve(by=...)`.

    `id` is the component, and `input` is what it would run with. `tenant` and `user` are whom it would run for.
    `fingerprint` is text that stands for those four, and is the same in every process. To approve in a later request,
    store it where only the app can write, and give it to `Approval`. Where an argument's default is new each time, as
    a random id is, repeat the call with `input`.

    Middleware raises `ApprovalNeeded("why")` unless `call.approval` is set, and the attributes are filled in for it.
    """

    id: str | None = None
    input: Any = None
    tenant: str | None = None
    user: str | None = None
    fingerprint: str = ""

    def approve(self, *, by: str, expires_in: float = DEFAULT_LIFE) -> Approval:
        """An approval of this very call, to use once within `expires_in` seconds. `by` names the approver."""
        return Approval(self.fingerprint, by=by, expires_in=expires_in)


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
