"""Ids by their prefix, the exact request of a step, and `outlast shell`."""

from outlast.core.contracts import TASK_WORKFLOW
from tests.cli.support import outlast, read_json, refusal


async def test_a_unique_prefix_serves_as_an_id(deployment, task):
    client = deployment.client
    for ending in ("Ab/1", "Ab/10", "ab-2", "c"):
        await client.start("Wait", id=f"{task}.{ending}")
    # Only Temporal knows this one, since no worker has begun it.
    await (await client.temporal()).start_workflow(
        TASK_WORKFLOW, {"prompt": "Wait"}, id=f"{task}.ab", task_queue=client.settings.task_queue
    )

    for given, meant in [("Ab/1", "Ab/1"), ("a", "ab-2"), ("ab", "ab")]:
        assert (await read_json("status", f"{task}.{given}"))["id"] == f"{task}.{meant}"
    assert f"{task}.Ab/1, {task}.Ab/10" in await refusal("cancel", f"{task}.A")
    assert "There is no task" in await refusal("log", f"{task}.d")
    assert f"{task}.ab-2 pauses" in (await outlast("pause", f"{task}.ab-")).stderr
