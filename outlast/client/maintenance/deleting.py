"""Removing one ended task with its sub-agents and attempts, from the store, Temporal and this machine."""

import asyncio
import json

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import Client as Temporal
from temporalio.service import RPCError

from outlast.client import stored
from outlast.client.apply import ApplyHistory
from outlast.client.maintenance.collecting import Folder, GcReport, dependants, is_due, read_folder, remove
from outlast.client.reader import TaskReader
from outlast.core.contracts import TASK_WORKFLOW
from outlast.core.errors import OutlastError
from outlast.sandboxes.providers.host.kept_trees import KeptTrees
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.uses import Uses
from outlast.storage.stores import identify
from outlast.storage.stores.base import Store
from outlast.storage.stores.keys import task_prefix
from outlast.temporal import rpc

STILL_NEEDED = "still_needed"


async def delete(client: TaskReader, task: str) -> GcReport:
    """Delete the task and its descendants. After a crash, a second call does what is left."""
    store, server = client.store, await client.temporal()
    await asyncio.to_thread(identify, store)  # A newer format may hold references that we cannot see.
    family = await asyncio.to_thread(_family, store, task)
    if not family:
        status = await client.status(task)  # This raises for an unknown task.
        raise _not_ended(task) if not status.ended else stored.wrong_store(TaskStore(store, task))
    for folder in family:
        if not folder.sealed and not await is_due(server, folder, None):
            raise _not_ended(folder.task)
    await asyncio.to_thread(_refuse_if_needed, store, family)

    # Once a task is sealed, nobody can resume it. The store's list of its children is deleted last.
    for folder in family:
        if not await asyncio.to_thread(Uses(store, folder.prefix).seal, folder.task, folder.uses):
            message = f"Task {folder.task} was resumed, forked or copied just now; try again later"
            raise OutlastError(STILL_NEEDED, message)
    for folder in family:
        await _delete_workflows(server, folder.task)
    client.index.forget(folder.task for folder in family)
    kept_trees = KeptTrees(client.settings.home, client.settings.max_kept_bytes)
    await asyncio.to_thread(kept_trees.forget, {folder.task for folder in family})
    report = await asyncio.to_thread(remove, store, family, False)
    await asyncio.to_thread(ApplyHistory(client.settings.home).forget, store, report.tasks)
    return report


def _family(store: Store, task: str) -> list[Folder]:
    """The task, and after it all its descendants. Empty if the store has never had it."""
    folder = read_folder(store, task_prefix(task))
    if not folder.task:
        return []
    folder.dependants = dependants(store, folder.uses.values())
    family = [folder]
    for other in {use.of for use in folder.uses.values() if use.kind == "fork"}:
        request = TaskStore(store, other).request()
        if request and request.parent == task:
            family += _family(store, other)
    return family


def _refuse_if_needed(store: Store, family: list[Folder]) -> None:
    own, root = {folder.prefix for folder in family}, family[0]
    needs = {
        f"{use.of} {'was forked from it' if use.kind == 'fork' else 'has yet to copy its files'}"
        for folder in family
        for use in folder.uses.values()
        if use.kind in ("fork", "copy") and task_prefix(use.of) in folder.dependants - own
    }
    if root.kept_with and (request := TaskStore(store, root.task).request()):
        needs.add(f"its parent {request.parent} has yet to take in its work")
    if needs:
        message = f"Task {root.task} is still needed: {'; '.join(sorted(needs))}. Delete those first"
        raise OutlastError(STILL_NEEDED, message)


def _not_ended(task: str) -> OutlastError:
    return OutlastError("still_running", f"Task {task} has not ended; `outlast cancel` ends it")


async def _delete_workflows(server: Temporal, task: str) -> None:
    """Every run of the task, of its handoffs and of its webhooks. Temporal removes them within moments."""
    exactly, below = (json.dumps(text, ensure_ascii=False) for text in (task, f"{task}:"))
    query = (
        f"(WorkflowType='{TASK_WORKFLOW}' AND WorkflowId={exactly}) OR "
        f"(WorkflowType IN ('AgentHandoff', 'AgentWebhook') AND WorkflowId STARTS_WITH {below})"
    )
    with rpc.explained(server):
        runs = {
            (run.id, run.run_id)
            async for run in server.list_workflows(query, rpc_timeout=rpc.RPC_TIMEOUT)
            # A handoff's id begins with its task's, but so may the id of another task's handoff.
            if run.id == task or run.parent_id == task or run.id.rsplit(":", 2)[0] == task
        }
        for id, run_id in (*runs, (task, "")):  # The listing may not show the last run yet.
            execution = WorkflowExecution(workflow_id=id, run_id=run_id)
            request = DeleteWorkflowExecutionRequest(namespace=server.namespace, workflow_execution=execution)
            try:
                await server.workflow_service.delete_workflow_execution(request, timeout=rpc.RPC_TIMEOUT)
            except RPCError as error:
                if not rpc.is_gone(error):
                    raise
