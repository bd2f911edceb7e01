"""What a model call and its command ask of the store, the sandbox, Temporal and the model."""

from collections import Counter
from datetime import timedelta
from itertools import pairwise
from unittest.mock import patch

import pytest
from temporalio.api.enums.v1 import EventType

from outlast import Agent, Model
from outlast.sandboxes.frames import Frames
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.testing import call

EDIT = "echo {n} >> notes.txt; printf '%04095d\\n' {n}"
SETTLED, PAIRS = 3, 10


def pairs_of(deployment, command, read=dict):
    """Scripts the pairs. Returns what `read` gains over them, leaving out the task's start and end."""
    gained, write = Counter(), TaskStore.add_checkpoint

    def script(request):
        if request.turn == SETTLED + PAIRS:
            return "Done."
        return call("shell", command=command.format(n=request.turn))

    # A command's commit marks the end of its pair. The next model request may come before or after that.
    def add_checkpoint(task_store, checkpoint):
        if checkpoint.step == 2 * SETTLED:
            gained.subtract(read())
        if checkpoint.step == 2 * (SETTLED + PAIRS):
            gained.update(read())
        return write(task_store, checkpoint)

    deployment.cleanup.enter_context(patch.object(TaskStore, "add_checkpoint", add_checkpoint))
    deployment.script(script)
    return gained


async def run(deployment, agent=None, workers=1):
    deployment.configure(sweep_every_s=3600, heartbeat_timeout_s=60)
    for _ in range(workers):
        await deployment.serve(agent or Agent("coder"))
    status = await deployment.client.run("Work.")
    assert status.result == "Done."
    return status.id


def requests(meter):
    return {kind: count for kind, count in meter.items() if count and not kind.startswith("bytes")}


@pytest.mark.parametrize("command", [EDIT, "echo {n}"], ids=["edits", "only reads"])
async def test_a_pair_reads_nothing_from_the_store_and_writes_little(deployment, s3_url, meter, command):
    deployment.configure(store=s3_url)
    used = pairs_of(deployment, command, meter.copy)
    await run(deployment)
    assert requests(used) == {"put": 2 * PAIRS}
    assert used["bytes_written"] < 3000 * PAIRS


async def test_a_command_is_one_request_to_the_sandbox(deployment, monkeypatch):
    sent, send = Counter(), Frames.send
    monkeypatch.setattr(Frames, "send", lambda frames, frame: sent.update(frames=1) or send(frames, frame))
    used = pairs_of(deployment, EDIT, sent.copy)
    await run(deployment)
    assert used == {"frames": PAIRS}


async def test_a_pair_is_two_activities_and_no_other_action(deployment):
    pairs_of(deployment, EDIT)
    [history] = await deployment.histories(await run(deployment))
    scheduled = [
        event.activity_task_scheduled_event_attributes.activity_type.name for event in history.events
    ]
    turns = [position for position, name in enumerate(scheduled) if name == "call_model"]
    events = Counter(EventType.Name(event.event_type) for event in history.events[turns[SETTLED] : turns[-1]])
    assert events == {
        f"EVENT_TYPE_{task}_TASK_{stage}": 2 * PAIRS
        for task in ("ACTIVITY", "WORKFLOW")
        for stage in ("SCHEDULED", "STARTED", "COMPLETED")
    }


async def test_among_several_workers_a_task_stays_with_one(deployment, meter, monkeypatch):
    # Otherwise a holder that is slow for two seconds is taken to be gone.
    monkeypatch.setattr("outlast.workflows.dispatch.HOLDER_TIMEOUT", timedelta(seconds=60))
    used = pairs_of(deployment, EDIT, meter.copy)
    [history] = await deployment.histories(await run(deployment, workers=3))
    assert requests(used) == {"put": 2 * PAIRS}  # Any other worker would have to read the conversation.
    assert sum(event.HasField("activity_task_failed_event_attributes") for event in history.events) <= 1


@pytest.mark.parametrize("api", ["responses", "chat"])
async def test_each_request_starts_with_the_bytes_of_the_one_before(deployment, api):
    pairs_of(deployment, EDIT)
    task = await run(deployment, Agent("coder", model=Model(api=api)))
    sent = deployment.model.requests
    assert all(later.raw.startswith(earlier.raw[:-2]) for earlier, later in pairwise(sent))
    assert deployment.model.connection_count == 1
    assert len({request.body["prompt_cache_key"] for request in sent}) == 1
    usage = (await deployment.client.status(task)).usage
    assert usage.cached_tokens > 0.8 * usage.input_tokens
