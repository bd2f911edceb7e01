"""A short slice of `make chaos`, and proof that its checker can fail."""

from copy import deepcopy

import pytest

from outlast.agents.prompts import OUTCOME_UNKNOWN
from tests.chaos.faults import WEIGHTS
from tests.chaos.run import Options, run
from tests.recovery.outcome import Outcome, differences


@pytest.fixture
def chaos(temporal, minio, s3_url, tmp_path, monkeypatch):
    temporal.start()
    for name, value in temporal.env.items():
        monkeypatch.setenv(name, value)
    return lambda **options: run(Options(turns=0, **options), tmp_path, temporal, minio)


@pytest.mark.timeout(400)
async def test_a_short_run_loses_nothing(chaos):
    report = await chaos(seed=7, faults=10, tasks=2)

    assert report.problems == []
    assert report.faults.keys() >= WEIGHTS.keys()
    assert report.seen["tasks"] >= 2 and report.seen["continued as new"]


async def test_the_checker_fails_when_restoring_is_broken(chaos):
    report = await chaos(faults=4, tasks=1, kinds=("destroy_sandboxes",), app="tests.chaos.broken_app")

    assert any("workspace: log is" in problem for problem in report.problems)
    assert any("conversation:" in problem for problem in report.problems)


CALM = Outcome(
    ending=("completed", None, "Done.", 2),
    conversation=[{"step": step, "text": "ok", "error": False} for step in (1, 2)],
    workspace={},
    effects={"a": ["key-a"], "b": ["key-b"]},
    tools={"a": "charge", "b": "upsert", "c": "deploy"},
    unknown={},
    warnings=[],
)


@pytest.mark.parametrize(
    ("effects", "problem"),
    [
        ({"a": ["key-a", "key-a"]}, "a is doubled"),
        ({"a": []}, "a is lost"),
        ({"b": ["key-b", "another"]}, "b is doubled"),
        ({"b": ["key-a"]}, "two calls had one idempotency key"),
        ({"c": ["key-c"]}, "c should not have happened"),
    ],
)
def test_the_checker_sees_wrong_effects(effects, problem):
    actual = deepcopy(CALM)
    actual.effects |= effects

    assert list(differences(CALM, actual)) == [f"effects: {problem}"]


@pytest.mark.parametrize(
    ("place", "label", "warned", "excused"),
    [(0, "a", True, True), (0, "a", False, False), (1, "b", True, False)],
)
def test_only_a_reported_at_most_once_call_may_be_missing(place, label, warned, excused):
    actual = deepcopy(CALM)
    del actual.effects[label]
    actual.unknown[place] = label
    actual.conversation[place] |= {"text": OUTCOME_UNKNOWN, "error": True}
    actual.warnings = [f"Step {place + 1}: outcome unknown"] * warned

    assert (list(differences(CALM, actual)) == []) == excused
