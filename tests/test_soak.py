import logging

import pytest

from tests.benchmarks.soak import FAULTS, Soak


@pytest.mark.anyio
async def test_a_short_soak_finds_no_fault(caplog, tmp_path):
    caplog.set_level(logging.CRITICAL, "agentroster")
    counts, _ = await Soak(200, tmp_path).run(3000, 3000, stages=1)
    assert {name: counts[name] for name in FAULTS} == dict.fromkeys(FAULTS, 0)
    happened = (
        "cancellations",
        "rotations",
        "sign-outs",
        "releases",
        "hang-ups",
        "ledger rows",
        "replacements",
        "failed factories",
        "failed teardowns",
        "failed listeners",
    )
    assert all(counts[name] for name in happened)
