"""A slice of `make chaos ARGS="--harness NAME"`. Set `OUTLAST_TEST_HARNESS_FAULTS` for a longer one."""

import os

import pytest

from tests.chaos.test_chaos import chaos as chaos

FAULTS = int(os.environ.get("OUTLAST_TEST_HARNESS_FAULTS", 20))


@pytest.mark.acceptance
@pytest.mark.timeout(600 + 6 * FAULTS)
async def test_a_short_run_loses_nothing(chaos, harness):
    report = await chaos(seed=23, faults=FAULTS, tasks=1, harness=harness.name)

    assert report.problems == []
    assert report.faults.total() >= FAULTS and report.seen["tasks"] and report.seen["sub-agents"]
