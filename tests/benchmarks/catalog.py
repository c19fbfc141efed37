"""Imports LiteLLM's real file: `uv run python -m tests.benchmarks.catalog PATH`.

The file is `model_prices_and_context_window_backup.json` in LiteLLM's wheel.
"""

import datetime
import sys

from agentroster import Registry
from tests.benchmarks.timing import describe_machine, interleaved, report

if __name__ == "__main__":
    describe_machine("pydantic")

    def import_it(count):
        return Registry().catalog.import_litellm(sys.argv[1], date=datetime.date.today())

    print(import_it(1))
    report("Importing LiteLLM's file", interleaved({"import": (import_it, 1)}, rounds=5), "import")
