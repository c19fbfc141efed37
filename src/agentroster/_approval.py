"""`Approval`: a person's consent to one call. It stands below `errors`, since `ApprovalNeeded` makes one."""

from __future__ import annotations

import base64
import hashlib
import hmac
import json
import os
import re
import time
from typing import Any, NoReturn, Self

DEFAULT_LIFE = 3600
LONGEST_LIFE = 366 * 24 * 3600
SHORTEST_KEY = 32
ANSWERS_LIFE = 30 * 24 * 3600
"""For how long the use of an answer is remembered."""

_ANSWER = "answer-"
_FINGERPRINT = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{64})*")
_TOKEN = re.compile(r"v1\.([A-Za-z0-9_=-]+)\.([0-9a-f]{64})")

_process = os.urandom(8).hex()
"""How the ids of the approvals that this process makes begin."""


def _become_another_process() -> None:
    global _process
    _process = os.urandom(8).hex()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_become_another_process)


class Approval:
    """Consent to one call: of that component, with those arguments, for that tenant and user.

        approval = needed.approve(by="a manager")
        approval = Approval(stored_fingerprint, by="a manager")  # the same, in a later request

    `fingerprint` is that of an `ApprovalNeeded`, and `by` names the approver in events. Making one is the act of
    approving, so check first that this person may. Nothing reads one from JSON: where it must pass through a client or
    a queue, use `to_token`.

    It can be used once, within `expires_in` seconds. It is used up as the call starts, even if that call then fails.
    To use it in another process than the one that made it, the registry needs a `limit_storage`, where all workers
    note their uses. Without one, that call raises `LimitUnavailable`. A stored fingerprint serves anywhere.

    Raises `ValueError` for a value that cannot work.
    """

    # No dataclass, which pydantic would build from the body of a request.
    __slots__ = ("by", "expires_at", "fingerprint", "id")

    id: str
    fingerprint: str
    by: str
    expires_at: float
    """In seconds since the epoch."""

    def __init__(self, fingerprint: str, *, by: str, expires_in: float = DEFAULT_LIFE) -> None:
        if not isinstance(fingerprint, str) or not _FINGERPRINT.fullmatch(fingerprint):
            raise ValueError("an approval takes the fingerprint of an ApprovalNeeded that a call has raised")
        if not isinstance(by, str) or not by.strip():
            raise ValueError("by must name the approver")
        if type(expires_in) not in (int, float) or not 0 < expires_in <= LONGEST_LIFE:
            raise ValueError(f"expires_in is a number of seconds, above 0 and up to a year, not {expires_in!r}")
        id = _process + os.urandom(12).hex()
        self.__setstate__({"id": id, "fingerprint": fingerprint, "by": by, "expires_at": time.time() + expires_in})

    def to_token(self, key: str | bytes) -> str:
        """The approval as text, signed with a secret `key` of at least 32 bytes. Its holder can read the approver."""
        body = base64.urlsafe_b64encode(json.dumps(self.__getstate__()).encode()).decode()
        return f"v1.{body}.{_signature(body, _checked(key))}"

    @classmethod
    def from_token(cls, token: str, key: str | bytes) -> Self:
        """Read what `to_token` wrote with the same `key`. Raises `ValueError` for anything else."""
        key = _checked(key)
        parts = _TOKEN.fullmatch(token) if isinstance(token, str) else None
        if parts is None or not hmac.compare_digest(parts[2], _signature(parts[1], key)):
            raise ValueError("this is no approval that was signed with this key")
        approval = cls.__new__(cls)
        approval.__setstate__(json.loads(base64.urlsafe_b64decode(parts[1])))
        return approval

    def __repr__(self) -> str:
        return f"<Approval by {self.by!r}>"

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("an Approval is frozen")

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Approval.__slots__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name in Approval.__slots__:
            object.__setattr__(self, name, state[name])


def as_answer(approval: Approval, question: object) -> Approval:
    """The approval as the yes to a framework's `question`, which is JSON that no other question has.

    A framework keeps only the yes, so each resume makes the approval anew. All of those share one id, and one use.
    """
    id = _ANSWER + hashlib.sha256(json.dumps(question).encode()).hexdigest()[:32]
    answer = Approval.__new__(Approval)
    answer.__setstate__(approval.__getstate__() | {"id": id, "expires_at": time.time() + ANSWERS_LIFE})
    return answer


def is_an_answer(approval: Approval) -> bool:
    return approval.id.startswith(_ANSWER)


def is_made_here(approval: Approval) -> bool:
    """An answer is made by the process that resumes."""
    return approval.id.startswith((_process, _ANSWER))


def _checked(key: str | bytes) -> bytes:
    secret = key.encode() if isinstance(key, str) else key
    if not isinstance(secret, bytes) or len(secret) < SHORTEST_KEY:
        raise ValueError(f"the key for approvals is a secret of at least {SHORTEST_KEY} bytes")
    return secret


def _signature(body: str, key: bytes) -> str:
    """With a prefix, so that what the app signs with the same key for another purpose is no approval."""
    return hmac.digest(key, f"agentroster approval v1 {body}".encode(), "sha256").hex()
