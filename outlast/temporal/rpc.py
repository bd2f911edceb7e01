"""Reaching Temporal, and reading a task from it without waking its workflow."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.client import Client, WorkflowExecution, WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError, RPCStatusCode

from outlast.core.contracts import AGENT_ATTRIBUTE, STATE_ATTRIBUTE, STATUS_MEMO, TASK_WORKFLOW, Status
from outlast.core.errors import Outage, OutlastError
from outlast.core.settings import Settings
from outlast.core.text import preview
from outlast.temporal import converter, embedded

RPC_TIMEOUT = timedelta(seconds=10)

_found_namespaces: set[str] = set()
"""The namespaces in which this process has had a request answered."""


def is_configured() -> bool:
    """Whether Temporal's own variables or configuration file name a server."""
    return bool(ClientConfig.load_client_connect_config().get("target_host"))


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
    data_converter = converter.configured(settings)
    try:
        # In Python 3.11, `wait_for` would drop a cancel that comes just as the connection is made.
        async with asyncio.timeout(RPC_TIMEOUT.total_seconds()):
            return await Client.connect(**config, data_converter=data_converter, **options)
    except (RuntimeError, TimeoutError, ValueError) as error:
        refused = "Connection refused" in str(error)
        cause = "connection refused" if refused else preview(str(error), 200) or "no answer"
        address = config["target_host"]
        message = f"Temporal at {address} cannot be reached ({cause}); start it, or check TEMPORAL_ADDRESS"
        raise Outage("no_server", message) from None


@contextmanager
def explained(client: Client) -> Iterator[None]:
    """Turn the errors of this client's requests into ours."""
    try:
        yield
        _found_namespaces.add(client.namespace)
    except RPCError as error:
        said = preview(error.message, 300)
        if error.status in (RPCStatusCode.UNAUTHENTICATED, RPCStatusCode.PERMISSION_DENIED):
            raise OutlastError(
                "temporal_refused", f"Temporal refused: {said}; check TEMPORAL_API_KEY"
            ) from None
        if _names_missing_namespace(error):
            # Temporal gives the same answer when its database is slow, as it often is after a restart.
            kind = Outage if client.namespace in _found_namespaces else OutlastError
            raise kind("no_namespace", f"{said} Create it, or check TEMPORAL_NAMESPACE") from None
        if error.status in (RPCStatusCode.INVALID_ARGUMENT, RPCStatusCode.NOT_FOUND):
            raise OutlastError("temporal_refused", f"Temporal refused: {said}") from None
        raise Outage("no_server", f"Temporal cannot be reached: {said}") from None


def is_gone(error: RPCError) -> bool:
    """Whether the workflow is unknown, or has closed."""
    return error.status == RPCStatusCode.NOT_FOUND and not _names_missing_namespace(error)


async def describe(client: Client, workflow_id: str) -> WorkflowExecutionDescription | None:
    with explained(client):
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
    try:
        memo = await execution.memo_value(STATUS_MEMO, None)
    except Exception as error:  # A payload codec may raise anything.
        raise undecodable(execution.id, error) from None
    return Status.model_validate(memo) if memo else Status(id=execution.id, state="running")


def undecodable(task: str, cause: object) -> OutlastError:
    message = (
        f"Task {task} cannot be decoded ({preview(str(cause))}); set OUTLAST_CODEC to its workers' codec"
    )
    return OutlastError("bad_codec", message)


async def open_status(client: Client, task: str) -> Status | None:
    description = await describe(client, task)
    return await published_status(description) if description and is_open(description) else None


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
