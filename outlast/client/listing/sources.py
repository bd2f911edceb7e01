"""Where the index gets the tasks' workflows: from Temporal, or nowhere if the store has all there is."""

from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import datetime
from typing import Protocol

from temporalio.client import Client as Temporal
from temporalio.client import WorkflowExecution

from outlast.client.listing.rate_limit import RateLimit
from outlast.core.contracts import TASK_WORKFLOW
from outlast.temporal import rpc

CALLS_A_SECOND = 5
"""Half of what a server allows a namespace by default, which leaves room for Temporal's UI."""


class ListingSource(Protocol):
    def open(self) -> AsyncIterator[WorkflowExecution]: ...

    def ended(self, after: datetime | None) -> AsyncIterator[WorkflowExecution]: ...

    async def has(self, task: str) -> bool: ...


class TemporalSource:
    def __init__(self, temporal: Callable[[], Awaitable[Temporal]]) -> None:
        self._temporal = temporal
        self._rate = RateLimit(CALLS_A_SECOND)

    def open(self) -> AsyncIterator[WorkflowExecution]:
        return self._list("ExecutionStatus='Running'")

    def ended(self, after: datetime | None) -> AsyncIterator[WorkflowExecution]:
        lately = f" AND CloseTime>'{after.isoformat()}'" if after else ""
        return self._list(f"ExecutionStatus!='Running' AND ExecutionStatus!='ContinuedAsNew'{lately}")

    async def has(self, task: str) -> bool:
        return await rpc.describe(await self._temporal(), task) is not None

    async def _list(self, condition: str) -> AsyncIterator[WorkflowExecution]:
        query = f"WorkflowType='{TASK_WORKFLOW}' AND {condition}"
        temporal = await self._temporal()
        pages = temporal.list_workflows(query, rpc_timeout=rpc.RPC_TIMEOUT)
        while pages.current_page is None or pages.next_page_token:
            await self._rate.wait()
            with rpc.explained(temporal):
                await pages.fetch_next_page()
            for execution in pages.current_page or ():
                yield execution


class NoWorkflows:
    """Makes the index read every task from the store, as it reads those that Temporal has forgotten."""

    def open(self) -> AsyncIterator[WorkflowExecution]:
        return self.ended(None)

    async def ended(self, after: datetime | None) -> AsyncIterator[WorkflowExecution]:
        for execution in list[WorkflowExecution]():
            yield execution

    async def has(self, task: str) -> bool:
        return False
