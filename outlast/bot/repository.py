"""One served repository: its forge, its tasks, and the names that tie an issue to them."""

import asyncio
import re
from datetime import UTC, datetime, time
from urllib.parse import urlencode

from outlast.agents.pull_requests import PullRequests
from outlast.bot import markup
from outlast.bot.branch import SignedIn
from outlast.bot.forges import open_forge
from outlast.bot.forges.base import Post
from outlast.client import Client, TaskSummary, spending
from outlast.core.queues import bot_queue
from outlast.core.text import digest
from outlast.engine.telemetry import logs

_BRANCH = "outlast/issue-"
_MARKER = re.compile(r"<!-- outlast:([\w-]+) -->\s*\Z")


class Repository:
    def __init__(self, bot: PullRequests, client: Client) -> None:
        self.bot, self.client, self.forge = bot, client, open_forge(bot)
        self.queue = bot_queue(client.settings.task_queue, bot.url)
        self.labels = {"repository": bot.name[-200:]}
        logs.hide([bot.secret()])

    def task_id(self, number: int) -> str:
        return f"{self.bot.folder}-{number}-{digest(self.queue, 6)}"

    def workflow_id(self, number: int) -> str:
        return f"{self.queue}/issues/{number}"

    def branch(self, number: int) -> str:
        return f"{_BRANCH}{number}"

    def issue_of(self, branch: str) -> int | None:
        return int(found[1]) if (found := re.fullmatch(rf"{_BRANCH}([0-9]+)", branch)) else None

    def link(self, number: int) -> str:
        return f"{self.bot.desk_url.removesuffix('/')}/#/task?{urlencode({'id': self.task_id(number)})}"

    async def git(self) -> SignedIn:
        logs.hide([token := await self.forge.token()])
        return SignedIn(self.bot.clone_url, password=token)

    async def asks_for_bot(self, author: str, markdown: str) -> bool:
        """Whether someone who may write mentions the bot in this text. A stranger's text is not parsed."""
        names = [(await self.forge.login()).removesuffix("[bot]"), self.bot.label]
        return (
            any(f"@{name.lower()}" in markdown.lower() for name in names)
            and await self.forge.may_write(author)
            and await asyncio.to_thread(markup.mentions, markdown, names)
        )

    def marked(self, notice_id: str, text: str) -> str:
        """The comment with a hidden marker, by which a retry knows that it has been posted."""
        return f"{text}\n\n<!-- outlast:{notice_id} -->"

    async def notice_id(self, post: Post) -> str | None:
        """The id in the marker of a post of the bot's, or None.

        The author alone is no proof, since a person may give the bot their own token and write as well.
        """
        found = _MARKER.search(post.body[-200:]) if post.author == await self.forge.login() else None
        return found[1] if found else None

    async def tasks(self) -> list[TaskSummary]:
        """The repository's tasks, with their sub-agents, which inherit their parents' labels."""
        return await self.client.index.find(labels=self.labels, max_age_s=min(self.bot.poll_s / 2, 1))

    async def has_spent_its_day(self) -> bool:
        midnight = datetime.combine(datetime.now(UTC), time(), UTC)
        today = [task.id for task in await self.tasks() if not task.ended_at or task.ended_at >= midnight]
        rows = await asyncio.to_thread(spending.report, self.client.store, today, "agent", midnight)
        cost = sum(row.cost for row in rows)
        tokens = sum(row.input_tokens + row.output_tokens for row in rows)
        limits = ((cost, self.bot.daily_cost), (tokens, self.bot.daily_tokens))
        return any(limit is not None and used >= limit for used, limit in limits)
