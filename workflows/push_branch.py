"""Pushing a task's work from a workflow of your own."""

from datetime import timedelta

from temporalio import workflow

from outlast.core.contracts import WorkspaceRef
from outlast.core.queues import bot_queue


async def push_branch(
    workspace: WorkspaceRef,
    repository: str,
    branch: str,
    *,
    after: str | None = None,
    task_queue: str | None = None,
) -> str | None:
    """Push what a task changed in a repository, and return the branch's commit. None if it changed nothing.

    The push runs on a worker whose app has a `PullRequests` for `repository`. It is never forced, and never
    goes to the default branch. To add to an existing branch, give the commit that you left it at as `after`.
    """
    pushed: str | None = await workflow.execute_activity(
        "push_branch",
        {"workspace": workspace.model_dump(), "branch": branch, "after": after},
        task_queue=bot_queue(task_queue or workflow.info().task_queue, repository),
        start_to_close_timeout=timedelta(hours=2),
        heartbeat_timeout=timedelta(seconds=30),
        summary="push the task's branch",
    )
    return pushed
