"""Sending a decision, and learning which one stands."""

import asyncio
from contextlib import suppress
from typing import Any

from temporalio import client as temporalio

from outlast.core.contracts import Decision, Verdict
from outlast.temporal import rpc

ANSWER_TIMEOUT_S = 6
ANSWER_TIMEOUT_WITHOUT_WORKER_S = 1
POLL_S = 0.05


async def is_listed(description: temporalio.WorkflowExecutionDescription | None, approval: str) -> bool:
    if not (description and rpc.is_open(description)):
        return False
    return any(listed.id == approval for listed in (await rpc.published_status(description)).approvals)


async def root_of(
    client: temporalio.Client, description: temporalio.WorkflowExecutionDescription, approval: str
) -> temporalio.WorkflowExecutionDescription | None:
    """The task that takes this one's decisions. A sub-agent's approval takes a moment to get there."""
    root = (await rpc.published_status(description)).root
    if not (root and rpc.is_open(description)):
        return description
    for _ in range(round(ANSWER_TIMEOUT_S / POLL_S) if await is_listed(description, approval) else 0):
        if await is_listed(await rpc.describe(client, root), approval):
            break
        await asyncio.sleep(POLL_S)
    return await rpc.describe(client, root)


async def send(handle: temporalio.WorkflowHandle[Any, Any], decision: Decision) -> None:
    """As a signal, which needs no worker."""
    body = decision.model_dump(mode="json", exclude_none=True)
    with rpc.explained():
        try:
            await handle.signal("decide", body, rpc_timeout=rpc.RPC_TIMEOUT)
        except temporalio.RPCError as error:
            if not rpc.is_gone(error):  # If so, an earlier decision has let the task end.
                raise


async def verdict(
    handle: temporalio.WorkflowHandle[Any, Any], decision: Decision, has_worker: bool
) -> Verdict:
    """An empty one if no worker answers in time, or an edit is still being checked."""
    timeout_s = ANSWER_TIMEOUT_S if has_worker else ANSWER_TIMEOUT_WITHOUT_WORKER_S
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while (found := await ask(handle, decision.approval, decision.id or "", timeout_s)) == Verdict():
                await asyncio.sleep(POLL_S)
            return found
    return Verdict()


async def ask(
    handle: temporalio.WorkflowHandle[Any, Any], approval: str, decision_id: str, timeout_s: float = 2
) -> Verdict:
    """What the workflow says now."""
    with suppress(TimeoutError, temporalio.RPCError, temporalio.WorkflowQueryFailedError):
        async with asyncio.timeout(timeout_s):
            return Verdict.model_validate(await handle.query("decision", args=[approval, decision_id]))
    return Verdict()
