"""What open tasks wait for a person to decide or answer.

A task shows its sub-agents' approvals and questions too. Each is listed once, under the task that asks.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence

from outlast.client import stored
from outlast.client.listing.rows import Row
from outlast.client.types import OpenApproval, OpenQuestion, TaskSummary
from outlast.core.contracts import Child, Status
from outlast.core.errors import Error
from outlast.core.text import preview
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.stores.base import Store

logger = logging.getLogger(__name__)


def approvals(rows: Sequence[Row], labels: Mapping[str, str] | None = None) -> list[OpenApproval]:
    """The open approvals, oldest first. Long arguments are cut short, as Temporal has them."""
    found: dict[tuple[str, str], OpenApproval] = {}
    for listed, status in _showing(rows, labels):
        for approval in status.approvals:
            task = approval.task or listed.id
            about = {"task": task, **_about(task, listed, status)}
            found.setdefault((task, approval.id), OpenApproval(**dict(approval) | about))
    return sorted(found.values(), key=lambda approval: approval.opened_at.timestamp())


def questions(rows: Sequence[Row], labels: Mapping[str, str] | None = None) -> list[OpenQuestion]:
    found: dict[tuple[str, str], OpenQuestion] = {}
    for listed, status in _showing(rows, labels):
        if question := status.question:
            asker = _asker(question.task, listed, status)
            about = {"agent": asker and asker.agent, **_about(question.task, listed, status)}
            found.setdefault((question.task, question.id), OpenQuestion(**dict(question) | about))
    return list(found.values())


def with_arguments(store: Store, approvals: Iterable[OpenApproval]) -> list[OpenApproval]:
    """The approvals with their whole arguments, which are read from the store. Blocking."""
    return [_whole(store, approval) for approval in approvals]


def with_texts(store: Store, questions: Iterable[OpenQuestion]) -> list[OpenQuestion]:
    """The questions with their whole texts, which are read from the store. Blocking."""
    return [_whole_question(store, question) for question in questions]


def _showing(rows: Sequence[Row], labels: Mapping[str, str] | None) -> Iterator[tuple[TaskSummary, Status]]:
    """The tasks that wait for a person. Sub-agents come first, since their own rows have the most detail."""
    waiting = (row for row in rows if row.status and (row.status.approvals or row.status.question))
    for row in sorted(waiting, key=lambda row: (row.summary.parent is None, row.summary.started_at)):
        if row.status and row.summary.has(labels):
            yield row.summary, row.status


def _asker(task: str, listed: TaskSummary, status: Status) -> TaskSummary | Child | None:
    """The task that asks: the listed one or a child. None for a grandchild, which the status lacks."""
    return listed if task == listed.id else next((each for each in status.children if each.id == task), None)


def _about(task: str, listed: TaskSummary, status: Status) -> dict[str, object]:
    asker = _asker(task, listed, status)
    return {
        "title": asker.title if asker else "",
        "root": status.root or (None if task == listed.id else listed.id),
        "paused": status.state == "paused",
    }


def _whole(store: Store, approval: OpenApproval) -> OpenApproval:
    """The approval with its whole arguments.

    If those cannot be read, it stays `truncated` and is still listed.
    """
    task_store = TaskStore(store, approval.task)
    try:
        whole, title = stored.whole(task_store, approval), approval.title or _title(task_store)
    except (Error, LookupError, ValueError, StopIteration) as error:
        logger.warning("The arguments of an approval of task %r cannot be read: %s", approval.task, error)
        return approval
    return approval.model_copy(update=dict(whole) | {"title": title})


def _whole_question(store: Store, question: OpenQuestion) -> OpenQuestion:
    task_store = TaskStore(store, question.task)
    try:
        return question.model_copy(
            update={
                "text": stored.whole_text(store, question),
                "title": question.title or _title(task_store),
                "agent": question.agent or stored.agent_of(task_store),
            }
        )
    except Error as error:
        logger.warning("A question of task %r cannot be read in full: %s", question.task, error)
        return question


def _title(task_store: TaskStore) -> str:
    request = task_store.request()
    return preview(request.prompt, 200) if request else ""
