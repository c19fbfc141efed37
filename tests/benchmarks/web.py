"""The processor time of each route of the HTTP API, with a small and a large log and registry.

python -m tests.benchmarks.web
"""

import time

from fastapi.testclient import TestClient

from agentroster import Registry, Release, Tenant
from agentroster.web import Access, create_app

SIZES = {"small": (2_000, 100), "large": (9_000, 10_000)}
"""Runs in the log, and tools in the registry."""
PATHS = [
    "/runs?limit=10",
    "/runs?limit=10&tenant=quiet",
    "/runs?limit=10&search=nothing",
    "/runs?limit=10&before={run}",
    "/threads/rare/runs",
    "/runs/{run}",
    "/runs/{run}/events",
    "/usage/versions",
    "/registry/components?limit=10&tenant=quiet",
    "/registry/components/tool/t1?tenant=quiet",
    "/registry/table?limit=10&of=quiet&of=busy",
]


def app_with(runs, tools):
    registry = Registry({"quiet": Tenant(deny={"tools": ["t0"]}), "busy": Tenant()})
    for number in range(tools):
        registry.tools.register(f"t{number}", lambda: None)
    registry.prompts.register("tone@1", "Be brief.")
    registry.prompts.register("tone", Release("1"))
    client = TestClient(create_app(registry, lambda request: Access.operator(), content=True))
    with registry.run(tenant="quiet", thread_id="rare") as run:
        first = run.config.run_id
    for _ in range(runs):
        with registry.run(tenant="busy"):
            pass
    return client, first


def milliseconds(client, path, times=10):
    start = time.process_time()
    for _ in range(times):
        client.get(path).raise_for_status()
    return (time.process_time() - start) / times * 1000


def main():
    (small, small_run), (large, large_run) = (app_with(*size) for size in SIZES.values())
    print(f"{'ms of processor time':48}{'small':>8}{'large':>8}{'large, first':>14}")
    with small, large:
        for path in PATHS:
            asked = (small, path.format(run=small_run)), (large, path.format(run=large_run))
            first = [milliseconds(*each, times=1) for each in asked][-1]
            rounds = [[milliseconds(*each) for each in asked] for _ in range(5)]
            best_small, best_large = map(min, zip(*rounds, strict=True))
            print(f"{path:48}{best_small:8.2f}{best_large:8.2f}{first:14.1f}")


if __name__ == "__main__":
    main()
