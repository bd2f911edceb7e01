"""Sending a decision, and learning which one won."""

import asyncio
import secrets
from contextlib import suppress
from typing import Any

from temporalio import client as temporalio

from outlast.client import stored
from outlast.client.inputs import By, actor, checked, name_of
from outlast.client.reader import TaskReader
from outlast.client.steering import record
from outlast.core.contracts import Decided, Decision, Failure, Verdict
from outlast.core.error_kinds import BAD_EDIT, UNKNOWN_APPROVAL
from outlast.core.errors import OutlastError
from outlast.core.text import preview
from outlast.storage.checkpoints.actions import ActionKind
from outlast.temporal import rpc

ANSWER_TIMEOUT_S = 6
ANSWER_TIMEOUT_WITHOUT_WORKER_S = 1
POLL_S = 0.05


class Decider(TaskReader):
    async def approve(
        self,
        task: str,
        approval: str,
        *,
        by: By = None,
        reason: str | None = None,
        arguments: dict[str, Any] | None = None,
    ) -> Decided | None:
        """See `decide`."""
        decision = checked(Decision, approval=approval, approved=True, reason=reason, arguments=arguments)
        return await self.decide(task, decision, by=by)

    async def reject(
        self, task: str, approval: str, *, by: By = None, reason: str | None = None
    ) -> Decided | None:
        """See `decide`."""
        decision = checked(Decision, approval=approval, approved=False, reason=reason)
        return await self.decide(task, decision, by=by)

    async def decide(self, task: str, decision: Decision, *, by: By = None) -> Decided | None:
        """Returns the decision that won, which is an earlier one if there was one.

        Returns None if no worker has answered yet. The decision then waits in Temporal, in order.
        """
        task_store, client = self._task_store(task), await self.temporal()
        by, id = by or decision.by, decision.id or secrets.token_hex(8)
        decision = decision.model_copy(update={"id": id, "by": name_of(by) and actor(by).name})
        description = await self._describe(task)
        root = await _root_of(client, description, decision.approval) if description else None
        sent, decided = False, None
        if root and rpc.is_open(root):
            handle = client.get_workflow_handle(root.id)
            has_worker = await self.has_worker(root.task_queue)
            # A run that replaces an older release's lists its approvals only once it has begun.
            is_beginning = has_worker and not (await rpc.published_status(root)).agent
            if sent := is_beginning or await _is_listed(root, decision.approval):
                kind: ActionKind = "approve" if decision.approved else "reject"
                await record(
                    self._task_store(root.id),
                    kind,
                    by,
                    f"decide/{decision.approval}/{id}",
                    approval=decision.approval,
                )
                await _send(client, root.id, decision)
            verdict = await _verdict(handle, decision, has_worker)
            if verdict.refusal and verdict.refusal.kind == BAD_EDIT:
                raise OutlastError(BAD_EDIT, verdict.refusal.message)
            decided, sent = verdict.decided, sent and not verdict.refusal
        decided = decided or await asyncio.to_thread(stored.find_decision, task_store, decision.approval)
        if decided is None and not (sent and rpc.is_open(await self._describe(task))):
            raise OutlastError(
                UNKNOWN_APPROVAL, f"Task {task} has no open approval {preview(decision.approval)!r}"
            )
        return decided

    async def verdict(self, task: str, approval: str, decision_id: str = "") -> Verdict:
        """The decision that won, or why there is none: the approval closed, or that decision was refused.

        The verdict is empty while the approval is open, and while no worker answers.
        """
        task_store, description = self._task_store(task), await self._describe(task)
        if decided := await asyncio.to_thread(stored.find_decision, task_store, approval):
            return Verdict(decided=decided)
        if not (description and rpc.is_open(description)):
            return Verdict(refusal=Failure(kind=UNKNOWN_APPROVAL, message="Its task has ended"))
        root = (await rpc.published_status(description)).root or task
        return await _ask((await self.temporal()).get_workflow_handle(root), approval, decision_id)


async def _is_listed(description: temporalio.WorkflowExecutionDescription | None, approval: str) -> bool:
    if not (description and rpc.is_open(description)):
        return False
    return any(listed.id == approval for listed in (await rpc.published_status(description)).approvals)


async def _root_of(
    client: temporalio.Client, description: temporalio.WorkflowExecutionDescription, approval: str
) -> temporalio.WorkflowExecutionDescription | None:
    """The task that takes this one's decisions. A sub-agent's approval takes a moment to get there."""
    root = (await rpc.published_status(description)).root
    if not (root and rpc.is_open(description)):
        return description
    for _ in range(round(ANSWER_TIMEOUT_S / POLL_S) if await _is_listed(description, approval) else 0):
        if await _is_listed(await rpc.describe(client, root), approval):
            break
        await asyncio.sleep(POLL_S)
    return await rpc.describe(client, root)


async def _send(client: temporalio.Client, task: str, decision: Decision) -> None:
    """Send the decision as a signal, which needs no worker."""
    body = decision.model_dump(mode="json", exclude_none=True)
    with rpc.explained(client):
        try:
            await client.get_workflow_handle(task).signal("decide", body, rpc_timeout=rpc.RPC_TIMEOUT)
        except temporalio.RPCError as error:
            if not rpc.is_gone(error):  # If the workflow is gone, an earlier decision has let the task end.
                raise


async def _verdict(
    handle: temporalio.WorkflowHandle[Any, Any], decision: Decision, has_worker: bool
) -> Verdict:
    """Poll for the verdict. It is empty if no worker answers in time, or an edit is still being checked."""
    timeout_s = ANSWER_TIMEOUT_S if has_worker else ANSWER_TIMEOUT_WITHOUT_WORKER_S
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while (found := await _ask(handle, decision.approval, decision.id or "", timeout_s)) == Verdict():
                await asyncio.sleep(POLL_S)
            return found
    return Verdict()


async def _ask(
    handle: temporalio.WorkflowHandle[Any, Any], approval: str, decision_id: str, timeout_s: float = 2
) -> Verdict:
    """Query the workflow for what became of a decision. The verdict is empty if the query fails."""
    with suppress(TimeoutError, temporalio.RPCError, temporalio.WorkflowQueryFailedError):
        async with asyncio.timeout(timeout_s):
            return Verdict.model_validate(await handle.query("decision", args=[approval, decision_id]))
    return Verdict()
