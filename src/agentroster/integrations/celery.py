"""Continuing a run in the Celery tasks that it sends."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import wraps
from typing import Any

from agentroster._system.extras import needs_extra

with needs_extra("celery"):
    from celery import Celery, signals
    from celery.exceptions import Ignore

from agentroster import Registry, RunConfig
from agentroster.adapters import (
    AnswerScrubber,
    check_type,
    current_config,
    current_run,
    outside_any_run,
    serve_sync,
    unbound,
)
from agentroster.errors import InvalidDefinition
from agentroster.integrations.process_exit import close_all, close_at_exit

__all__ = ["connect"]

_HEADER = "agentroster_run"
"""It holds the JSON of a `RunConfig`. Messages outlast releases, so the name must stay."""

_SENDING: ContextVar[str | None] = ContextVar("agentroster.sending", default=None)


def connect(app: Celery, registry: Registry) -> None:
    """Make the app's tasks continue the run that sends them. Call it where the app is made, for senders and workers.

        app = Celery(broker="redis://localhost")
        connect(app, registry)

    The task's function gets a child of that run, with its tenant, user, thread, filters and limits, and instances of
    its own. So do its retries, the later steps of its chain, chord or link, and a task in eager mode. A task that is
    sent outside a run gets none. Methods such as `on_failure` are outside the run.

    The instances close before the result is stored, so a failed commit fails the task, and `autoretry_for` sees it.
    Any exception reaches their teardowns, also `Retry`, but not `Ignore`, which `replace` ends a task with.

    The message holds no credential and no `configurable`, and the run's secrets are taken out of its metadata and tags.
    The worker loads the tenant itself. A component that the sending run brought is `Required()` there. Sending raises
    `InvalidDefinition` if the metadata is not JSON. Whoever can write to the broker can name any tenant.

    The registry is closed when the worker's process ends.
    """
    check_type("app", app, Celery)
    check_type("registry", registry, Registry)
    registry = unbound(registry)
    if connected := vars(app).get("_agentroster"):
        if connected.registry is not registry:
            raise InvalidDefinition("this Celery app is connected to another registry")
        return
    vars(app)["_agentroster"] = connection = _Connection(app, registry)
    vars(app)["send_task"] = connection.around_sending(app.send_task)
    _for_every_task(app, connection.adopt)
    signals.before_task_publish.connect(_add_header)
    signals.task_prerun.connect(_leave_the_workers_run)
    signals.task_postrun.connect(_return_to_the_workers_run)
    signals.worker_process_shutdown.connect(_close_in_child)
    close_at_exit(registry)


class _Connection:
    """Celery's signals would be the plain way in, but it ignores their errors: a task would start without its run."""

    def __init__(self, app: Celery, registry: Registry) -> None:
        self._app, self.registry = app, registry

    def around_sending(self, send_task: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(send_task)
        def send(*args: Any, **options: Any) -> Any:
            token = _SENDING.set(self._to_pass_on(options.get("task_id")))
            try:
                return send_task(*args, **options)
            finally:
                _SENDING.reset(token)

        return send

    def adopt(self, task: Any) -> None:
        """Put the run around the task's function, and inside the wrapper that `autoretry_for` adds."""
        name = "_orig_run" if hasattr(task, "_orig_run") else "run"
        function = getattr(task, name)
        if getattr(function, "connection", None) is self:
            return

        @wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            return self._execute(task.request, lambda: function(*args, **kwargs))

        vars(run)["connection"] = self
        setattr(task, name, run)

    def _execute(self, request: Any, work: Callable[[], Any]) -> Any:
        if request.called_directly or request.get("agentroster_has_begun"):
            # A plain call stays where it is. Celery calls an errback like that, after the failed task's run has ended.
            if current_run(self.registry):
                return work()
            return self._continue(self._received(), work)
        request.agentroster_has_begun = True
        text = _header_of(request)
        if request.is_eager:
            text = text or self._of_current_run()
        else:
            serve_sync(self.registry)
        return self._continue(text, work)

    def _continue(self, text: str | None, work: Callable[[], Any]) -> Any:
        if text is None:
            return work()
        with self.registry.run(parent=RunConfig.from_json(text)):
            try:
                return work()
            except Ignore as error:
                ignore = error
        raise ignore

    def _to_pass_on(self, task_id: str | None) -> str | None:
        """The run for a message that is being sent. Celery sends a chain's next step after the task's run has ended."""
        running = self._app.current_worker_task
        if running and running.request.id == task_id:  # a retry or a replacement takes the task's own place
            return self._received()
        return self._of_current_run() or self._received()

    def _received(self) -> str | None:
        running = self._app.current_worker_task
        return _header_of(running.request) if running else None

    def _of_current_run(self) -> str | None:
        if not current_run(self.registry) or (config := current_config(self.registry)) is None:
            return None
        if not (config.metadata or config.local_metadata or config.tags or config.local_tags):
            return config.to_json()
        stored, scrubber = json.loads(config.to_json()), AnswerScrubber(self.registry)
        for field in ("metadata", "local_metadata", "tags", "local_tags"):
            stored[field] = scrubber.whole(stored[field])
        return json.dumps(stored)


def _header_of(request: Any) -> str | None:
    text: str | None = (request.headers or {}).get(_HEADER)
    return text


def _add_header(headers: dict[str, Any], **others: object) -> None:
    """Here, since `headers=` would displace those of the task's route."""
    headers.pop(_HEADER, None)
    if (text := _SENDING.get()) is not None:
        headers[_HEADER] = text


def _leave_the_workers_run(task: Any, **others: object) -> None:
    """A worker may have been started inside a run. Neither a task nor what is sent after it belongs to that one."""
    if not task.request.is_eager and "_agentroster" in vars(task.app):
        task.request.agentroster_outside = stack = ExitStack()
        stack.enter_context(outside_any_run())


def _return_to_the_workers_run(task: Any, **others: object) -> None:
    if stack := task.request.get("agentroster_outside"):
        stack.close()


def _close_in_child(**others: object) -> None:
    """A process of the prefork pool ends without calling `atexit`'s functions."""
    close_all()


def _for_every_task(app: Any, adopt: Callable[[Any], None]) -> None:
    """Those of now and of later, whatever their base class. Reading `app.tasks` would finalize the app too early."""
    tasks = app._tasks
    plain = type(tasks)

    def add(self: Any, name: str, task: Any) -> None:
        adopt(task)
        plain.__setitem__(self, name, task)

    tasks.__class__ = type(plain.__name__, (plain,), {"__setitem__": add})
    for task in list(tasks.values()):
        adopt(task)
