"""One poll of a repository: finds the issues that have something new, and wakes their workflows.

Its cost does not grow with the number of open issues. The forge is asked only for what has changed, and for
the checks of a few commits, since a check changes nothing that a forge can list.
"""

import json
import logging
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from temporalio import activity

from outlast.bot.forges.base import Issue
from outlast.bot.protocol import ISSUE_WORKFLOW, WAKE_SIGNAL, WATCH_MEMO, Cursor, Poll, Progress, Wake, Watch
from outlast.bot.repository import Repository
from outlast.client import Actor, TaskSummary
from outlast.core.error_kinds import TASK_ENDED
from outlast.core.errors import Error, OutlastError
from outlast.core.protocol import WORKFLOW_TASK_TIMEOUT
from outlast.core.text import digest
from outlast.temporal import rpc

logger = logging.getLogger("outlast.bot")

COMMITS_A_POLL = 8
"""How many commits' checks one poll reads. Half are the newest commits, and the older ones take turns."""
OVERLAP = timedelta(minutes=2)
"""How late a change may show in the forge's lists."""
FIRST_LOOK_BACK = timedelta(days=1)
"""How old a mention may be when the bot first starts. A label counts whatever its age."""
DAILY_LIMIT = Actor(name="the daily limit")


class Watcher:
    def __init__(self, repository: Repository) -> None:
        self._repository, self._bot = repository, repository.bot
        self._forge, self._client = repository.forge, repository.client
        self._last_warning, self._has_woken = "", False

    @activity.defn
    async def poll(self, poll: Poll) -> Cursor:
        cursor, self._has_woken = poll.cursor, False
        cursor.poll_s, cursor.heartbeat_s = self._bot.poll_s, self._client.settings.heartbeat_timeout_s
        followed, tasks = await self._followed(), await self._repository.tasks()
        await self._wake_for_tasks(followed, tasks)
        held = [number for number, watch in followed.items() if watch.is_held]
        is_spent = await self._keep_daily_limits(tasks, is_any_held=bool(held))
        if poll.asks_forge:
            await self._ask_forge(poll, followed)

        at_work = {task.labels.get("issue") for task in tasks if task.state == "running"}
        at_work |= {str(number) for number, watch in followed.items() if watch.is_busy}
        in_line = cursor.waiting if is_spent else held + cursor.waiting
        for number in in_line[: max(self._bot.max_tasks - len(at_work), 0)]:
            await self._wake(number)
            cursor.waiting = [other for other in cursor.waiting if other != number]
        cursor.idle_polls = 0 if at_work or self._has_woken else cursor.idle_polls + 1
        return cursor

    async def _ask_forge(self, poll: Poll, followed: dict[int, Watch]) -> None:
        """An error does not fail the poll, since the daily limits must hold while the forge is away too."""
        try:
            await self._wake_for_changes(poll.cursor, followed)
            await self._wake_for_checks(poll, followed)
            self._last_warning = ""
        except Error as error:
            if error.kind != self._last_warning:
                logger.warning("Cannot watch %s: %s", self._bot.name, error)
            self._last_warning = error.kind

    async def _followed(self) -> dict[int, Watch]:
        """The issues that have a workflow, by their number."""
        queue = json.dumps(self._repository.queue, ensure_ascii=False)
        query = f"WorkflowType='{ISSUE_WORKFLOW}' AND TaskQueue={queue} AND ExecutionStatus='Running'"
        temporal = await self._client.temporal()
        with rpc.explained(temporal):
            runs = [run async for run in temporal.list_workflows(query)]
        watches = {
            int(run.id.rpartition("/")[2]): await run.memo_value(WATCH_MEMO, Watch(), type_hint=Watch)
            for run in runs
        }
        return dict(sorted(watches.items()))

    async def _wake_for_tasks(self, followed: dict[int, Watch], tasks: list[TaskSummary]) -> None:
        """Wake each issue whose task has ended or begun to wait, whoever started that task's last run."""
        by_id = {task.id: task for task in tasks}
        statuses = {row.summary.id: row.status for row in await self._client.index.open(max_age_s=1)}
        for number, watch in followed.items():
            task = by_id.get(self._repository.task_id(number))
            if task and task.state != "running":
                status = statuses.get(task.id)
                asked = [status.question, *status.approvals] if status else []
                seen = digest(repr((task.state, task.ended_at, [each.id for each in asked if each])), 12)
                if seen != watch.seen.task:
                    await self._wake(number, Wake(task=seen))

    async def _wake_for_changes(self, cursor: Cursor, followed: dict[int, Watch]) -> None:
        forge = self._forge
        labelled = [] if cursor.since else await forge.labelled_issues(self._bot.label)
        since, asked_at = cursor.since or forge.api.time - FIRST_LOOK_BACK, datetime.now(UTC)
        issues = {issue.number: issue for issue in (*labelled, *await forge.issues_since(since))}
        listed_at = forge.api.time - (datetime.now(UTC) - asked_at)
        changed = [issues[n] for n in sorted(issues) if cursor.seen.get(n) != issues[n].updated_at]

        unfollowed = []
        for issue in changed:
            number = await self._issue_of_pull(issue) if issue.is_pull else issue.number
            is_open_pull = issue.is_pull and issue.is_open  # If it has no workflow, it was opened again.
            if number and (is_open_pull or number in followed or await self._has_workflow(number)):
                await self._wake(number)
            elif issue.is_open and not issue.is_pull:
                unfollowed.append(issue)
        asked = await self._asked_for(unfollowed, since)
        cursor.waiting += [number for number in asked if number not in cursor.waiting]

        # A forge's times are whole seconds, so an issue that changed just now may change again unnoticed.
        cursor.since, settled = listed_at - OVERLAP, listed_at - timedelta(seconds=1)
        cursor.seen = {
            n: each.updated_at for n, each in issues.items() if cursor.since <= each.updated_at < settled
        }

    async def _has_workflow(self, number: int) -> bool:
        """Whether the issue has an open workflow. Temporal's listing may not show a new one yet."""
        return rpc.is_open(
            await rpc.describe(await self._client.temporal(), self._repository.workflow_id(number))
        )

    async def _asked_for(self, issues: list[Issue], since: datetime) -> list[int]:
        """The issues that have the label or a writer's mention. Their workflows check who set the label."""
        numbers = {issue.number for issue in issues}
        found = {issue.number for issue in issues if self._bot.label.lower() in issue.labels}
        said = [(issue.number, issue.author, issue.body) for issue in issues]
        if numbers - found:
            said += [(n, post.author, post.body) for n, post in await self._forge.comments_since(since)]
        for number, author, body in said:
            if number in numbers and await self._repository.asks_for_bot(author, body):
                found.add(number)
        return sorted(found)

    async def _issue_of_pull(self, pull: Issue) -> int | None:
        if pull.author != await self._forge.login():
            return None
        return self._repository.issue_of((await self._forge.pull(pull.number)).branch)

    async def _wake_for_checks(self, poll: Poll, followed: dict[int, Watch]) -> None:
        cursor = poll.cursor
        pushed = [(number, watch) for number, watch in followed.items() if watch.tip]
        if poll.commits is not None:
            pushed = [(number, watch) for number, watch in pushed if watch.tip in poll.commits]
        elif len(pushed) > COMMITS_A_POLL:
            half = COMMITS_A_POLL // 2
            newest = sorted(pushed, key=lambda each: str(each[1].tip_since))[-half:]
            pushed = newest + [pushed[(cursor.turn + offset) % len(pushed)] for offset in range(half)]
            cursor.turn += half
        for number, watch in dict(pushed).items():
            if watch.tip and (failed := await self._forge.failed_checks(watch.tip)):
                seen = digest(repr((watch.tip, sorted(check.name for check in failed))), 12)
                if seen != watch.seen.checks:
                    await self._wake(number, Wake(checks=seen))

    async def _keep_daily_limits(self, tasks: list[TaskSummary], is_any_held: bool) -> bool:
        """Pauses the running tasks while a daily limit is reached, and returns whether one is."""
        paused = [task.id for task in tasks if task.state == "paused" and not task.parent]
        matters = is_any_held or paused or any(task.state == "running" for task in tasks)
        is_spent = bool(matters) and await self._repository.has_spent_its_day()
        await (self._pause() if is_spent else self._unpause(paused))
        return is_spent

    async def _pause(self) -> None:
        """Pause the root of each running task. Its sub-agents pause with it."""
        rows = await self._client.index.open(max_age_s=1)
        ours = (row.status for row in rows if row.summary.has(self._repository.labels))
        for task in {status.root or status.id for status in ours if status and status.state == "running"}:
            if not await self._is_paused_by_limit(task):
                try:
                    await self._client.pause(task, by=DAILY_LIMIT)
                except OutlastError as error:
                    if error.kind != TASK_ENDED:
                        raise

    async def _unpause(self, paused: Iterable[str]) -> None:
        for task in paused:
            if await self._is_paused_by_limit(task):
                await self._client.resume(task, by=DAILY_LIMIT)

    async def _is_paused_by_limit(self, task: str) -> bool:
        actions = [each for each in await self._client.actions(task) if each.kind in ("pause", "resume")]
        return bool(actions) and (actions[-1].kind, actions[-1].by) == ("pause", DAILY_LIMIT.name)

    async def _wake(self, number: int, wake: Wake | None = None) -> None:
        """Starts the issue's workflow if it has none."""
        self._has_woken = True
        temporal = await self._client.temporal()
        with rpc.explained(temporal):
            await temporal.start_workflow(
                ISSUE_WORKFLOW,
                Progress(number=number, heartbeat_s=self._client.settings.heartbeat_timeout_s),
                id=self._repository.workflow_id(number),
                task_queue=self._repository.queue,
                task_timeout=WORKFLOW_TASK_TIMEOUT,
                start_signal=WAKE_SIGNAL,
                start_signal_args=[wake or Wake()],
                rpc_timeout=rpc.RPC_TIMEOUT,
            )
