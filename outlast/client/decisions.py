"""Sending a decision, and learning which one stands."""

import asyncio
from contextlib import suppress
from typing import Any

from temporalio import client as temporalio
from temporalio.exceptions import ApplicationError

from outlast.core.contracts import Decided, Decision
from outlast.core.errors import OutlastError
from outlast.temporal import rpc

ANSWER_TIMEOUT_S = 6
ANSWER_TIMEOUT_WITHOUT_WORKER_S = 1


async def is_open(description: temporalio.WorkflowExecutionDescription, approval: str) -> bool:
    return any(listed.id == approval for listed in (await rpc.published_status(description)).approvals)


async def send(handle: temporalio.WorkflowHandle[Any, Any], decision: Decision) -> None:
    """As a signal, which needs no worker."""
    with rpc.explained():
        try:
            await handle.signal("decide", decision, rpc_timeout=rpc.RPC_TIMEOUT)
        except temporalio.RPCError as error:
            if not rpc.is_gone(error):  # If so, an earlier decision has let the task end.
                raise


async def ask(
    handle: temporalio.WorkflowHandle[Any, Any], decision: Decision, has_worker: bool
) -> Decided | None:
    """The decision that stands. None if no worker answers, or the workflow no longer knows."""
    timeout_s = ANSWER_TIMEOUT_S if has_worker else ANSWER_TIMEOUT_WITHOUT_WORKER_S
    with suppress(TimeoutError, temporalio.RPCError, temporalio.WorkflowUpdateRPCTimeoutOrCancelledError):
        try:
            asking = handle.execute_update("submit_decision", decision, result_type=Decided)
            decided: Decided = await asyncio.wait_for(asking, timeout_s)
            return decided
        except temporalio.WorkflowUpdateFailedError as error:
            if isinstance(error.cause, ApplicationError) and error.cause.type == "bad_edit":
                raise OutlastError("bad_edit", error.cause.message) from None
    return None
