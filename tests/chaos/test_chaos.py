"""A short slice of `make chaos`, and proof that its checker can fail."""

import shlex
import subprocess
from copy import deepcopy

import pytest

from outlast.agents.prompts import OUTCOME_UNKNOWN, new_sandbox
from outlast.core.conversation import ToolResult
from tests.chaos import background
from tests.chaos.faults import WEIGHTS
from tests.chaos.run import Options, in_temporary_files, run
from tests.recovery.outcome import BACKGROUND, Outcome, differences

HALF_A_TRANSFER = "import sqlite3; sqlite3.connect('db').executescript('update accounts set balance = 1')"
KEPT, GONE = (new_sandbox(keeps_home=True, keeps_temporary_files=keeps) for keeps in (True, False))


@pytest.fixture
def chaos(temporal, minio, s3_url, tmp_path, monkeypatch):
    temporal.start()
    for name, value in temporal.env.items():
        monkeypatch.setenv(name, value)
    return lambda **options: run(Options(turns=0, **options), tmp_path, temporal, minio)


@pytest.mark.acceptance
@pytest.mark.timeout(600)
async def test_a_short_run_loses_nothing(chaos):
    report = await chaos(seed=7, faults=25, tasks=2)

    assert report.problems == []
    assert report.faults.keys() >= WEIGHTS.keys()
    assert report.seen["tasks"] >= 2 and report.seen["sub-agents"] >= 4
    assert report.seen["continued as new"] and report.seen["states of git and SQLite checked"]


@pytest.mark.acceptance
@pytest.mark.timeout(600)
async def test_the_checker_fails_when_restoring_is_broken(chaos):
    # This seed's plan writes to the log after a handoff, so the loss shows wherever the fault lands.
    report = await chaos(seed=4, faults=1, tasks=1, kinds=("destroy_sandbox",), app="tests.chaos.broken_app")

    assert any("workspace: log is" in problem for problem in report.problems)
    assert any("conversation:" in problem for problem in report.problems)


@pytest.mark.parametrize(
    ("harm", "found"),
    [
        ("true", []),
        ("rm -r .git/objects/??", ["git fsck"]),
        ("truncate -s 100000 db", ["SQLite"]),
        (f"python3 -c {shlex.quote(HALF_A_TRANSFER)}", ["SQLite"]),
    ],
)
def test_the_checker_sees_damaged_data(tmp_path, harm, found):
    commit = "touch file; git add file; git -c user.name=A -c user.email=a@example.com commit -qm first"
    subprocess.run(["bash", "-ec", f"{background.SET_UP}; {commit}; {harm}"], cwd=tmp_path, check=True)

    assert [line.partition(":")[0] for line in background.damage(tmp_path / BACKGROUND)] == found


@pytest.mark.parametrize(
    ("notices", "lines", "is_right"),
    [
        ([], 2, True),
        ([], 1, False),
        ([GONE], 1, True),
        ([GONE], 2, False),
        ([KEPT], 2, True),
        ([KEPT], 1, False),
    ],
)
def test_temporary_files_must_be_as_the_model_was_told(notices, lines, is_right):
    first = ToolResult(call_id="1", text="/tmp has 1 lines\n")
    second = ToolResult(call_id="2", text=f"/tmp has {lines} lines\n", notices=notices)

    assert (list(in_temporary_files([first, second])) == []) == is_right


CALM = Outcome(
    ending=("completed", None, "Done.", 2),
    conversation=[{"step": step, "text": "ok", "error": False} for step in (1, 2)],
    workspace={},
    effects={"a": ["key-a"], "b": ["key-b"]},
    tools={"a": "charge", "b": "upsert", "c": "deploy"},
    unknown={},
    steps=[1, 2],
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
