"""Which version an unversioned name means.

It takes two steps. First the innermost layer that has the name makes a `Pick`, by its release or else its latest
version. Then the filters have their say, and may put another version in its place.

A run must not see the first step change. So what the app and a tenant have picked is noted in a `Picks`, which a
run takes from the table that it opens on, and brings to every table that is made for it later.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from agentroster._names.layers import TENANT, Definition, Layer, Role
from agentroster._names.recipes import NOTHING
from agentroster._names.search import KeysAt, keys_at
from agentroster._system.di_changes import is_setting
from agentroster._values.access import names_version
from agentroster._values.ids import ADDITIVE, ComponentId
from agentroster._values.releases import Reason, Release, VersionChoice, rank, salt

MAX_RANKS = 8192

_ranked: deque[tuple[dict[str | None, float], str | None]] = deque()
"""The entries in the `ranks` of all draws, the oldest first."""


class Subject(NamedTuple):
    """The ids by which a release may choose. A table that many runs share knows only the tenant."""

    tenant: str | None = None
    user: str | None = None
    thread: str | None = None


class Pick(NamedTuple):
    """What a layer wants a name to mean. A `version` of `None` is its own unversioned entry."""

    version: str | None
    reason: Reason
    layer: Role
    release: Release | None = None
    is_carried: bool = False
    """Whether an earlier run chose it, so that no other version may take its place."""


class Draw:
    """A release of the app or a tenant whose outcome differs between one tenant's runs. Each root run draws it."""

    __slots__ = ("ask", "bit", "by", "is_by_user", "is_setting", "key", "last", "picks", "rank", "ranks", "salt")

    def __init__(self, bit: int, key: str, definition: Definition, layers: KeysAt, tenant: str | None) -> None:
        release = definition.release
        assert release is not None and release.percent is not None
        self.bit, self.key, self.by = bit, key, release.by
        self.picks = _outcome(definition, layers, is_canary=False), _outcome(definition, layers, is_canary=True)
        self.salt = salt(definition.id.path, tenant)
        self.is_by_user = release.by == "user"
        self.rank = rank(self.salt, tenant) if release.by == "tenant" else None
        """The tenant's, if that is what counts."""
        self.ranks: dict[str | None, float] = {}
        """Else those of the latest users or threads. `lru_cache` would add a thirtieth to each request."""
        self.is_setting = is_setting(release.percent)
        self.ask = release.percent if callable(release.percent) else None
        self.last: tuple[object, float] = NOTHING, 0.0 if callable(release.percent) else release.percent
        """The last answer of `ask` or, for a setting, DI's count of changes then. And the percentage in force.

        It is one pair, since threads replace it without a lock.
        """

    def rank_of(self, member: str | None) -> float:
        """Work it out, and keep it in `ranks` for a while."""
        self.ranks[member] = found = rank(self.salt, member)
        _ranked.append((self.ranks, member))
        if len(_ranked) > MAX_RANKS:
            ranks, oldest = _ranked.popleft()
            ranks.pop(oldest, None)
        return found


class Picks:
    """The picks of the app and one tenant, for all runs that opened between two changes. Use it under the lock."""

    __slots__ = ("_noted", "_undrawn", "draws")

    def __init__(self, draws: tuple[Draw, ...] = ()) -> None:
        self.draws = draws
        """What a root run has yet to draw."""
        self._noted: dict[str, Pick] = {}
        self._undrawn: Picks | None = None

    @classmethod
    def under(cls, layers: Sequence[Layer], tenant: str | None, earlier: Picks | None) -> Picks:
        """For runs that open on these layers from now on. While `earlier` is empty it serves them too, which lets the
        open runs of a registry without versions go on sharing their tables."""
        draws = tuple(_draws(layers, tenant))
        if earlier is not None and not (draws or earlier.draws or earlier._noted):
            return earlier
        return cls(draws)

    def drawn(self, outcome: int) -> Picks:
        """These picks with the `draws` settled. `outcome` has the `bit` of each that gives the canary."""
        drawn = Picks()
        drawn._noted = {draw.key: draw.picks[bool(outcome & draw.bit)] for draw in self.draws}
        drawn._undrawn = self
        return drawn

    def settled(self) -> tuple[Draw, ...]:
        """The draws whose outcome these picks are."""
        return self._undrawn.draws if self._undrawn else ()

    def keep(self, key: str, pick: Pick | None) -> Pick | None:
        """The earlier pick for the name if it or `pick` is a release's, and else `pick`."""
        earlier = self._noted.get(key)
        if earlier is None and self._undrawn is not None:
            return self._undrawn.keep(key, pick)
        if earlier and (earlier.release or (pick and pick.release)):
            return earlier
        if pick and pick.version:
            self._noted[key] = pick
        return pick

    def released(self) -> set[str]:
        """The names for which a release's pick is noted. That release may be gone."""
        keys = {key for key, pick in self._noted.items() if pick.release}
        return keys | self._undrawn.released() if self._undrawn else keys


def choose(
    id: ComponentId,
    layers: KeysAt,
    picks: Picks,
    subject: Subject,
    is_hidden: Callable[[ComponentId], bool],
) -> VersionChoice | None:
    """The version that `id` means under `layers`, which end with the overrides. `None` is the unversioned entry."""
    if not any(layer.has_versions(keys) for layer, keys in layers.items()) and not picks.keep(id.key, None):
        return None
    deciding = _deciding(id, layers)
    shared = {layer: keys for layer, keys in deciding.items() if _is_shared(layer)}
    inner = {layer: keys for layer, keys in deciding.items() if layer not in shared}
    kept = picks.keep(id.key, _pick(shared, layers, Subject(subject.tenant)))
    pick = _pick(inner, layers, subject, outside=kept, owner=_owner(id, layers))
    if pick is None:
        return None
    wanted = id.at(pick.version)
    is_final_word = pick.is_carried or (pick.release and not _is_registered(pick.version, layers))
    if not is_final_word and is_hidden(wanted):
        for other in _stand_ins(id, pick, layers):
            if not is_hidden(other):
                return VersionChoice(other, "filtered", pick.layer) if other.version else None
    return VersionChoice(wanted, pick.reason, pick.layer) if wanted.version else None


def choose_within(layer: Layer, key: str, subject: Subject) -> Definition | None:
    """The listener or middleware that one layer adds under `key`, whatever the other layers have."""
    layers = {layer: [key]}
    pick = _pick(layers, layers, subject)
    return (pick and layer.supplier([key], pick.version)) or layer.default([key])


def _is_shared(layer: Layer) -> bool:
    return layer.level <= TENANT and layer.role != "override"


def _owner(id: ComponentId, layers: KeysAt) -> Layer | None:
    """For a listener or middleware: the outermost layer that supplies it, which no other can overrule."""
    if id.kind not in ADDITIVE:
        return None
    suppliers = (layer for layer, keys in layers.items() if not all(each.required for each in layer.suppliers(keys)))
    return next(suppliers, None)


def _deciding(id: ComponentId, layers: KeysAt) -> KeysAt:
    if (owner := _owner(id, layers)) is None:
        return layers
    return {layer: keys for layer, keys in layers.items() if layer is owner or not _is_shared(layer)}


def _pick(
    deciding: KeysAt, layers: KeysAt, subject: Subject, outside: Pick | None = None, owner: Layer | None = None
) -> Pick | None:
    """What the innermost of `deciding` wants, else `outside`.

    A layer that has only unfinished versions gives way to a release or a final version further out.
    """
    unfinished = None
    for layer, keys in reversed(deciding.items()):
        own = layer.release(keys)
        if own is None and layer.role != "override":  # a fake stands in for whatever is chosen
            own = layer.default(keys)
        if own is None or (owner not in (None, layer) and layer.role != "override"):
            if carried := next(filter(None, map(layer.carried.get, keys)), None):
                return Pick(carried.id.version, carried.reason, carried.layer, is_carried=True)
        elif own.release:
            return _outcome(own, layers, is_canary=_is_in_canary(own, subject))
        elif own.is_final:
            outside = Pick(own.id.version, "latest", layer.role)
            break
        else:
            unfinished = unfinished or Pick(own.id.version, "unfinished", layer.role)
    if outside is None or (unfinished and (outside.version is None or outside.reason == "unfinished")):
        return unfinished
    return outside


def _is_in_canary(definition: Definition, subject: Subject) -> bool:
    """A percentage that must be asked for counts only in a `Draw`."""
    release = definition.release
    if release is None or release.percent is None or callable(release.percent):
        return False
    return rank(salt(definition.id.path, subject.tenant), getattr(subject, release.by)) < release.percent


def _outcome(definition: Definition, layers: KeysAt, *, is_canary: bool) -> Pick:
    release, role = definition.release, definition.layer.role
    assert release is not None
    if is_canary and _is_registered(release.canary, layers):
        return Pick(release.canary, "canary", role, release)
    is_pin = release.canary is None and role != "app"
    return Pick(release.version, "pinned" if is_pin else "stable", role, release)


def _is_registered(version: str | None, layers: KeysAt) -> bool:
    return any(layer.supplier(keys, version) or layer.resolver for layer, keys in layers.items())


def _stand_ins(id: ComponentId, pick: Pick, layers: KeysAt) -> list[ComponentId]:
    """What may take the place of a pick that is filtered out, the best first."""
    ranked = [
        each
        for layer, keys in reversed(layers.items())
        if layer.role != "override"
        for each in sorted(layer.suppliers(keys), key=Definition.precedence, reverse=True)
    ]
    ids = [id.at(each.id.version) for each in sorted(ranked, key=lambda each: not each.is_final)]
    if pick.release is None:
        return ids
    # A newer version has not been released, so only a list that names it may bring it in.
    stable = id.at(pick.release.version)
    versions = (other for other in ids if other.version)
    return [stable, *(x for x in versions if x.order < stable.order or any(names_version(y.allow, x) for y in layers))]


def _draws(layers: Sequence[Layer], tenant: str | None) -> Iterator[Draw]:
    for number, definition in enumerate(each for layer in layers for each in layer.releases):
        release = definition.release
        if release and release.canary and (release.by != "tenant" or callable(release.percent)):
            id = _renamed(definition.id, layers)
            everywhere = keys_at(layers, id.key)
            pick = _pick(_deciding(id, everywhere), everywhere, Subject(tenant))
            if pick and pick.release is release and pick.layer == definition.layer.role:
                yield Draw(1 << number, id.key, definition, everywhere, tenant)


def _renamed(id: ComponentId, layers: Sequence[Layer]) -> ComponentId:
    """A tenant's release may still have a name that the app has made an alias. The app's aliases have no loop."""
    while step := layers[0].aliases.get(id):
        id = step[0]
    return id.at(None)
