"""A service that has only a Temporal client and plain JSON."""

import uuid

import pytest
from temporalio.client import Client as TemporalClient
from temporalio.client import WorkflowFailureError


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
