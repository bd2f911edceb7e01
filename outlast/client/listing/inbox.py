"""What open tasks wait for a person to decide or answer."""

import logging
from collections.abc import Iterable

from outlast.client import stored
from outlast.client.listing.rows import Row
from outlast.client.types import OpenApproval, OpenQuestion
from outlast.core.errors import Outage, OutlastError
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.stores.base import Store

logger = logging.getLogger(__name__)


def approvals(rows: Iterable[Row]) -> list[OpenApproval]:
    """Oldest first, with long arguments cut short, as Temporal has them."""
    found = [
        OpenApproval(**dict(approval) | {"task": row.summary.id, "title": row.summary.title})
        for row in rows
        if row.status
        for approval in row.status.approvals
    ]
    return sorted(found, key=lambda approval: approval.opened_at.timestamp())


def with_arguments(store: Store, approvals: Iterable[OpenApproval]) -> list[OpenApproval]:
    """The same, with whole arguments from the store. Blocking."""
    return [_whole(store, approval) for approval in approvals]


def questions(rows: Iterable[Row]) -> list[OpenQuestion]:
    return [
        OpenQuestion(task=row.summary.id, title=row.summary.title, agent=row.summary.agent, is_optional=True)
        for row in sorted(rows, key=lambda row: row.summary.started_at)
        if row.summary.question
    ]


def _whole(store: Store, approval: OpenApproval) -> OpenApproval:
    """One task's fault must not empty the inbox of all. Its approval stays `truncated`, which says so."""
    try:
        whole = stored.whole(TaskStore(store, approval.task), approval)
    except (Outage, OutlastError, LookupError, ValueError, StopIteration) as error:
        logger.warning("The arguments of an approval of task %r cannot be read: %s", approval.task, error)
        return approval
    return approval.model_copy(update={"arguments": whole.arguments, "truncated": whole.truncated})
