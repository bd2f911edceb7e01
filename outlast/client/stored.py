"""A task as the store alone tells it, which needs neither a worker nor Temporal. Blocking."""

from collections.abc import Iterator
from contextlib import suppress

from outlast.agents.code_blocks import code_blocks
from outlast.agents.registry import parse_arguments
from outlast.client.changes import has_work
from outlast.client.log import LogEntry
from outlast.core.contracts import Approval, Decided, Question
from outlast.core.conversation import Message, Reply, UserMessage
from outlast.core.error_kinds import UNKNOWN_TASK, WRONG_STORE
from outlast.core.errors import OutlastError
from outlast.core.queues import project_of_queue
from outlast.core.text import clip, preview
from outlast.engine.reviews import with_whole_review
from outlast.storage.checkpoints.actions import Action, ActionLog
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.message_log import MessageLog
from outlast.storage.checkpoints.records import StoredMessage
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.views import MAX_QUESTION_CHARACTERS, input_question
from outlast.storage.snapshots import Snapshots
from outlast.storage.stores.base import Store


def unknown_task(task: str) -> OutlastError:
    return OutlastError(UNKNOWN_TASK, f"There is no task {preview(task)!r}; `outlast list` shows the tasks")


def wrong_store(task_store: TaskStore) -> OutlastError:
    message = f"{task_store.store.url} lacks task {task_store.task}; check OUTLAST_STORE"
    return OutlastError(WRONG_STORE, message)


def has_begun(task_store: TaskStore) -> bool:
    return task_store.latest() is not None


def agent_of(task_store: TaskStore) -> str | None:
    """The agent at work, or the one that the request names."""
    if latest := task_store.latest():
        return latest.state.agent
    request = task_store.request()
    return request.agent if request else None


def project_of(task_store: TaskStore) -> str | None:
    if latest := task_store.latest():
        return latest.state.project
    request = task_store.request()
    return project_of_queue(request.task_queue or "") if request else None


def last_step(task_store: TaskStore) -> int | None:
    """The number of the task's last step. None if it has no checkpoint yet."""
    if latest := task_store.latest():
        return latest.step
    if not (request := task_store.request()):
        raise unknown_task(task_store.task)
    return request.forked_from.step if request.forked_from else None


def checkpoint_at(task_store: TaskStore, step: int | None) -> Checkpoint:
    """The checkpoint of `step`, or by default the last one."""
    last = last_step(task_store)
    if last is None:
        raise OutlastError(
            "no_checkpoint", f"Task {task_store.task} has no checkpoint yet; see `outlast status`"
        )
    if step is not None and not 0 <= step <= last:
        raise OutlastError(
            "unknown_step", f"Task {task_store.task} has steps 0 to {last}, and no step {step}"
        )
    return task_store.at(last if step is None else step)


def log(task_store: TaskStore, snapshots: Snapshots, first: int, last: int | None) -> Iterator[LogEntry]:
    if (end := last_step(task_store)) is None:
        return
    actions, entry_of = _actions_by_step(task_store, end), EntryMaker(task_store, snapshots)
    for checkpoint in task_store.between(max(first, 0), end if last is None else min(last, end)):
        entry = entry_of(checkpoint)
        entry.actions = actions.get(entry.step, [])
        yield entry


def _actions_by_step(task_store: TaskStore, end: int) -> dict[int, list[Action]]:
    """A fork's log also has the actions that led to the steps that it shares with its origin."""
    request, own_first, actions = task_store.request(), 0, dict[int, list[Action]]()
    if request and (origin := request.forked_from):
        earlier = _actions_by_step(TaskStore(task_store.store, origin.task), origin.step)
        actions = {step: each for step, each in earlier.items() if step < max(origin.step, 1)}
        own_first = min(origin.step + 1, end)
    for action in ActionLog(task_store).all():
        actions.setdefault(own_first if action.after is None else action.after, []).append(action)
    return actions


class EntryMaker:
    """Makes the log entry of a checkpoint. It keeps the last one, with which it compares the next."""

    def __init__(self, task_store: TaskStore, snapshots: Snapshots) -> None:
        self._task_store, self._snapshots = task_store, snapshots
        self._last: Checkpoint | None = None

    def __call__(self, checkpoint: Checkpoint) -> LogEntry:
        before, self._last = self._last, checkpoint
        if not (before and before.step == checkpoint.step - 1):
            before = self._task_store.at(checkpoint.step - 1) if checkpoint.step else checkpoint
        entry = _entry(checkpoint)
        self._snapshots.load_embedded(checkpoint.workspace, checkpoint.layers)
        entry.files_changed = has_work(self._snapshots, before.workspace, checkpoint.workspace)
        if checkpoint.kind == "tool" and (new := {*checkpoint.state.answers} - {*before.state.answers}):
            answer = MessageLog(TaskStore(self._task_store.store, checkpoint.task)).get(min(new))
            entry.answered_by = answer.by if answer else None
        return entry


def _entry(checkpoint: Checkpoint) -> LogEntry:
    messages: list[Message] = [
        message.model_copy(update={"items": (), "origin": "", "prefix": ""})
        if isinstance(message, Reply)
        else message
        for message in checkpoint.messages
        if checkpoint.kind != "compaction"
        or (isinstance(message, UserMessage) and message.source == "summary")
    ]
    return LogEntry(
        step=checkpoint.step,
        kind=checkpoint.kind,
        agent=checkpoint.agent,
        summary=checkpoint.summary,
        at=checkpoint.at,
        messages=messages,
        call=checkpoint.call,
        model=checkpoint.model,
        usage=checkpoint.spent,
        workspace=checkpoint.workspace.id,
    )


def whole(task_store: TaskStore, approval: Approval) -> Approval:
    """The approval with all of its arguments, from the reply that made the call."""
    if not approval.truncated:
        return approval
    task_store = TaskStore(task_store.store, approval.task or task_store.task)
    if approval.review:
        return with_whole_review(task_store, approval)
    step, index = map(int, approval.call.split("."))
    reply = next(message for message in task_store.at(step).messages if isinstance(message, Reply))
    if reply.calls:
        arguments = parse_arguments(reply.calls[index].arguments)
    else:
        arguments = {"command": code_blocks(reply.text)[index].command}
    return approval.model_copy(update={"arguments": arguments, "truncated": False})


def whole_text(store: Store, question: Question) -> str:
    """The question's whole text, from the store. Temporal has only the start and the end of a long one."""
    if len(question.text) <= MAX_QUESTION_CHARACTERS:
        return question.text
    task_store = TaskStore(store, question.task)
    if (latest := task_store.latest()) is None:
        return question.text
    texts = [asked.text] if (asked := input_question(latest, whole=True)) else []
    for message in task_store.at(latest.state.reply_step).messages:
        for call in message.calls if isinstance(message, Reply) else ():
            with suppress(ValueError):
                texts += (each for each in parse_arguments(call.arguments).values() if isinstance(each, str))
    # A text in which a secret was masked matches none of these, and so stays as it is.
    return next(
        (text for text in texts if clip(text, MAX_QUESTION_CHARACTERS) == question.text), question.text
    )


def find_decision(task_store: TaskStore, approval: str) -> Decided | None:
    """The stored decision on an approval. It is stored with the root task, once its call's step runs."""
    request = task_store.request()
    root = TaskStore(task_store.store, request.root) if request and request.root else task_store
    return root.decision(approval)


def unread_messages(task_store: TaskStore) -> list[StoredMessage]:
    """The messages that have been accepted, and that the agent has yet to read."""
    latest = task_store.latest()
    read, answers = (latest.state.messages_read, latest.state.answers) if latest else (0, ())
    return [message for number, message in MessageLog(task_store).after(read) if number not in answers]
