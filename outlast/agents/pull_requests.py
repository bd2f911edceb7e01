"""What an app says to have an agent turn a repository's issues into pull requests. `outlast.bot` does it."""

import os
import re
from dataclasses import KW_ONLY, dataclass
from typing import Literal
from urllib.parse import urlsplit

from outlast.agents.agent import Agent
from outlast.core.errors import OutlastError
from outlast.core.queues import repository_name

_ADDRESS = re.compile(
    r"(https://[\w.-]+|http://(localhost|127\.0\.0\.1|\[::1\]))(:\d+)?(/[\w.-]+)*/[\w.-]+/[\w.-]+/?", re.ASCII
)


@dataclass(frozen=True, eq=False)
class PullRequests:
    url: str
    """The repository's page, such as `https://github.com/acme/shop`."""
    _: KW_ONLY
    agent: Agent | str | None = None
    """With none, no issue is watched, and the repository is only served to `push_branch`."""
    token_env: str
    """The worker's variable with an access token, or with the private key of the GitHub App `app_id`."""
    app_id: int | str | None = None
    forge: Literal["github", "gitea"] = "github"
    label: str = "outlast"
    poll_s: float = 30
    desk_url: str = "http://127.0.0.1:8765"
    """Where the links in pull requests and comments lead."""

    max_tasks: int = 10
    """While this many tasks are at work, a new issue waits for its turn."""
    check_rounds: int = 3
    """How often in a row failed checks continue a task with no word from a person."""
    daily_cost: float | None = 50
    daily_tokens: int | None = 100_000_000
    """Both daily limits cover all of the repository's tasks, from midnight UTC.

    Only `daily_tokens` bounds a model whose prices are not known.
    """

    def __post_init__(self) -> None:
        if problem := self._problem():
            raise OutlastError("bad_app", f"PullRequests: {problem}")

    def _problem(self) -> str | None:
        # The errors quote neither `url` nor `token_env`, since people paste a token into both.
        if not (isinstance(self.url, str) and _ADDRESS.fullmatch(self.url)):
            return "give the repository's https:// page, with no login, such as https://github.com/acme/shop"
        if not (isinstance(self.token_env, str) and re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.token_env)):
            return "`token_env` is the name of a variable, in capitals, such as GH_TOKEN"
        if not isinstance(self.agent, Agent | str | None):
            return "`agent` is an `Agent`, or the name of one"
        if self.forge not in ("github", "gitea"):
            return "`forge` is 'github' or 'gitea'"
        if self.forge == "github" and urlsplit(self.site).path:
            return "give the repository's own page, such as https://github.com/acme/shop"
        if self.app_id is not None and self.forge != "github":
            return "only GitHub has Apps; leave `app_id` out"
        if not (isinstance(self.label, str) and self.label.strip()) or "," in self.label:
            return "`label` is the name of one label"
        if not re.fullmatch(r"https?://[^\s<>()]+", str(self.desk_url)):
            return "`desk_url` is an http:// or https:// address"
        for name in ("poll_s", "max_tasks", "daily_cost", "daily_tokens"):
            value = getattr(self, name)
            if not ((isinstance(value, int | float) and value > 0) or (value is None and "daily" in name)):
                return f"`{name}` is a number above 0"
        if not (isinstance(self.check_rounds, int) and self.check_rounds >= 0):
            return "`check_rounds` is a whole number from 0"
        return None

    def secret(self) -> str:
        if value := os.environ.get(self.token_env, "").strip():
            return value
        raise OutlastError("missing_secret", f"The bot for {self.name} needs the variable {self.token_env}")

    def is_exposed_by(self, agent: Agent) -> bool:
        """Whether the agent's commands would get the bot's token, under any name."""
        values = [*map(os.environ.get, agent.secret_names), *agent.sandbox_config.env.values()]
        token = os.environ.get(self.token_env, "").strip()
        return self.token_env in agent.secret_names or any(
            token and token in (value or "") for value in values
        )

    @property
    def agent_name(self) -> str | None:
        return self.agent.name if isinstance(self.agent, Agent) else self.agent

    @property
    def name(self) -> str:
        """Such as `github.com/acme/shop`."""
        return repository_name(self.url)

    @property
    def site(self) -> str:
        """The forge's own address, which on Gitea may have a path."""
        return self._page.rsplit("/", 2)[0]

    @property
    def path(self) -> str:
        """`owner/repository`."""
        return "/".join(urlsplit(self._page).path.split("/")[-2:])

    @property
    def folder(self) -> str:
        """Where a task has the repository, below /workspace."""
        return self.path.partition("/")[2]

    @property
    def clone_url(self) -> str:
        return f"{self._page}.git"

    def issue_url(self, number: int) -> str:
        return f"{self._page}/issues/{number}"

    def pull_url(self, number: int) -> str:
        return f"{self._page}/{'pull' if self.forge == 'github' else 'pulls'}/{number}"

    @property
    def _page(self) -> str:
        return self.url.removesuffix("/").removesuffix(".git")
