"""A Celery app, for the tests and for the worker that they start."""

import os
from pathlib import Path

from celery import Celery, Task

from agentroster import EventFilter, Registry, Tenant
from agentroster.errors import ApprovalNeeded, MissingDependency
from agentroster.integrations.celery import connect


class Jobs:
    """What happens in a worker is noted in a file."""

    def __init__(self, home, url):
        self.log = Path(home) / "log"
        self.log.touch()
        self.app = app = Celery("jobs", broker=url, backend=url.replace("memory", "cache+memory"), set_as_current=False)
        app.conf.result_chord_retry_interval = 0.05
        self.registry = registry = Registry(load_tenant)
        note, failing_commits = self.note, []

        def transaction():
            notes = []
            yield notes
            if failing_commits:
                raise failing_commits.pop()
            for each in notes:
                note(each)

        async def client():
            yield os.getpid()
            note("closed")

        @registry.tools.register
        async def is_own_client():
            return await registry.stores.aget("client") == os.getpid()

        registry.stores.register_factory("db", transaction, lifetime="run")
        registry.stores.register_factory("client", client, lifetime="app")
        registry.tools.register("refund", print)

        @registry.listeners.register(filter=EventFilter("job.done"))
        async def listener(event):
            note(f"heard {event.tenant}")

        def task(**options):
            return lambda function: app.task(function, name=function.__name__, shared=False, **options)

        @task()
        def who(*earlier):
            config = getattr(registry, "config", None)
            return [*earlier, config and [config.tenant, config.user, config.thread_id, "refund" in registry.tools]]

        @task(autoretry_for=(ExceptionGroup,), default_retry_delay=0, bind=True)
        def commit_twice(self):
            registry.stores["db"].append(f"try {self.request.retries} of {registry.config.user}")
            failing_commits.extend([OSError()] * (self.request.retries == 0))

        connect(app, registry)  # some tasks are older, and some newer

        @task(base=CustomTask)
        def look():
            config = registry.config
            try:
                token = registry.credentials["token"]
            except MissingDependency:
                token = "missing"
            tree = [config.parent_run_id, config.root_run_id]
            return [*tree, registry.credentials["key"], token, dict(config.configurable), dict(config.metadata)]

        @task()
        def use_async_parts():
            return registry.tools.invoke_sync("is_own_client")

        @task()
        def report():
            registry.emit("job.done")

        @task()
        def refund():
            try:
                registry.tools.invoke_sync("refund")
            except ApprovalNeeded:
                return "needs approval"

        @task(bind=True)
        def write(self, then):
            registry.stores["db"].append(f"{then} {self.request.retries}")
            if then == "retry" and not self.request.retries:
                with registry.run(tenant="globex"):
                    raise self.retry(countdown=0)
            if then == "replace":
                return self.replace(who.si())
            if then == "raise":
                raise KeyError
            failing_commits.extend([OSError()] * (then == "commit"))
            return who()

        @task()
        def send_as(user):
            with registry.run(user=user):
                return who.delay().id

        @task()
        def errback(request, error, traceback):
            note(f"errback of {registry.config.tenant}")

    def note(self, line):
        with self.log.open("a") as log:
            log.write(f"{line}\n")

    def notes(self):
        return self.log.read_text().splitlines()


class CustomTask(Task):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs)


async def load_tenant(id):
    return Tenant(credentials={"key": f"{id}-key-123"}) if id in ("acme", "globex") else None


if __name__ == "__main__":
    jobs = Jobs(os.environ["APP_HOME"], os.environ["APP_REDIS"])
    options = ["--pool=prefork", "--concurrency=2", "--without-gossip", "--without-mingle", "--loglevel=CRITICAL"]
    with jobs.registry.run(tenant="globex"):  # which no task may find itself in
        jobs.registry.tools.invoke_sync("is_own_client")
        jobs.app.start(["-q", "worker", *options])
