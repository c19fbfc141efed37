"""What a release adds to the warm request of `requests`, whose shared client has two versions here.

Run it with `uv run python -m tests.benchmarks.releases`.
"""

import itertools

from dependency_injector import providers

from agentroster import Release
from tests.benchmarks.requests import App, Client
from tests.benchmarks.timing import describe_machine, interleaved, report

COUNT = 40
"""Rounds are short, so that on a busy machine most of them are not interrupted."""


def requests(release, users=(None,)):
    registry = App().registry()
    if release:
        for version in "12":
            registry.stores.register_factory(f"client@{version}", Client, lifetime="app")
        registry.stores.register("client", release, replace=True)
    callers = itertools.cycle(itertools.product(users, ["acme", "globex"]))

    def serve(count):
        for user, tenant in itertools.islice(callers, count):
            with registry.run(tenant=tenant, user=user) as run:
                run.stores.get("handler")

    return serve, COUNT


def main():
    describe_machine("agentroster")
    config = providers.Configuration(default={"canary": 50})
    by_tenant = {
        "no release": requests(None),
        "one version": requests(Release("1")),
        "a canary": requests(Release("1", canary="2", percent=50)),
        "a canary from configuration": requests(Release("1", canary="2", percent=config.canary)),
        "  with as_int()": requests(Release("1", canary="2", percent=config.canary.as_int())),
        "a canary from a function": requests(Release("1", canary="2", percent=lambda: 50)),
    }
    report("By tenant", interleaved(by_tenant, rounds=2001), "no release")
    users = [f"user-{number}" for number in range(100)]
    by_user = {
        "no release": requests(None, users),
        "a canary": requests(Release("1", canary="2", percent=50, by="user"), users),
        "a canary from configuration": requests(Release("1", canary="2", percent=config.canary, by="user"), users),
        "a canary from a function": requests(Release("1", canary="2", percent=lambda: 50, by="user"), users),
    }
    report("By user", interleaved(by_user, rounds=2001), "no release")
    strangers = [f"user-{number}" for number in range(20_000)]
    by_new_user = {
        "no release": requests(None, strangers),
        "a canary": requests(Release("1", canary="2", percent=50, by="user"), strangers),
    }
    report("By a user who has had no run lately", interleaved(by_new_user, rounds=2001), "no release")


if __name__ == "__main__":
    main()
