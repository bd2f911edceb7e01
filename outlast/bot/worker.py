"""The Temporal workers that serve an app's bots, one for each repository."""

import asyncio
import logging
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.client import Client as Temporal
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import (
    ActivityInboundInterceptor,
    ExecuteActivityInput,
    Interceptor,
    UnsandboxedWorkflowRunner,
    Worker,
)

from outlast.agents.pull_requests import PullRequests
from outlast.bot.issue import IssueActivities
from outlast.bot.protocol import Cursor
from outlast.bot.repository import Repository
from outlast.bot.watcher import Watcher
from outlast.bot.workflows import IssueWorkflow, RepositoryWorkflow
from outlast.client import Client
from outlast.core.errors import Error, Outage
from outlast.core.protocol import WORKFLOW_TASK_TIMEOUT
from outlast.temporal import rpc

logger = logging.getLogger("outlast.bot")

WORKFLOWS = [RepositoryWorkflow, IssueWorkflow]


async def workers_for(bots: list[PullRequests], client: Client, inherited: dict[str, Any]) -> list[Worker]:
    """Also starts each repository's workflow, unless it runs. `inherited` has options of a `Worker`."""
    repositories, temporal = [Repository(bot, client) for bot in bots], await client.temporal()
    for repository in (each for each in repositories if each.bot.agent):
        bot = repository.bot
        with rpc.explained(temporal):
            await temporal.start_workflow(
                RepositoryWorkflow.run,
                Cursor(poll_s=bot.poll_s, heartbeat_s=client.settings.heartbeat_timeout_s),
                id=repository.queue,
                task_queue=repository.queue,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                task_timeout=WORKFLOW_TASK_TIMEOUT,
                rpc_timeout=rpc.RPC_TIMEOUT,
            )
        logger.info("Watching %s for the label %s", bot.name, bot.label)
    return [_worker(temporal, repository, inherited) for repository in repositories]


def _worker(temporal: Temporal, repository: Repository, inherited: dict[str, Any]) -> Worker:
    issue = IssueActivities(repository)
    options: dict[str, Any] = inherited | {
        "interceptors": [*inherited.get("interceptors", ()), _Interceptor(repository)],
        "workflow_runner": UnsandboxedWorkflowRunner(),
        "graceful_shutdown_timeout": timedelta(0),  # Each activity may be cut off and run again.
    }
    return Worker(
        temporal,
        task_queue=repository.queue,
        workflows=WORKFLOWS,
        activities=[
            Watcher(repository).poll,
            *(issue.load_progress, issue.save_progress, issue.read_thread, issue.check_daily_limits),
            *(issue.read_task, issue.start_task, issue.tell_task, issue.stop_task),
            *(issue.push_task, issue.push_branch, issue.report, issue.comment),
        ],
        **options,
    )


class _Interceptor(Interceptor):
    def __init__(self, repository: Repository) -> None:
        self._repository = repository

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _AroundActivity(next, self._repository)


class _AroundActivity(ActivityInboundInterceptor):
    """Sends the heartbeats, holds a connection to the forge, and tells Temporal which errors to retry."""

    def __init__(self, next: ActivityInboundInterceptor, repository: Repository) -> None:
        super().__init__(next)
        self._repository = repository

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        heartbeats = asyncio.create_task(self._send_heartbeats())
        try:
            async with self._repository.forge.api.connection:
                return await super().execute_activity(input)
        except Error as error:
            logger.warning("%s of %s: %s", activity.info().activity_type, activity.info().workflow_id, error)
            retry_after = error.retry_after if isinstance(error, Outage) else None
            raise ApplicationError(
                error.message,
                type=error.kind,
                non_retryable=not isinstance(error, Outage),
                next_retry_delay=timedelta(seconds=retry_after) if retry_after else None,
                category=ApplicationErrorCategory.BENIGN,  # Or Temporal would log a traceback too.
            ) from None
        finally:
            heartbeats.cancel()

    async def _send_heartbeats(self) -> None:
        timeout = activity.info().heartbeat_timeout or timedelta(seconds=30)
        while True:
            await asyncio.sleep(timeout.total_seconds() / 6)
            activity.heartbeat()
