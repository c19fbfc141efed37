"""Times several contenders in turns, so that a busy moment on the machine hits them all alike."""

import gc
import platform
import statistics
import time
import tracemalloc
from importlib.metadata import version


def interleaved(contenders, *, rounds=101):
    """`contenders` maps a name to `fn(count)`, with a count. Returns each round's seconds per operation."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, (fn, count) in contenders.items():
            start = time.perf_counter()
            fn(count)
            samples[name].append((time.perf_counter() - start) / count)
    return {name: times[1:] for name, times in samples.items()}  # the first round warms up


def report(title, samples, baseline):
    """Prints the median time, and the median of the ratios within each round."""
    print(f"\n{title}")
    for name, times in samples.items():
        microseconds = statistics.median(times) * 1e6
        print(f"  {name:<46}{microseconds:>10.2f} us{ratio(times, samples[baseline]):>8.3g} x {baseline}")


def ratio(times, baseline):
    return statistics.median(time / base for time, base in zip(times, baseline, strict=True))


def growth(fn, count):
    """The bytes that `fn(count)` leaves behind, after a tenth as much has filled the caches."""
    tracemalloc.start()
    try:
        fn(count // 10)
        gc.collect()
        before = tracemalloc.get_traced_memory()[0]
        fn(count)
        gc.collect()
        return tracemalloc.get_traced_memory()[0] - before
    finally:
        tracemalloc.stop()


def describe_machine(*packages):
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}; {versions}")
