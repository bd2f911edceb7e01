"""The activities of an issue's workflow. Each may run twice, and has its effect once."""

import asyncio
from contextlib import AbstractAsyncContextManager
from datetime import UTC, datetime

from pydantic_core import to_json
from temporalio import activity

from outlast.activities.interceptor import confirm_attempt
from outlast.bot import texts, thread
from outlast.bot.branch import TaskBranch, task_branch
from outlast.bot.markup import closing_nothing, without_invisible
from outlast.bot.protocol import (
    Comment,
    Message,
    Note,
    Notice,
    Progress,
    Push,
    Pushed,
    Report,
    TaskNow,
    Thread,
)
from outlast.bot.repository import Repository
from outlast.client import stored
from outlast.core.contracts import WorkspaceRef
from outlast.core.error_kinds import COLLECTED, TASK_ENDED, TASK_EXISTS, UNKNOWN_TASK
from outlast.core.errors import OutlastError
from outlast.core.faults import fault_point
from outlast.core.markdown import block
from outlast.core.text import digest, preview
from outlast.manifests import Manifest
from outlast.storage.checkpoints.links import add_link
from outlast.storage.checkpoints.message_log import MessageLog
from outlast.storage.checkpoints.task_store import TaskStore

PROGRESS = "issue"
"""The name of an issue's `Progress` among its task's objects."""


class IssueActivities:
    def __init__(self, repository: Repository) -> None:
        self._repository, self._bot = repository, repository.bot
        self._forge, self._client = repository.forge, repository.client
        self._commenting = asyncio.Lock()

    @activity.defn
    async def load_progress(self, fresh: Progress) -> Progress:
        task_store = self._task_store(fresh.number)
        saved = await asyncio.to_thread(task_store.store.get, task_store.prefix + PROGRESS)
        progress = Progress.model_validate_json(saved) if saved else fresh
        return progress.model_copy(update={"heartbeat_s": fresh.heartbeat_s})

    @activity.defn
    async def save_progress(self, progress: Progress) -> None:
        """Store the progress in the task's folder. With no task, nothing would ever remove it, so skip it."""
        task_store = self._task_store(progress.number)
        if await asyncio.to_thread(task_store.request):
            await asyncio.to_thread(task_store.store.put, task_store.prefix + PROGRESS, to_json(progress))

    @activity.defn
    async def read_thread(self, progress: Progress) -> Thread:
        task_store = self._task_store(progress.number)
        has_task = await asyncio.to_thread(lambda: bool(task_store.request() or task_store.uses.tombstone()))
        return await thread.read_thread(self._repository, progress, has_task)

    @activity.defn
    async def read_task(self, number: int) -> TaskNow:
        task_store, link = self._task_store(number), self._repository.link(number)
        status = await self._client.status(task_store.task)
        state, question = status.state, status.question
        if state == "completed" and any(
            message.merge for message in await asyncio.to_thread(stored.unread_messages, task_store)
        ):
            state = "failed"  # Its last run never began, so a push would undo what people have pushed.

        notices = [texts.needs_approval(each.id, each.tool, link) for each in status.approvals]
        if question:
            notices.append(texts.asks(question, link))
        if state in ("failed", "cancelled"):
            notices.append(texts.stopped(status.step, status.error.kind if status.error else state, link))
        if state == "paused" and (limit := await self.check_daily_limits(number)):
            notices.append(limit)
        is_idle = status.ended or (question is not None and question.task == status.id)
        return TaskNow(state=state, step=status.step, is_idle=is_idle, notices=notices)

    @activity.defn
    async def check_daily_limits(self, number: int) -> Notice | None:
        is_spent = await self._repository.has_spent_its_day()
        return texts.daily_limit_reached(datetime.now(UTC).date()) if is_spent else None

    @activity.defn
    async def start_task(self, first: Message) -> Notice:
        repository, number, request = self._repository, first.number, first.notes[0]
        try:
            await self._client.start(
                texts.message(first.notes),
                id=repository.task_id(number),
                agent=self._bot.agent_name,
                manifest=Manifest({self._bot.folder: await repository.git()}),
                labels=repository.labels | {"issue": str(number)},
                context={"repository": self._bot.url, "issue": number},
                background=True,
                by=request.by,
            )
        except OutlastError as error:
            if error.kind != TASK_EXISTS:
                raise
            # An earlier try stored the request, from an older commit, and may have died before the start.
            await self._client.resume(repository.task_id(number), by=request.by)
        await asyncio.to_thread(
            add_link, self._task_store(number), f"Issue #{number}", self._bot.issue_url(number)
        )
        fault_point("bot.task_started")
        return texts.started(repository.link(number), is_withheld=request.id == thread.WITHHELD)

    @activity.defn
    async def tell_task(self, message: Message) -> None:
        task_store, notes = self._task_store(message.number), message.notes
        task, id = task_store.task, f"bot-{digest(message.model_dump_json(), 32)}"
        if await asyncio.to_thread(MessageLog(task_store).number_of, id) is not None:
            return
        merge = []
        if message.merge_to:
            async with await self._branch_of(task) as branch:
                merge = [await asyncio.to_thread(branch.changes, message.merge_from, message.merge_to)]
            notes = notes or [Note(id="push", by="the branch", text=texts.PEOPLE_PUSHED)]
        text, by = texts.message(notes), preview(", ".join(dict.fromkeys(note.by for note in notes)), 200)
        try:  # `resume` alone would also end a pause, which a person or the daily limit may have asked for.
            await self._client.say(task, text, id=id, by=by, merge=merge)
        except OutlastError as error:
            if error.kind != TASK_ENDED:
                raise
            await self._client.resume(task, text, message_id=id, by=by, merge=merge)
        fault_point("bot.task_told")

    @activity.defn
    async def stop_task(self, number: int) -> None:
        try:
            await self._client.cancel(self._repository.task_id(number), by=f"the closing of #{number}")
        except OutlastError as error:
            if error.kind not in (TASK_ENDED, UNKNOWN_TASK, COLLECTED):
                raise

    @activity.defn
    async def push_task(self, work: tuple[int, int, str | None]) -> Pushed:
        number, step, after = work
        workspace = WorkspaceRef(task=self._repository.task_id(number), step=step)
        branch = self._repository.branch(number)
        commit, sent = await self._push(Push(workspace=workspace, branch=branch, after=after))
        peoples = sent.peoples_work
        if peoples.kept or peoples.edited:
            pull = await self._forge.pull_of(branch)
            notice = texts.peoples_work(commit, [*peoples.kept], peoples.edited, self._bot.folder)
            await self.comment(Comment(on=pull.number if pull else number, notice=notice))
        return Pushed(commit=commit, left_out=texts.left_out(sent.left_out))

    @activity.defn
    async def push_branch(self, push: Push) -> str | None:
        commit, sent = await self._push(push)
        for path, reason in sent.left_out.items():
            activity.logger.warning("The branch %s lacks the change to %r: %s", push.branch, path, reason)
        return commit

    @activity.defn
    async def report(self, report: Report) -> int | None:
        """Returns the pull request, which it opens if there is a branch and none yet."""
        number, pull, link = report.number, report.pull, self._repository.link(report.number)
        state = (await asyncio.to_thread(self._task_store(number).at, report.step)).state
        result = state.answer[0] if state.answer else ""
        answer = result if isinstance(result, str) else block(to_json(result, indent=2).decode())
        currency = self._client.settings.currency
        if report.commit and not pull:
            outcome = f"{report.left_out}Closes #{number}."
            pull = await self._open_pull(number, texts.report(answer, outcome, state.usage, currency, link))
            name, url = f"Pull request #{pull}", self._bot.pull_url(pull)
            await asyncio.to_thread(add_link, self._task_store(number), name, url)
            on, text = number, f"I opened #{pull}."
        else:
            nothing = "I pushed nothing new." if report.left_out else "I changed no file."
            outcome = report.left_out + (f"Pushed {report.commit}." if report.is_new_commit else nothing)
            on, text = pull or number, texts.report(answer, outcome, state.usage, currency, link)
        await self.comment(Comment(on=on, notice=Notice(id=report.id, text=text)))
        return pull

    @activity.defn
    async def comment(self, comment: Comment) -> None:
        repository, notice = self._repository, comment.notice
        # Comments go one at a time, so that none waits at the rate limit between this check and its post.
        async with self._commenting:
            posted = [await repository.notice_id(post) for post in await self._forge.comments(comment.on)]
            if notice.id not in posted:
                await confirm_attempt()  # A worker that was frozen must not post beside its replacement.
                await self._forge.add_comment(comment.on, repository.marked(notice.id, notice.text))
                fault_point("bot.commented")

    async def _push(self, push: Push) -> tuple[str | None, TaskBranch]:
        if push.branch == await self._forge.default_branch():
            raise OutlastError("no_branch", f"{push.branch} is the default branch, which is never pushed")
        async with await self._branch_of(push.workspace.task) as branch:
            commit = await asyncio.to_thread(branch.push, push.branch, push.workspace.step, push.after)
        fault_point("bot.pushed")
        return commit, branch

    async def _open_pull(self, number: int, body: str) -> int:
        branch = self._repository.branch(number)
        if not (pull := await self._forge.pull_of(branch)):
            # The title goes into the merge's commit message, so a stranger must not choose it.
            issue, title = await self._forge.issue(number), ""
            if issue and await self._forge.may_write(issue.author):
                title = preview(closing_nothing(without_invisible(issue.title)), 240)
            pull = await self._forge.open_pull(branch, title or f"Resolve #{number}", body)
            fault_point("bot.pull_opened")
        return pull.number

    async def _branch_of(self, task: str) -> AbstractAsyncContextManager[TaskBranch]:
        git, author = await self._repository.git(), await self._forge.login()
        return task_branch(self._client, task, git, self._bot.folder, author)

    def _task_store(self, number: int) -> TaskStore:
        return TaskStore(self._client.store, self._repository.task_id(number))
