"""One workflow watches a repository, and one follows each issue. Deterministic, with no I/O.

An issue's workflow is never told what happened. It is woken, reads the forge and its task, and does what is
missing. So a lost, late or doubled wake changes nothing, and every activity may run twice.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

with workflow.unsafe.imports_passed_through():
    from outlast.bot import texts
    from outlast.bot.issue import IssueActivities as Issue
    from outlast.bot.protocol import (
        BRANCH_MOVED,
        ISSUE_WORKFLOW,
        REPOSITORY_WORKFLOW,
        WAKE_SIGNAL,
        WATCH_MEMO,
        Comment,
        Cursor,
        Message,
        Note,
        Notice,
        Poll,
        Progress,
        Report,
        TaskNow,
        Thread,
        Wake,
        Watch,
    )
    from outlast.bot.watcher import Watcher
    from outlast.core.error_kinds import COLLECTED

A = TypeVar("A")
R = TypeVar("R")

RETRY_AFTER_ERROR = timedelta(hours=1)
"""The wait after an error that needs a person, such as a missing permission. A comment ends it at once."""
LEAST_PAUSE_S = 2
"""The least time between two polls, however many webhooks come."""
TASKS_EVERY = timedelta(seconds=3)
IDLE_POLLS = 3
"""Tasks are checked at `TASKS_EVERY`, without asking the forge, until all were idle for this many polls."""
MAX_HISTORY_EVENTS = 1000


@workflow.defn(name=REPOSITORY_WORKFLOW)
class RepositoryWorkflow:
    def __init__(self) -> None:
        self._commits: set[str] | None = None

    @workflow.signal(name=WAKE_SIGNAL)
    def wake(self, commit: str = "") -> None:
        self._commits = (self._commits or set()) | {commit}

    @workflow.run
    async def run(self, cursor: Cursor) -> None:
        due = workflow.now()
        while not _history_is_full():
            is_due, commits, self._commits = workflow.now() >= due, self._commits, None
            poll = Poll(cursor=cursor, asks_forge=is_due or commits is not None)
            poll.commits = None if is_due else sorted(commits or ())
            try:
                cursor = await _call(Watcher.poll, poll, cursor.heartbeat_s)
            except ActivityError as error:
                workflow.logger.warning("A poll failed: %s", _cause_of(error).message)
            if is_due:
                due = workflow.now() + timedelta(seconds=cursor.poll_s)
            elif commits:
                await workflow.sleep(min(LEAST_PAUSE_S, cursor.poll_s))
            rest = due - workflow.now()
            rest = min(rest, TASKS_EVERY) if cursor.idle_polls < IDLE_POLLS else rest
            if rest > timedelta(0):
                with suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._commits is not None, timeout=rest)
        workflow.continue_as_new(cursor)


@workflow.defn(name=ISSUE_WORKFLOW)
class IssueWorkflow:
    @workflow.init
    def __init__(self, progress: Progress) -> None:
        self._progress, self._is_woken = progress, True
        self._watch: Watch = workflow.memo_value(WATCH_MEMO, Watch(), type_hint=Watch)
        self._saved, self._last_note = progress.model_copy(deep=True), ""

    @workflow.signal(name=WAKE_SIGNAL)
    def wake(self, wake: Wake) -> None:
        self._is_woken = True
        self._publish(seen=self._watch.seen.model_copy(update=wake.model_dump(exclude_none=True)))

    @workflow.run
    async def run(self, progress: Progress) -> None:
        while True:
            self._is_woken, retry_after = False, None
            self._publish(is_busy=True, is_held=False)
            try:
                await self._recall()
                goes_on = await self._catch_up()
                await self._save()
                if not (goes_on or self._is_woken):
                    return
            except ActivityError as error:
                retry_after = await self._explain(error)
            self._publish(is_busy=False)
            with suppress(TimeoutError):
                await workflow.wait_condition(lambda: self._is_woken, timeout=retry_after)
            if _history_is_full():
                workflow.continue_as_new(self._progress, memo={WATCH_MEMO: self._watch})

    async def _recall(self) -> None:
        """An issue that was closed and opened again has a new workflow, which goes on from the last one."""
        if not self._progress.handled:
            self._saved = await self._do(Issue.load_progress, self._progress)
            self._progress = self._saved.model_copy(deep=True)

    async def _save(self) -> None:
        if self._progress != self._saved:
            await self._do(Issue.save_progress, self._progress)
            self._saved = self._progress.model_copy(deep=True)

    async def _catch_up(self) -> bool:
        """Does the next thing that is missing. False once the issue needs the bot no more."""
        progress = self._progress
        thread = await self._do(Issue.read_thread, progress)
        if thread.is_over:
            await self._do(Issue.stop_task, progress.number)
            if thread.farewell:
                await self._do(Issue.comment, Comment(on=progress.number, notice=thread.farewell))
            return False
        self._last_note = thread.notes[-1].id if thread.notes else self._last_note
        progress.pull, progress.handled = thread.pull, progress.handled | thread.handled
        if thread.tip != self._watch.tip:
            self._publish(tip=thread.tip, tip_since=workflow.now())

        if thread.request:
            await self._start(thread, thread.request)
            return True
        task = await self._do(Issue.read_task, progress.number)
        is_unreported = task.state == "completed" and task.report_id not in progress.handled
        if is_unreported and thread.tip in (None, progress.synced):
            await self._deliver_or_tell(task, thread)
        elif thread.notes or is_unreported:  # In the second case a person has pushed meanwhile.
            if await self._tell(task, thread, thread.notes) and thread.notes:
                progress.check_rounds = 0
        elif thread.failed_checks and task.state == "completed":
            if not thread.may_fix_checks:
                await self._post(texts.checks_still_fail(thread.tip, progress.check_rounds))
            elif await self._tell(task, thread, thread.failed_checks):
                progress.check_rounds += 1
        else:
            for notice in task.notices:
                await self._post(notice)
        return True

    async def _start(self, thread: Thread, request: Note) -> None:
        if await self._may_spend():
            first = Message(number=self._progress.number, notes=[request, *thread.notes])
            started = await self._do(Issue.start_task, first)
            self._mark_as_told(thread, thread.notes)
            await self._post(started)

    async def _tell(self, task: TaskNow, thread: Thread, notes: list[Note]) -> bool:
        """Continues the task with one message, which brings in people's commits if the task is idle."""
        if not await self._may_spend():
            return False
        progress = self._progress
        message = Message(number=progress.number, notes=notes)
        if task.is_idle and thread.tip not in (None, progress.synced):
            message.merge_from, message.merge_to = progress.synced, thread.tip
        await self._do(Issue.tell_task, message)
        progress.synced = message.merge_to or progress.synced
        self._mark_as_told(thread, notes)
        # Look again, since the task may wait for an approval that the thread has not been told of.
        self._is_woken |= not task.is_idle
        return True

    def _mark_as_told(self, thread: Thread, notes: list[Note]) -> None:
        self._progress.handled |= {note.id for note in notes}
        self._is_woken |= thread.has_more_notes

    async def _deliver_or_tell(self, task: TaskNow, thread: Thread) -> None:
        """Deliver the work. If that fails, new comments still go to the task, as they may fix the cause."""
        try:
            await self._deliver(task)
        except ActivityError as error:
            cause = _cause_of(error)
            if cause.type == BRANCH_MOVED or not thread.notes:
                raise
            await self._tell(task, thread, [texts.not_delivered(cause.message), *thread.notes])

    async def _deliver(self, task: TaskNow) -> None:
        """Pushes the branch, and reports in a new pull request or in a comment."""
        progress, before = self._progress, self._progress.synced
        pushed = await self._do(Issue.push_task, (progress.number, task.step, before))
        progress.synced = pushed.commit or before
        progress.has_unreported_push |= progress.synced != before
        report = Report(
            number=progress.number,
            id=task.report_id,
            step=task.step,
            pull=progress.pull,
            commit=progress.synced,
            is_new_commit=progress.has_unreported_push,
            left_out=pushed.left_out,
        )
        progress.pull, progress.has_unreported_push = await self._do(Issue.report, report), False
        progress.handled.add(task.report_id)
        self._is_woken = True  # Notes may be waiting, and the watcher needs the new commit.

    async def _may_spend(self) -> bool:
        if notice := await self._do(Issue.check_daily_limits, self._progress.number):
            self._publish(is_held=True)
            await self._post(notice)
        return notice is None

    async def _post(self, notice: Notice) -> None:
        progress = self._progress
        if notice.id not in progress.handled:
            await self._do(Issue.comment, Comment(on=progress.pull or progress.number, notice=notice))
            progress.handled.add(notice.id)

    async def _explain(self, error: ActivityError) -> timedelta | None:
        """Tells the thread of an error that a retry cannot fix. Returns when to try again."""
        cause = _cause_of(error)
        if cause.type == BRANCH_MOVED:
            return timedelta(seconds=1)
        with suppress(ActivityError):
            await self._post(texts.cannot_go_on(cause.type or "error", cause.message, self._last_note))
        return None if cause.type == COLLECTED else RETRY_AFTER_ERROR

    def _publish(self, **changes: object) -> None:
        if (watch := self._watch.model_copy(update=changes)) != self._watch:
            self._watch = watch
            workflow.upsert_memo({WATCH_MEMO: watch})

    async def _do(self, activity: Callable[[Any, A], Awaitable[R]], argument: A) -> R:
        return await _call(activity, argument, self._progress.heartbeat_s)


async def _call(activity: Callable[[Any, A], Awaitable[R]], argument: A, heartbeat_s: float) -> R:
    return await workflow.execute_activity_method(
        activity,
        argument,
        start_to_close_timeout=timedelta(hours=2),
        heartbeat_timeout=timedelta(seconds=heartbeat_s),
        retry_policy=RetryPolicy(maximum_interval=timedelta(minutes=5)),
    )


def _cause_of(error: ActivityError) -> ApplicationError:
    if not isinstance(error.cause, ApplicationError):
        raise error  # The workflow was cancelled.
    return error.cause


def _history_is_full() -> bool:
    info = workflow.info()
    return info.is_continue_as_new_suggested() or info.get_current_history_length() > MAX_HISTORY_EVENTS
