"""`outlast doctor --live`, with a scripted model in the place of the user's own."""

import json
import re

import pytest

from outlast.testing import call, error
from tests.cli.support import outlast


def obedient(request):
    commands = re.findall(r"the command `(.*?)`", request.prompt)
    return call("shell", command=commands[request.turn]) if request.turn < 2 else request.last_result


async def live_report(code):
    run = await outlast("doctor", "--live", "--json", code=code)
    return run, json.loads(run.stdout)[-1]


def left_behind(deployment):
    return [
        *deployment.sandboxes(),
        *(each.key for each in deployment.client.store.list("tasks/")),
    ]


async def test_it_says_what_it_may_spend_proves_each_part_and_cleans_up(deployment):
    model = deployment.script(obedient)
    await deployment.serve()

    run, live = await live_report(code=0)

    assert re.search(
        r"12,000 tokens of \S+, which cost at most 0\.\d+ US dollars", " ".join(run.stderr.split())
    )
    assert live["outcome"] == "ok" and "3 turns" in live["detail"]
    assert "new sandbox" in model.requests[-1].last_result
    assert not left_behind(deployment)


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        ("I cannot call tools.", "can it call tools?"),
        (error(403, message="sesame-1234 is barred"), "[secret] is barred"),
    ],
)
async def test_a_failure_is_named_without_secrets_and_leaves_nothing(deployment, turn, cause):
    deployment.script(lambda request: turn)
    deployment.setenv(GATEWAY_TOKEN="sesame-1234")

    run, live = await live_report(code=1)

    assert live["outcome"] == "failed" and cause in live["detail"] and "sesame" not in run.output
    assert not left_behind(deployment)


async def test_nothing_is_spent_if_another_part_fails(deployment):
    model = deployment.script(obedient)
    deployment.configure(sandbox="absent")
    _, live = await live_report(code=1)
    assert live["outcome"] == "skipped" and not model.requests


async def test_a_clean_up_that_takes_too_long_says_so(deployment, monkeypatch):
    deployment.script(lambda request: "I cannot call tools.")
    monkeypatch.setattr("outlast.cli.live_check.CLEANUP_S", 0)
    _, live = await live_report(code=1)
    assert "could not be removed (timed out)" in live["detail"]
