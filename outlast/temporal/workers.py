"""Finding a task queue's workers: those that Temporal lists, and of them those that answer."""

import asyncio
import time
import uuid
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowFailureError, WorkflowHandle

from outlast.core.queues import holder_queue
from outlast.core.workers import WORKER_INFO_WORKFLOW, WorkerInfo
from outlast.temporal import rpc
from outlast.temporal.identity import Identity, is_known_dead

LONG_POLL_S = 70
"""A live worker polls at least this often."""
ANSWER_TIMEOUT = timedelta(seconds=4)


async def pollers(client: Client, queue: str, home: Path) -> list[Identity | None]:
    """The workers that polled lately, less those known to be dead. None stands for one of release 0.1."""
    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY,
    )
    with rpc.explained(client):
        found = await client.workflow_service.describe_task_queue(
            request, retry=True, timeout=rpc.RPC_TIMEOUT
        )
    recent = (
        poller for poller in found.pollers if time.time() - poller.last_access_time.seconds < LONG_POLL_S
    )
    identities = (Identity.parse(poller.identity) for poller in recent)
    return [identity for identity in identities if not (identity and is_known_dead(identity, home))]


async def ask(client: Client, queue: str, workers: Iterable[Identity | None]) -> list[WorkerInfo]:
    """Run a tiny workflow on each worker's own queue. Only one that really polls can answer."""
    ids = sorted({identity.worker for identity in workers if identity})
    answers = await asyncio.gather(*(_ask(client, holder_queue(queue, worker)) for worker in ids))
    return [answer for answer in answers if answer]


async def start_question(client: Client, queue: str) -> WorkflowHandle[Any, WorkerInfo]:
    return await client.start_workflow(
        WORKER_INFO_WORKFLOW,
        id=f"outlast-worker-info-{uuid.uuid4().hex}",
        task_queue=queue,
        result_type=WorkerInfo,
        execution_timeout=ANSWER_TIMEOUT,
        rpc_timeout=rpc.RPC_TIMEOUT,
    )


async def _ask(client: Client, own_queue: str) -> WorkerInfo | None:
    with rpc.explained(client):
        try:
            return await (await start_question(client, own_queue)).result()
        except WorkflowFailureError:
            return None
