"""`Release`, which says what version an unversioned name means, and `VersionChoice`, which is what it said."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args
from zlib import crc32

from agentroster._values.ids import ComponentId
from agentroster._values.signatures import is_async
from agentroster.errors import InvalidDefinition, InvalidName

By = Literal["tenant", "user", "thread"]
Reason = Literal["stable", "canary", "pinned", "filtered", "latest", "unfinished"]


@dataclass(frozen=True)
class Release:
    """The source for an unversioned name: it says which version the name means. It works in any kind and any layer.

        prompts = Components({
            "support@1": "Be brief.",
            "support@2": "Be brief and kind.",
            "support": Release("1", canary="2", percent=10, by="tenant"),
        })
        Tenant(prompts={"support": Release("1")})                         # a pin
        registry.prompts.register("support", Release("1"), replace=True)  # a rollback

    `percent` of the tenants, users or threads get the `canary`. They are picked by a hash of their id and the name,
    without its kind. So every worker picks the same ones, a higher percentage only adds to them, and a prompt and an
    agent of one name move together. The ids are the root run's, since its children share its versions. One that has
    none gets the canary only at 100, and if a child then names a thread, a warning is logged.

    `percent` may be a sync provider or function, which is called as each root run opens, so it must be quick. `None`
    from it counts as 0, as it does outside a run. If it raises or gives no percentage, that is logged, and its last
    good answer for the tenant stands until the tenant is reloaded or a layer changes. In a run's or an override's own
    release it is called once, and may raise.

    The function finds the tenant's components and config, such as a flag client, but nothing of the user or the run. A
    task that it starts does belong to the run, so start one that refreshes flags in that client's factory.

    A root run keeps its versions when a release changes, and so do the jobs that continue its `RunConfig`. If one of
    them has been removed, getting it raises `ComponentNotFound`. `name@version` always means that version. A job or a
    paused graph keeps only what a release had chosen, so give a name `Release("1")` from its first version on.

    Where `allow` or `deny` hides the chosen version, the name means `version`, else the newest that is older or that
    `allow` names. A release of middleware or of a listener chooses only among the versions in its own layer.

    Raises `InvalidDefinition` for a value that cannot work. `validate()` reports a version that is not registered.
    """

    version: str
    _: KW_ONLY
    canary: str | None = None
    percent: float | Callable[[], Any] | None = None
    by: By = "tenant"

    def __post_init__(self) -> None:
        vars(self)["version"] = _version("version", self.version)
        if self.by not in get_args(By):
            raise InvalidDefinition(f'a release chooses by "tenant", "user" or "thread", not {self.by!r}')
        if (self.canary is None) != (self.percent is None):
            raise InvalidDefinition("a release takes canary and percent together")
        if self.canary is None:
            return
        vars(self)["canary"] = _version("canary", self.canary)
        if self.canary == self.version:
            raise InvalidDefinition(f'a canary is another version than the stable one, "{self.version}"')
        if not callable(self.percent):
            vars(self)["percent"] = as_percent(self.percent)
        elif is_async(self.percent):
            raise InvalidDefinition("percent must be sync. Let it read what a task of yours keeps up to date")


@dataclass(frozen=True)
class VersionChoice:
    """The version that an unversioned name means somewhere, and why. `id` includes the version.

    `reason` is `"canary"` or `"stable"` for a release, and `"pinned"` for one without a canary in a layer inside the
    app's. Where no release applies it is `"latest"`, or `"unfinished"` if there are only pre-releases and hidden
    versions. It is `"filtered"` where `allow`, `deny` or a model policy hides the first choice.
    `layer` is the one that has the release or, without a release, the version.
    """

    id: ComponentId
    reason: Reason
    layer: Literal["app", "tenant", "run", "override"]

    @property
    def why(self) -> str:
        """The reason, as a clause for people."""
        return _WHY[self.reason].format(layer=self.layer)


_WHY: dict[Reason, str] = {
    "stable": "it is the stable version of the {layer}'s release",
    "canary": "it is the canary of the {layer}'s release",
    "pinned": "the {layer} pins it",
    "filtered": "a filter hides the version that the {layer} would give",
    "latest": "it is the {layer}'s latest, and no release names another",
    "unfinished": "it is the {layer}'s latest, and no final version exists",
}


def as_percent(value: Any) -> float:
    """A number from 0 to 100. It may be given as text, as configuration from the environment is."""
    try:
        if not isinstance(value, bool) and 0 <= (percent := float(value)) <= 100:
            return percent
    except (TypeError, ValueError, OverflowError):
        pass
    shown = repr(value) if isinstance(value, int | float) else f"this {type(value).__name__}"
    raise InvalidDefinition(f"percent is a number from 0 to 100, not {shown}")


def salt(name: str, tenant: str | None) -> int:
    """What makes the ranks for one name in one tenant unlike all others."""
    return crc32(f"{name} {tenant or ''}".encode(errors="surrogatepass"))


def rank(salt: int, member: str | None) -> float:
    """From 0 to below 100. A tenant, user or thread is in the canary while the percentage is above its rank.

    Workers on different releases of this library must agree, so the formula can never change. It runs for each request,
    and so takes a checksum, whose bits a multiplication by the golden ratio spreads.
    """
    if member is None:
        return 99.999999
    return (crc32(member.encode("utf-8", "surrogatepass"), salt) * 0x9E3779B1 & 0xFFFFFFFF) * (100 / 2**32)


def _version(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise InvalidDefinition(f'a release\'s {name} is text, such as "2", not {type(text).__name__}')
    try:
        return ComponentId(f"prompt:any@{text}").version or ""
    except InvalidName:
        raise InvalidDefinition(f'a release\'s {name} is what follows the "@" in an id, not {text[:64]!r}') from None
