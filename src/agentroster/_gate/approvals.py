"""Approvals on their way through the gate: which one fits a call, asking for one, and using it up."""

from __future__ import annotations

import copy
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from agentroster._app.app import App
from agentroster._approval import Approval, is_an_answer
from agentroster._gate.fingerprints import Validations, digest_of, steady_digest_of
from agentroster._gate.in_force import is_listed_for_approval
from agentroster._gate.middleware import Call, Middleware, Next, through
from agentroster._reporting.span_blocks import PAUSES
from agentroster._scopes.scope import Scope
from agentroster._values.ids import ComponentId
from agentroster.errors import ApprovalNeeded, TypeMismatch
from agentroster.events.bus import Blocked, wait_for_room
from agentroster.events.payloads import Content

Approvals = Approval | Sequence[Approval] | None
"""What a caller may give as `approval`."""

_GIVEN: ContextVar[tuple[Approval, ...]] = ContextVar("agentroster.approvals", default=())
"""Those of this call and the calls around it. Each fits one tenant's and user's call, so it is safe anywhere."""

_IS_REPLAYED: ContextVar[bool] = ContextVar("agentroster.replayed", default=False)
"""Whether a framework would repeat this call from the model's own arguments, and not from `ApprovalNeeded.input`."""


@contextmanager
def presenting(approvals: Approvals) -> Iterator[None]:
    """Offer approvals to the calls in the block, at any depth."""
    outer = _GIVEN.get()
    if approvals is not None:
        given = approvals if isinstance(approvals, list | tuple) else [approvals]
        _GIVEN.set((*map(_checked, given), *outer))
    try:
        yield
    finally:
        _GIVEN.set(outer)


@contextmanager
def replaying(answers: Sequence[Approval]) -> Iterator[None]:
    """Like `presenting`, around a model's call that its framework makes again after each pause."""
    outer = _IS_REPLAYED.get()
    _IS_REPLAYED.set(True)
    try:
        with presenting(answers):
            yield
    finally:
        _IS_REPLAYED.set(outer)


def _checked(approval: object) -> Approval:
    if not isinstance(approval, Approval):
        raise TypeMismatch(
            f"approval takes what needed.approve(by=...) returns, or a list of those, not a {type(approval).__name__}. "
            "Read a token with Approval.from_token"
        )
    return approval


class Consent:
    """The approval of one invocation.

    Each middleware is shown an approval only if it fits the input that this middleware gets. Once one has been shown
    an approval, or if an `approve` list has the component, the call starts only with one that fits its final input.
    Where middleware has changed the input in between, the call asks again, for a fingerprint that has both digests.
    """

    __slots__ = ("_app", "_id", "_scope", "_shown", "_used", "_validations")

    def __init__(
        self, app: App, scope: Scope, id: ComponentId, validations: Callable[[], Validations] | None = None
    ) -> None:
        self._app, self._scope, self._id, self._validations = app, scope, id, validations
        self._shown: tuple[str, ...] = ()
        """The digests of the inputs with which middleware was shown an approval."""
        self._used: dict[str, Approval] = {}
        """Those for which one has been used up. Middleware that retries the call needs no second."""

    @property
    def was_shown(self) -> bool:
        """Whether middleware has been shown an approval, and may have relied on it."""
        return bool(self._shown)

    async def through(self, middleware: Middleware, step: Next, call: Call) -> Any:
        if call.approval is not None or _GIVEN.get():
            call = dataclasses.replace(call, approval=self._to_show(call))
        try:
            return await through(middleware, step, call)
        except ApprovalNeeded as needed:
            if needed.fingerprint:
                raise
            # A copy, since middleware may raise one instance for all tenants.
            raise self._asking(copy.copy(needed), call.input) from None

    def check(self, call: Call, input: Any) -> tuple[str, list[Approval]] | None:
        """The digest of the final `input` with the approvals that fit it, or `None` if the call needs none."""
        if not (self._shown or is_listed_for_approval(self._scope, self._id)):
            return None
        digest = self._digest(input)
        if digest in self._used:
            return None
        fitting = _fitting(call, digest)
        if unexpired := [approval for approval in fitting if not _has_expired(approval)]:
            return digest, unexpired
        if fitting:
            raise self._needed(input, "The one given has expired")
        if self._shown:
            raise self._needed(input, "Middleware has changed the input that was approved")
        if _GIVEN.get():
            raise self._needed(input, "Those given are for other calls, or for other arguments")
        raise self._needed(input, "Repeat the call with approval=needed.approve(by=...)")

    async def use(self, input: Any, digest: str, approvals: list[Approval]) -> None:
        """Use up the first of them that is still unused."""
        for approval in approvals:
            if await self._app.limit_storage.use_once(approval):
                self._used[digest] = approval
                payload = {"approved_by": approval.by, "approval_id": approval.id}
                blocked: Blocked = []
                try:
                    self._app.reporter.emit(self._scope, "approval.used", self._id, payload, blocked=blocked)
                finally:
                    await wait_for_room(blocked)
                return
        raise self._needed(input, "The one given has been used, so this call has started before")

    async def pause(self, error: BaseException) -> None:
        """If the error pauses the call, give back a framework's answers: it starts the call again, with the same."""
        if isinstance(error, tuple(PAUSES)):
            for digest, approval in list(self._used.items()):
                if is_an_answer(approval):
                    del self._used[digest]
                    await self._app.limit_storage.give_back(approval)

    def _to_show(self, call: Call) -> Approval | None:
        try:
            digest = self._digest(call.input)
        except TypeMismatch:  # the approvals are for other calls, and this one may need none
            return None
        approval = next((each for each in _fitting(call, digest) if not _has_expired(each)), None)
        if approval and digest not in self._shown:
            self._shown += (digest,)
        return approval

    def _needed(self, input: Any, advice: str) -> ApprovalNeeded:
        message = f"{self._id.label} needs an approval {self._scope.label}. {advice}"
        return self._asking(ApprovalNeeded(message), input)

    def _asking(self, needed: ApprovalNeeded, input: Any) -> ApprovalNeeded:
        id, config = self._id, self._scope.keeper.config
        needed.id, needed.input, needed.tenant, needed.user = id, input, config.tenant, config.user
        digests = (*self._shown, self._digest(input), digest_of(id, input, config))
        needed.fingerprint = ".".join(dict.fromkeys(digests))
        self._app.report(self._scope, "approval.needed", id, {"reason": Content(str(needed))})
        return needed

    def _digest(self, input: Any) -> str:
        id, config = self._id, self._scope.keeper.config
        is_replayed = _IS_REPLAYED.get()
        if is_replayed and self._validations and (steady := steady_digest_of(id, input, config, self._validations())):
            return steady
        return digest_of(id, input, config)


def _fitting(call: Call, digest: str) -> list[Approval]:
    """Middleware may approve too, by passing on a call with an `approval`."""
    offered = _GIVEN.get() if call.approval is None else (_checked(call.approval), *_GIVEN.get())
    return [approval for approval in dict.fromkeys(offered) if digest in approval.fingerprint.split(".")]


def _has_expired(approval: Approval) -> bool:
    return time.time() >= approval.expires_at
