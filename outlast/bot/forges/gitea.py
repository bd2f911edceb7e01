"""Gitea, with an access token."""

import logging
from contextlib import suppress

from outlast.agents.pull_requests import PullRequests
from outlast.bot.forges.api import FORBIDDEN, Api
from outlast.bot.forges.base import Forge, Post, Pull, inline_comment_of, login, review_of
from outlast.core.errors import OutlastError

logger = logging.getLogger("outlast.bot")


class Gitea(Forge):
    def __init__(self, bot: PullRequests) -> None:
        super().__init__(bot)
        self._token = bot.secret()
        self.api = Api(f"{bot.site}/api/v1/", self.token, page_size={"limit": 50})

    async def token(self) -> str:
        return self._token

    async def labellers(self, number: int, label: str) -> list[str]:
        events = await self.api.list(f"{self._repo}/issues/{number}/timeline")
        added = (each for each in events if each["type"] == "label" and each["body"] == "1" and each["label"])
        return [login(each["user"]) for each in added if each["label"]["name"].lower() == label.lower()]

    async def pull_of(self, branch: str) -> Pull | None:
        found = await self._if_there(f"{self._repo}/pulls/{await self.default_branch()}/{branch}")
        return Pull.of(found) if found else None

    async def reviews(self, pull: int) -> list[Post]:
        posts, path = [], f"{self._repo}/pulls/{pull}/reviews"
        for review in await self.api.list(path):
            if review["state"] in ("PENDING", "REQUEST_REVIEW"):
                continue
            posts.append(review_of(review))
            # A reply joins the review that it answers, so a review's comments may have other authors.
            for each in (
                await self.api.list(f"{path}/{review['id']}/comments") if review["comments_count"] else ()
            ):
                posts.append(inline_comment_of(each, each["position"] or each["original_position"]))
        return posts

    async def _may_write(self, user: str) -> bool:
        try:
            return await super()._may_write(user)
        except OutlastError as error:
            if error.kind != FORBIDDEN:
                raise
        # Gitea tells only a repository's admins what others may do. Issues can be assigned to those who may
        # write, but also to the members of a team that only reads.
        if user not in map(login, await self.api.list(f"{self._repo}/assignees")):
            return False
        owner = self._bot.path.partition("/")[0]
        if not await self._has_team_that_only_reads():
            return True
        with suppress(OutlastError):
            if (await self.api.get(f"users/{user}/orgs/{owner}/permissions"))["is_owner"]:
                return True
        message = "Ignored %s, since Gitea does not say if they may write. Make the bot an admin of %s"
        logger.warning(message, user, self._bot.path)
        return False

    async def _has_team_that_only_reads(self) -> bool:
        try:
            teams = await self.api.list(f"{self._repo}/teams")
        except OutlastError as error:
            if "not owned by an organization" not in error.message:
                raise
            return False
        return any(
            (team["units_map"] or {}).get("repo.code") not in ("write", "admin", "owner") for team in teams
        )
