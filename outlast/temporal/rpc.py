"""Reaching Temporal, and reading a task from it without waking its workflow."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from temporalio.api.enums.v1 import IndexedValueType, TaskQueueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowExecution, WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError, RPCStatusCode

from outlast.core.contracts import AGENT_ATTRIBUTE, STATE_ATTRIBUTE, STATUS_MEMO, TASK_WORKFLOW, Status
from outlast.core.errors import Outage, OutlastError
from outlast.core.settings import Settings
from outlast.core.text import preview
from outlast.temporal import embedded

RPC_TIMEOUT = timedelta(seconds=10)
LONG_POLL_S = 70
"""A live worker polls Temporal at least this often."""


def is_configured() -> bool:
    """Whether Temporal's own variables or configuration file name a server."""
    return bool(ClientConfig.load_client_connect_config().get("target_host"))


def data_converter(settings: Settings) -> DataConverter:
    return pydantic_data_converter


async def connect(settings: Settings, **options: Any) -> Client:
    """The configured server, or else the home's embedded one if it is up."""
    config: dict[str, Any] = {**ClientConfig.load_client_connect_config()}
    if not config.get("target_host"):
        server = await asyncio.to_thread(embedded.running, settings.home)
        if server is None:
            raise Outage(
                "no_server", "No Temporal server is running; run `outlast dev`, or set TEMPORAL_ADDRESS"
            )
        config["target_host"] = server.address
    try:
        connecting = Client.connect(**config, data_converter=data_converter(settings), **options)
        return await asyncio.wait_for(connecting, RPC_TIMEOUT.total_seconds())
    except (RuntimeError, TimeoutError, ValueError) as error:
        refused = "Connection refused" in str(error)
        cause = "connection refused" if refused else preview(str(error), 200) or "no answer"
        address = config["target_host"]
        message = f"Temporal at {address} cannot be reached ({cause}); start it, or check TEMPORAL_ADDRESS"
        raise Outage("no_server", message) from None


@contextmanager
def explained() -> Iterator[None]:
    """Turns Temporal's errors into ours."""
    try:
        yield
    except RPCError as error:
        said = preview(error.message, 300)
        if error.status in (RPCStatusCode.UNAUTHENTICATED, RPCStatusCode.PERMISSION_DENIED):
            raise OutlastError(
                "temporal_refused", f"Temporal refused: {said}; check TEMPORAL_API_KEY"
            ) from None
        if _names_missing_namespace(error):
            raise OutlastError("no_namespace", f"{said} Create it, or check TEMPORAL_NAMESPACE") from None
        if error.status in (RPCStatusCode.INVALID_ARGUMENT, RPCStatusCode.NOT_FOUND):
            raise OutlastError("temporal_refused", f"Temporal refused: {said}") from None
        raise Outage("no_server", f"Temporal cannot be reached: {said}") from None


def is_gone(error: RPCError) -> bool:
    """Whether the workflow is unknown, or has closed."""
    return error.status == RPCStatusCode.NOT_FOUND and not _names_missing_namespace(error)


async def describe(client: Client, workflow_id: str) -> WorkflowExecutionDescription | None:
    with explained():
        try:
            return await client.get_workflow_handle(workflow_id).describe(rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            if is_gone(error):
                return None
            raise


def is_open(execution: WorkflowExecution | None) -> bool:
    opened = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)
    return execution is not None and execution.status in opened


async def published_status(execution: WorkflowExecution) -> Status:
    """What the workflow last wrote to its memo. Its step and usage are as of then."""
    memo = await execution.memo_value(STATUS_MEMO, None)
    return Status.model_validate(memo) if memo else Status(id=execution.id, state="running")


async def open_status(client: Client, task: str) -> Status | None:
    description = await describe(client, task)
    return await published_status(description) if description and is_open(description) else None


async def count_workers(client: Client, task_queue: str) -> int:
    """Those that have polled lately. One that was just killed still counts."""
    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=task_queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY,
    )
    with explained():
        pollers = (await client.workflow_service.describe_task_queue(request, retry=True)).pollers
    return sum(time.time() - poller.last_access_time.seconds < LONG_POLL_S for poller in pollers)


async def has_search_attributes(client: Client) -> bool:
    query = f"WorkflowType='{TASK_WORKFLOW}' AND {STATE_ATTRIBUTE}='' AND {AGENT_ATTRIBUTE}=''"
    try:
        await client.count_workflows(query, rpc_timeout=RPC_TIMEOUT)
    except RPCError:
        return False
    return True


async def register_search_attributes(client: Client) -> bool:
    """Whether they can be used. Some namespaces, such as Temporal Cloud's, let only an admin add them."""
    if await has_search_attributes(client):
        return True
    for name in (AGENT_ATTRIBUTE, STATE_ATTRIBUTE):
        request = AddSearchAttributesRequest(
            namespace=client.namespace, search_attributes={name: IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD}
        )
        with suppress(RPCError):
            await client.operator_service.add_search_attributes(request, timeout=RPC_TIMEOUT)
    return await has_search_attributes(client)


def _names_missing_namespace(error: RPCError) -> bool:
    return any("NamespaceNotFound" in detail.type_url for detail in error.grpc_status.details)
