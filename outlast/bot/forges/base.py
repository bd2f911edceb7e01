"""What GitHub and Gitea have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from cachetools import TTLCache

from outlast.agents.pull_requests import PullRequests
from outlast.bot.forges.api import NOT_FOUND, Api
from outlast.core.errors import OutlastError

Json = dict[str, Any]


@dataclass(frozen=True)
class Issue:
    """An issue, or a pull request as the list of issues has it."""

    number: int
    title: str
    body: str
    author: str
    labels: frozenset[str]
    """The labels' names, in lower case."""
    is_open: bool
    is_pull: bool
    updated_at: datetime

    @classmethod
    def of(cls, found: Json) -> "Issue":
        return cls(
            number=found["number"],
            title=found["title"],
            body=found.get("body") or "",
            author=_author(found),
            labels=frozenset(label["name"].lower() for label in found.get("labels") or ()),
            is_open=found["state"] == "open",
            is_pull=bool(found.get("pull_request")),
            updated_at=datetime.fromisoformat(found["updated_at"]),
        )


@dataclass(frozen=True)
class Pull:
    number: int
    is_open: bool
    branch: str

    @classmethod
    def of(cls, found: Json) -> "Pull":
        return cls(found["number"], found["state"] == "open", found["head"]["ref"])


@dataclass(frozen=True)
class Post:
    """Something that a person wrote, exactly as the forge has it."""

    kind: Literal["comment", "review", "inline"]
    number: int
    author: str
    body: str
    at: datetime
    action: str = "commented"

    @property
    def id(self) -> str:
        return f"{self.kind}-{self.number}"

    @classmethod
    def of(cls, kind: Literal["comment", "review", "inline"], found: Json, action: str) -> "Post":
        at = datetime.fromisoformat(found.get("submitted_at") or found["created_at"])
        return cls(kind, found["id"], _author(found), found.get("body") or "", at, action)


@dataclass(frozen=True)
class FailedCheck:
    name: str
    summary: str
    job: int | None = None
    """The job of GitHub Actions that has its log."""


class Forge(ABC):
    api: Api

    def __init__(self, bot: PullRequests) -> None:
        self._bot, self._repo = bot, f"repos/{bot.path}"
        self._login: str | None = None
        self._writers: TTLCache[str, bool] = TTLCache(1000, min(bot.poll_s, 60))

    @abstractmethod
    async def token(self) -> str:
        """The token for both the API and git."""

    @abstractmethod
    async def labellers(self, number: int, label: str) -> list[str]:
        """Who has put the label on the issue, oldest first."""

    @abstractmethod
    async def pull_of(self, branch: str) -> Pull | None:
        """The pull request from a branch of this repository, open or not."""

    @abstractmethod
    async def reviews(self, pull: int) -> list[Post]:
        """The submitted reviews, and their inline comments."""

    async def login(self) -> str:
        self._login = self._login or login(await self.api.get("user"))
        return self._login

    async def default_branch(self) -> str:
        return str((await self.api.get(self._repo))["default_branch"])

    async def issue(self, number: int) -> Issue | None:
        """The issue, or None if it was deleted or moved."""
        found = await self._if_there(f"{self._repo}/issues/{number}")
        if found is None:
            await self.default_branch()  # This raises if the whole repository is out of reach.
        return Issue.of(found) if found and found["number"] == number else None

    async def labelled_issues(self, label: str) -> list[Issue]:
        return [*map(Issue.of, await self.api.list(f"{self._repo}/issues", state="open", labels=label))]

    async def issues_since(self, since: datetime) -> list[Issue]:
        return [*map(Issue.of, await self.api.list(f"{self._repo}/issues", state="all", since=_time(since)))]

    async def comments_since(self, since: datetime) -> list[tuple[int, Post]]:
        """The new comments on all issues, each with its issue's number."""
        found = await self.api.list(f"{self._repo}/issues/comments", since=_time(since))
        return [
            (int(each["issue_url"].rpartition("/")[2]), Post.of("comment", each, "commented"))
            for each in found
            if each.get("issue_url")
        ]

    async def comments(self, number: int) -> list[Post]:
        found = await self.api.list(f"{self._repo}/issues/{number}/comments")
        return [Post.of("comment", each, "commented") for each in found]

    async def add_comment(self, number: int, body: str) -> None:
        await self.api.post(f"{self._repo}/issues/{number}/comments", body=body)

    async def pull(self, number: int) -> Pull:
        return Pull.of(await self.api.get(f"{self._repo}/pulls/{number}"))

    async def open_pull(self, branch: str, title: str, body: str) -> Pull:
        """Open a pull request. The forge refuses a second one for the same branch."""
        base = await self.default_branch()
        return Pull.of(
            await self.api.post(f"{self._repo}/pulls", head=branch, base=base, title=title, body=body)
        )

    async def failed_checks(self, commit: str) -> list[FailedCheck]:
        statuses = await self.api.list(f"{self._repo}/commits/{commit}/status", "statuses")
        return [
            FailedCheck(
                each["context"], "\n".join(filter(None, map(each.get, ("description", "target_url"))))
            )
            for each in statuses
            if (each.get("state") or each.get("status")) in ("failure", "error")
        ]

    async def log_of(self, check: FailedCheck) -> str:
        return ""

    async def may_write(self, user: str) -> bool:
        if (known := self._writers.get(user)) is None:
            known = self._writers[user] = bool(user) and await self._may_write(user)
        return known

    async def _may_write(self, user: str) -> bool:
        found = await self._if_there(f"{self._repo}/collaborators/{user}/permission")
        return found is not None and found["permission"] in ("write", "admin", "owner")

    async def _if_there(self, path: str) -> Json | None:
        try:
            found: Json = await self.api.get(path)
        except OutlastError as error:
            if error.kind != NOT_FOUND:
                raise
            return None
        return found


def login(user: Json | None) -> str:
    """The user's name. It is empty for an account that was deleted."""
    return str(user["login"]) if user else ""


def review_of(found: Json) -> Post:
    actions = {
        "APPROVED": "approved",
        "CHANGES_REQUESTED": "asked for changes",
        "REQUEST_CHANGES": "asked for changes",
    }
    return Post.of("review", found, actions.get(found["state"], "reviewed"))


def inline_comment_of(found: Json, line: int | None) -> Post:
    return Post.of("inline", found, f"commented on {found['path']}" + (f", line {line}" if line else ""))


def _author(found: Json) -> str:
    """Who wrote it. Empty for a post from another forge, which Gitea lists under whoever migrated it."""
    return "" if found.get("original_author") else login(found.get("user"))


def _time(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
