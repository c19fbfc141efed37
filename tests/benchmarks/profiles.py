"""Where the time and memory go, for the figures that miss their targets.

Run it with `uv run python -m tests.benchmarks.profiles`. A profiler slows small functions most, so read the shares as
a ranking.
"""

import asyncio
import cProfile
import pstats
import tracemalloc
from collections import Counter
from pathlib import Path

from tests.benchmarks.scale import called_directly, first_runs, padded, requests, warm_gets


def shares(title, amounts, most=12):
    print(f"\n{title}")
    for name, amount in amounts.most_common(most):
        print(f"  {amount / amounts.total():>4.0%}  {name}")


def profile(fn, count=20_000):
    """Seconds by function, with the built-ins that it calls."""
    fn(count // 10)
    with cProfile.Profile(builtins=False) as profiler:
        fn(count)
    seconds = Counter()
    for (path, _, name), (_, _, own, *_) in pstats.Stats(profiler).stats.items():
        module = path.rpartition("src/agentroster/")[2]
        seconds[f"{module}: {name}" if module != path else "outside agentroster"] += own
    return seconds


def memory(fn, count=200):
    tracemalloc.start()
    fn(count)
    stats = tracemalloc.take_snapshot().statistics("filename")
    tracemalloc.stop()
    return Counter({Path(stat.traceback[0].filename).name: stat.size for stat in stats})


def main():
    size = padded(1000, 10, max_tenants=1000)
    shares("A request", profile(requests(*size)))
    shares("A warm get", profile(warm_gets(*size)), 3)
    with asyncio.Runner() as runner:
        shares("A FastAPI request", profile(called_directly(runner, *size)))
    shares("The memory of a tenant's first run", memory(first_runs(*size)), 8)


if __name__ == "__main__":
    main()
