"""GitHub and GitHub Enterprise, with an access token or as an App."""

import asyncio
import logging
import time

import githubkit
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from outlast.agents.pull_requests import PullRequests
from outlast.bot.forges.api import FORBIDDEN, Api
from outlast.bot.forges.base import FailedCheck, Forge, Post, Pull, inline_comment_of, login, review_of
from outlast.core.errors import Error, OutlastError

logger = logging.getLogger("outlast.bot")

TOKEN_KEPT_S = 30 * 60
"""An App's token lasts an hour, and a clone that has begun needs it to stay valid."""
_FAILED = ("failure", "timed_out", "startup_failure")


class GitHub(Forge):
    def __init__(self, bot: PullRequests) -> None:
        super().__init__(bot)
        host = bot.site.partition("://")[2].lower()
        is_hosted = host == "github.com" or host.endswith(".ghe.com")
        url = f"https://api.{host}/" if is_hosted else f"{bot.site}/api/v3/"
        # GitHub's secondary limits allow 900 reads a minute, and ask for a second between two writes.
        self.api = Api(url, self.token, page_size={"per_page": 100}, reads_a_second=12, writes_a_second=1)
        self._app, self._has_warned_of_checks = None, False
        if bot.app_id is not None:
            self._app = Api(url, None, app=githubkit.AppAuthStrategy(str(bot.app_id), _private_key(bot)))
        self._token, self._token_expires, self._signing_in = bot.secret(), 0.0, asyncio.Lock()

    async def token(self) -> str:
        async with self._signing_in:
            if self._app and time.time() > self._token_expires:
                installation = (await self._app.get(f"{self._repo}/installation"))["id"]
                path = f"app/installations/{installation}/access_tokens"
                self._token = (await self._app.post(path, repositories=[self._bot.folder]))["token"]
                self._token_expires = time.time() + TOKEN_KEPT_S
        return self._token

    async def login(self) -> str:
        if self._app and not self._login:
            self._login = f"{(await self._app.get('app'))['slug']}[bot]"
        return await super().login()

    async def labellers(self, number: int, label: str) -> list[str]:
        events = await self.api.list(f"{self._repo}/issues/{number}/events")
        labelled = (each for each in events if each["event"] == "labeled")
        return [login(each["actor"]) for each in labelled if each["label"]["name"].lower() == label.lower()]

    async def pull_of(self, branch: str) -> Pull | None:
        owner = self._bot.path.partition("/")[0]
        found = await self.api.list(f"{self._repo}/pulls", state="all", head=f"{owner}:{branch}")
        pulls = [pull for pull in map(Pull.of, found) if pull.branch == branch]
        return max(pulls, key=lambda pull: (pull.is_open, pull.number), default=None)

    async def reviews(self, pull: int) -> list[Post]:
        reviews = await self.api.list(f"{self._repo}/pulls/{pull}/reviews")
        left_out = {each["id"] for each in reviews if each["state"] in ("PENDING", "DISMISSED")}
        posts = [review_of(each) for each in reviews if each["id"] not in left_out]
        for each in await self.api.list(f"{self._repo}/pulls/{pull}/comments"):
            if each.get("pull_request_review_id") not in left_out:
                posts.append(inline_comment_of(each, each.get("line") or each.get("original_line")))
        return posts

    async def failed_checks(self, commit: str) -> list[FailedCheck]:
        checks = await super().failed_checks(commit)
        try:
            runs = await self.api.list(f"{self._repo}/commits/{commit}/check-runs", "check_runs")
        except OutlastError as error:
            if error.kind != FORBIDDEN:
                raise
            if not self._has_warned_of_checks:
                logger.warning("Failed check runs are missed, since the token may not read them: %s", error)
            runs, self._has_warned_of_checks = [], True
        for run in (run for run in runs if run["conclusion"] in _FAILED):
            output = map((run.get("output") or {}).get, ("title", "summary", "text"))
            is_job = (run.get("app") or {}).get("slug") == "github-actions"
            checks.append(
                FailedCheck(run["name"], "\n".join(filter(None, output)), run["id"] if is_job else None)
            )
        return checks

    async def log_of(self, check: FailedCheck) -> str:
        try:
            return await self.api.text(f"{self._repo}/actions/jobs/{check.job}/logs") if check.job else ""
        except Error:
            # Logs expire, and the token may lack access to them. The check has failed all the same.
            return "(Its log cannot be read.)"


def _private_key(bot: PullRequests) -> str:
    key = bot.secret().replace("\\n", "\n")  # A file of variables often has the key on one line.
    try:
        load_pem_private_key(key.encode(), None)
    except (TypeError, ValueError):
        message = f"With `app_id`, {bot.token_env} must hold the text of the App's private key, a .pem file"
        raise OutlastError("bad_app", message) from None
    return key
