"""Members: the scopes of users and threads. Joining, making and evicting them.

One is made when the first instance needs it as a home, so a run that names a user and builds nothing for them leaves
nothing behind. A run stays with the scopes that it has joined, and so do its children, unless they name another thread.
"""

from __future__ import annotations

from time import monotonic

from agentroster._names.layers import RUN, THREAD, USER
from agentroster._scopes import reaper
from agentroster._scopes.scope import AppScope, MemberScope, RunScope, Scope
from agentroster.errors import ScopeClosed


def join(run: RunScope, outer: Scope, id: str | None) -> MemberScope | None:
    """Move the run into the member of `outer` that has this id, if there is one. It needs no lock."""
    members = outer.members
    if (member := members.get(id)) is None:
        return None
    before, run.member = run.member, member
    try:  # noqa: SIM105
        members.move_to_end(id)
    except KeyError:  # it was evicted just now
        pass
    if member.evicted:  # read second, see `reaper`
        run.member = before
        return None
    member.used_at = now = monotonic()
    if now >= run.owner.next_idle_check:
        evict_idle(run.owner)
    return member


def home_at(scope: Scope, level: int) -> Scope:
    """The scope that keeps the instances of `level` for `scope`. For a user or a thread, it is made if need be."""
    if level not in (USER, THREAD) or (run := scope.run) is None:
        return scope.at(level)
    with run.owner.lock:
        member = _member(run, level, create=True)
    assert member is not None
    return member


def catch_up(scope: Scope) -> None:
    """Join those that were made since the run began. Call under the lock."""
    if (run := scope.run) and (run.user or run.thread_id):
        _member(run, THREAD if run.thread_id else USER, create=False)


def thread_starter(run: RunScope) -> RunScope:
    """The run that named this run's thread."""
    while run.up and run.up.thread_id == run.thread_id:
        run = run.up
    return run


def invalidate(app: AppScope, outers: list[Scope], user: str | None, thread_id: str | None) -> None:
    """Evict a user or a thread of each of `outers`. `None` stands for all. Call under the lock, and then `reap`."""
    users = [member for outer in outers for member in _named(outer, user)]
    threads = (thread for member in users for thread in _named(member, thread_id))
    reaper.retire_scopes(app, users if thread_id is None else list(threads))


def evict_idle(app: AppScope) -> None:
    now = monotonic()
    with app.lock:
        app.next_idle_check = now + app.max_idle / 10
        in_use = {home for run in reaper.all_runs(app) for home in run.homes()}
        members = (scope for scope in app.shared_scopes if isinstance(scope, MemberScope) and not scope.evicted)
        idle = []
        for member in members:
            if member in in_use:
                member.used_at = now
            elif now - member.used_at >= app.max_idle:
                idle.append(member)
        reaper.retire_scopes(app, idle)
    reaper.reap(app)


def _named(outer: Scope, id: str | None) -> list[MemberScope]:
    if id is None:
        return list(outer.members.values())
    return [outer.members[id]] if id in outer.members else []


def _member(run: RunScope, level: int, *, create: bool) -> MemberScope | None:
    if (member := run.member) is not None and member.level >= level:
        return member if member.level == level else member.of_user
    if run.up and (level == USER or run.up.thread_id == run.thread_id):
        member = _member(run.up, level, create=create)
    elif level == USER:
        member = _found_or_made(run, run.tenant or run.owner, run.user, create)
    else:
        user = _member(run, USER, create=create)
        member = _found_or_made(run, user, run.thread_id, create) if user else None
    if member:
        run.member, run.caches = member, member.caches + run.caches[RUN:]
    return member


def _found_or_made(run: RunScope, outer: Scope, id: str | None, create: bool) -> MemberScope | None:
    if run.closed or outer.closing:
        if not create:
            return None
        run.check_open()
        raise ScopeClosed(f"the {outer.role} is closing")
    if (member := join(run, outer, id)) or not create:
        return member
    app = run.owner
    crowd = app.crowds[MemberScope(outer, id).level]
    member = join(run, outer, id)
    if crowd.room < 0:
        _, oldest = crowd.largest_parent().members.popitem(last=False)
        reaper.retire_scopes(app, [oldest])
        reaper.reap(app)
    return member
