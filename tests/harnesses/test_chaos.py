"""A short slice of `make chaos ARGS="--harness NAME"`."""

import pytest

from tests.chaos.test_chaos import chaos as chaos


@pytest.mark.acceptance
@pytest.mark.timeout(900)
async def test_a_short_run_loses_nothing(chaos, harness):
    report = await chaos(seed=23, faults=20, tasks=1, harness=harness.name)

    assert report.problems == []
    assert report.faults.total() >= 20 and report.seen["tasks"] and report.seen["sub-agents"]
