"""From a labelled issue to a merge, on a real Gitea and on the stand-in for GitHub."""

import asyncio
import os
import re
import shutil

import pytest

from outlast.bot.worker import WORKFLOWS
from outlast.testing import call
from tests.bot.support import all_have_ended, by_bot, eventually, labelled_issue, opened, says, seen_by
from tests.docs.pages import blocks
from tests.recovery.processes import Worker
from tests.support.deployment import replay
from tests.support.sandboxes import destroy_sandboxes

BRANCH = "outlast/issue-1"
ROUNDS = [
    call("shell", command="cd shop && echo 'PRICE = 2' > price.py && git commit -qam 'Raise it'"),
    call("shell", command="env; cat shop/.git/config; git -C shop push origin HEAD:main; touch shop/ready"),
    "Raised the price.",
    call("shell", command="echo 'TAX = 1' > shop/tax.py"),
    "Added the tax.",
    call("shell", command="cd shop && cat NOTES.md LATE.md && echo 'PRICE = 3' > price.py"),
    "Now it is 3.",
]


class Machines:
    """Each worker has a home of its own, which is lost with it."""

    def __init__(self, deployment, app):
        self._deployment, self._app, self.workers = deployment, str(app), []

    async def start(self, fault=""):
        home = self._deployment.directory / f"machine-{len(self.workers)}"
        variables = {**os.environ, "OUTLAST_HOME": str(home), "OUTLAST_FAULT": fault}
        self.workers.append(await asyncio.to_thread(Worker, self._app, variables, home.with_suffix(".log")))

    async def lose_one_at(self, fault):
        await self.start(fault)
        worker = self.workers[-1]
        await eventually(lambda: not worker.alive)
        assert "Watching" in worker.log.read_text()
        await asyncio.to_thread(destroy_sandboxes, worker.home)
        shutil.rmtree(worker.home, ignore_errors=True)

    async def close(self):
        for worker in self.workers:
            worker.kill()
            print(worker.log.read_text()[-3000:])
            await asyncio.to_thread(destroy_sandboxes, worker.home)


@pytest.mark.acceptance
@pytest.mark.timeout(600)
async def test_an_issue_becomes_a_merge_with_the_machine_lost_at_each_stage(deployment, site):
    """The app is the guide's, but for the address, the checks and how often it polls."""
    source = blocks("docs/guides/pull-requests.md", "python")[0]
    source = source.replace(
        '"https://github.com/acme/shop"', f'"{site.url}", forge="{site.forge}", poll_s=0.5'
    )
    source = re.sub(r'verify="[^"]*"', 'verify="test -e shop/ready"', source)
    deployment.setenv(GH_TOKEN=site.token)
    deployment.configure(heartbeat_timeout_s=3)
    model, client, clone = deployment.script(ROUNDS), deployment.client, site.clone
    machines = Machines(deployment, deployment.write_app(source))
    deployment.cleanup.push_async_callback(machines.close)
    main = clone.tip("main")

    issue = labelled_issue(site, "It should be 2. <!-- HIDDEN -->")
    site.comment("mallory", issue, "STRANGER")
    for fault in (
        "bot.task_started",
        "checkpoint.written@4",
        "bot.pushed",
        "bot.pull_opened",
        "bot.commented",
    ):
        await machines.lose_one_at(fault)
    [pull] = site.pulls()
    assert "Raised the price." in pull["body"] and "Closes #1." in pull["body"]
    assert re.search(r"Cost so far: 0\.\d+ USD.*/#/task\?id=shop-1-", pull["body"])
    pull = pull["number"]

    site.fail_check(clone.tip(BRANCH), "tests", "NameError: TAX")
    await machines.lose_one_at("bot.task_told")
    await machines.lose_one_at("bot.pushed")
    late = clone.push(BRANCH, {"LATE.md": "Pushed before the bot knew of its own push.\n"})
    await machines.lose_one_at("bot.commented")

    notes = clone.push(BRANCH, {"NOTES.md": "By hand.\n", "dist/forced.txt": "Ignored, yet tracked.\n"})
    site.review("alice", pull, "Still too cheap.", "price.py", 1, "Make this 3.")
    await machines.lose_one_at("bot.task_told")
    await machines.lose_one_at("bot.pushed")
    await machines.start()
    await says(site, pull, "Now it is 3.")
    assert await opened(site, issue) == pull

    assert clone.tip("main") == main
    assert clone.authors(BRANCH)[2:] == ["robot", "robot", "bob", "bob", "robot"]
    assert clone.git("rev-parse", "HEAD~1", "HEAD~2").split() == [notes, late]
    files = clone.files(BRANCH)
    assert (files["price.py"], files["tax.py"]) == ("PRICE = 3\n", "TAX = 1\n")
    assert files.keys() >= {"NOTES.md", "LATE.md", "dist/forced.txt"}

    await asyncio.to_thread(site.merge, pull)
    await all_have_ended(client)

    [task] = await client.list()
    assert len(site.pulls()) == 1 and len(by_bot(site, issue)) == len(by_bot(site, pull)) == 2
    told = "\n".join(model.requests[-1].user_texts)
    for once in ("It should be 2.", "NameError: TAX", "Still too cheap.", "price.py, line 1:\nMake this 3."):
        assert told.count(once) == 1
    assert "By hand.\nPushed before" in model.requests[-1].last_result
    assert not [word for word in ("HIDDEN", "STRANGER", site.token) if word in seen_by(model)]
    assert (await client.actions(task.id))[0].by == "alice"

    temporal = await client.temporal()
    runs = temporal.list_workflows(f"WorkflowId STARTS_WITH '{client.settings.task_queue}/'")
    await replay([history async for history in runs.map_histories()], temporal.data_converter, WORKFLOWS)
