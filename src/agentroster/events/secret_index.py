"""Finding which of very many secrets a text may hold, in a time that depends on the text alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable

from agentroster.events.secrets import SHORT, Scrubber


class SecretIndex:
    """Each owner's secrets, filed under anchors: a few characters from each text by which a scrubber finds one.

    A text that has none of a secret's anchors cannot hold it. One thread at a time may change the index, and any
    may search it meanwhile.
    """

    def __init__(self) -> None:
        self.longest = 0
        """The most text that one secret may take up, of all that it has ever held."""
        self._owned: dict[Hashable, frozenset[str]] = {}
        self._owners: Counter[str] = Counter()
        self._anchors_of: dict[str, set[str]] = {}
        self._filed: dict[str, dict[str, None]] = {}
        self._widths: frozenset[int] = frozenset()  # of the anchors, which are `SHORT` unless a secret is shorter

    def put(self, owner: Hashable, secrets: Iterable[str]) -> None:
        """Make these the owner's secrets. With none, the owner is forgotten."""
        new, old = frozenset(secrets), self._owned.pop(owner, frozenset())
        if new:
            self._owned[owner] = new
        for secret in new - old:
            self._owners[secret] += 1
            if self._owners[secret] == 1:
                self._file(secret)
        for secret in old - new:
            self._owners[secret] -= 1
            if not self._owners[secret]:
                del self._owners[secret]
                self._unfile(secret)

    def all(self) -> list[str]:
        return list(self._owners)

    def candidates(self, text: str) -> set[str]:
        windows = (text[start : start + width] for width in self._widths for start in range(len(text) - width + 1))
        found: set[str] = set()
        for anchor in set(filter(self._filed.__contains__, windows)):
            found.update(self._filed.get(anchor, ()))
        return found

    def _file(self, secret: str) -> None:
        scrubber = Scrubber([secret])
        self.longest = max(self.longest, scrubber.longest)
        self._anchors_of[secret] = anchors = set(map(self._rarest_part, scrubber.signs()))
        self._widths |= set(map(len, anchors))
        for anchor in anchors:
            self._filed.setdefault(anchor, {})[secret] = None

    def _unfile(self, secret: str) -> None:
        for anchor in self._anchors_of.pop(secret):
            del self._filed[anchor][secret]
            if not self._filed[anchor]:
                del self._filed[anchor]

    def _rarest_part(self, sign: str) -> str:
        """Keys often share their start or their end, and one anchor for all of them would rule none out."""
        rarest = sign[:SHORT]
        for start in range(1, len(sign) - SHORT + 1):
            if rarest not in self._filed:
                break
            rarest = min(rarest, sign[start : start + SHORT], key=lambda part: len(self._filed.get(part, ())))
        return rarest
