"""A person's clone, a model that obeys `DO path text`, and waiting for the bot."""

import asyncio
import os
import re
import subprocess

from outlast import Agent, PullRequests, ask_user
from outlast.core import programs
from outlast.testing import call
from tests.support.waiting import until_async
from tests.teams.support import put

ONLY_GITHUB = {"argnames": "site", "argvalues": ["github"], "indirect": True}
ONLY_GITEA = ONLY_GITHUB | {"argvalues": ["gitea"]}


class Clone:
    def __init__(self, url, directory):
        self.directory = directory
        directory.mkdir()
        self.git("init", "-q", "-b", "main")
        self.git("remote", "add", "origin", url)

    def git(self, *arguments):
        identity = ("-c", "user.name=bob", "-c", "user.email=bob@example.com")
        variables = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull}
        command = [programs.find("git"), *identity, *arguments]
        done = subprocess.run(command, cwd=self.directory, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def tip(self, branch):
        return self.git("ls-remote", "origin", f"refs/heads/{branch}")[:40]

    def check_out(self, branch):
        self.git("fetch", "-q", "origin", branch)
        self.git("checkout", "-q", "--detach", "FETCH_HEAD")

    def push(self, branch, files):
        if self.tip(branch):
            self.check_out(branch)
        for path, text in files.items():
            (self.directory / path).parent.mkdir(exist_ok=True)
            (self.directory / path).write_text(text)
        self.git("add", "--force", *files)
        self.git("commit", "-qm", f"Change {', '.join(files)}")
        self.git("push", "-q", "origin", f"HEAD:refs/heads/{branch}")
        return self.git("rev-parse", "HEAD")

    def files(self, branch):
        self.check_out(branch)
        return {path: (self.directory / path).read_text() for path in self.git("ls-files").splitlines()}

    def authors(self, branch):
        """Of each commit, oldest first."""
        self.check_out(branch)
        return self.git("log", "--reverse", "--format=%an").splitlines()


def obedient(request):
    """Carries out each `DO path text` and `ASK question` that it has been told, once and in order."""
    orders = re.findall(r"\b(DO|ASK) (\S+) ?(\S*)", "\n".join(request.user_texts))
    if len(request.results) >= len(orders):
        return f"Did {len(orders)} things."
    verb, first, second = orders[len(request.results)]
    return (
        call("put", path=f"shop/{first}", text=f"{second}\n")
        if verb == "DO"
        else call("ask_user", question=first)
    )


def coder(**options):
    """It starts no sandbox, which keeps these tests quick."""
    return Agent("coder", tools=[put, ask_user], sandbox_tools=False, **options)


def bot_for(site, agent=None, **options):
    options = {"token_env": "FORGE_TOKEN", "forge": site.forge, "poll_s": 0.5} | options
    return PullRequests(site.url, agent=agent or coder(), **options)


def labelled_issue(site, body, title="Raise the price"):
    number = site.open_issue("alice", title, body)
    site.label("alice", number)
    return number


def by_bot(site, number):
    return [body for author, body in site.comments(number) if author.startswith("robot")]


async def eventually(condition, timeout=90):
    return await until_async(lambda: asyncio.to_thread(condition), timeout, every=0.25)


async def says(site, number, text):
    """The bot's comment with that text, once it is there."""
    return await eventually(lambda: next((body for body in by_bot(site, number) if text in body), None))


async def opened(site, issue):
    """The number of the issue's pull request, once the bot has announced it."""
    return int(re.search(r"#(\d+)", await says(site, issue, "I opened"))[1])


def seen_by(model):
    return "\n".join(
        request.raw if isinstance(request.raw, str) else request.raw.decode() for request in model.requests
    )


async def followed(client):
    """The issues' workflows that have not ended."""
    prefix = client.settings.task_queue
    query = f"WorkflowType='BotIssue' AND ExecutionStatus='Running' AND WorkflowId STARTS_WITH '{prefix}'"
    return [run.id async for run in (await client.temporal()).list_workflows(query)]


async def all_have_ended(client):
    async def none_is_left():
        return not await followed(client)

    await until_async(none_is_left, 90, every=0.25)
