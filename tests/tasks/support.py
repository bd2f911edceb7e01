"""Starting tasks as a service with only a Temporal client does, and looking at what they were told."""

import uuid

import pytest
from temporalio.client import Client as TemporalClient
from temporalio.client import WorkflowFailureError

from outlast.core.contracts import Status
from tests.support.waiting import until_async


def new_id():
    return uuid.uuid4().hex


async def start(deployment, *args, id=None, **options):
    plain = await TemporalClient.connect(deployment.temporal.address)
    queue = deployment.client.settings.task_queue
    return await plain.start_workflow("AgentTask", args=args, id=id or new_id(), task_queue=queue, **options)


async def failure_of(handle):
    with pytest.raises(WorkflowFailureError) as failure:
        await handle.result()
    return failure.value.cause


async def heard(deployment, task):
    """What people have said, as the task's conversation has it."""
    messages = (message for entry in await deployment.client.log(task) for message in entry.messages)
    return [message.text for message in messages if message.role == "user" and message.source == "person"]


async def in_model_call(deployment, task):
    """Wait until the workflow has scheduled a model call, so that a message or a pause comes after that.

    A request to the model does not show this, since it may have started early.
    """
    handle = await deployment.handle(task)

    async def is_scheduled():
        pending = (await handle.describe()).raw_description.pending_activities
        return any(each.activity_type.name == "call_model" for each in pending)

    await until_async(is_scheduled, 60)


async def question_at(deployment, task, turn):
    """By the query, which has the turn and the question from one instant."""
    handle = await deployment.handle(task)

    async def asked():
        status = await handle.query("status", result_type=Status)
        assert not status.ended, status
        return status.awaiting_input and status.usage.turns == turn and status.question

    return await until_async(asked, 60, every=0.05)
