"""What people do with an ended task, through each interface, on a usual task and on one ten times larger."""

import os
import secrets
import shlex
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import httpx2

from benchmarks.contenders import Outlast
from benchmarks.model import Job
from benchmarks.processes import shell, timed
from benchmarks.results import ROOT, Result, duration
from benchmarks.rig import Rig
from benchmarks.rows.edits import COMMIT, ONE_LINE
from outlast import Client
from tests.support.django_source import django_source
from tests.support.servers import HOST, free_port

PAIRS = 40


class Feature(NamedTuple):
    call: Callable[[Client, str, Path], Awaitable[object]] | None
    """Gets the task's id and an empty directory."""
    command: str
    route: str = ""


FEATURES = {
    "Status": Feature(lambda client, task, _: client.status(task), "status {task}", "task"),
    "The whole log": Feature(lambda client, task, _: client.log(task), "log {task}", "task/log"),
    "The last request": Feature(lambda client, task, _: client.model_request(task), "request {task}"),
    "The diff": Feature(lambda client, task, _: client.diff(task), "diff {task}", "task/patch"),
    "All files": Feature(lambda client, task, to: client.files(task, to), "files {task} .", "task/archive"),
    "`apply --branch`": Feature(
        lambda client, task, _: client.apply(task, branch="by-client"), "apply {task} --branch by-command"
    ),
    "`apply`": Feature(None, "apply {task}"),
    "`shell`": Feature(None, "shell {task} -- true"),
}


async def checkout(rig: Rig, copies: int) -> Path:
    path, source = rig.new_directory() / "repo", shlex.quote(str(django_source().root))
    path.mkdir()
    copy = f"for n in $(seq 0 {copies - 1}); do cp -a {source} $n; done"
    await shell(f"{copy}; find 0/django -name '*.py' -size +0 > 0/modules; git init -q; {COMMIT}", path)
    return path


async def measure(rig: Rig, outlast: Outlast, desk: httpx2.AsyncClient, scale: int) -> dict[str, list[str]]:
    """By feature: the time through a new `Client`, through a command, and over HTTP."""
    job = Job(pairs=rig.scale(PAIRS, quick=2) * scale, commands=[f"cd repo; {ONE_LINE}; printf %04095d 1"])
    files = [await checkout(rig, scale)]
    starting = await timed(outlast.client.start(job.prompt, id=job.id, files=files))
    rows = {"Attach and start": [duration(starting), "", ""]}
    await outlast.client.wait(job.id)

    async def get(route: str) -> None:
        (await desk.get(route, params={"id": job.id})).raise_for_status()

    for name, (call, command, route) in FEATURES.items():
        line = f"{sys.executable} {ROOT / 'starter.py'} {command.format(task=job.id)} >/dev/null 2>&1"
        ways = (
            call and call(Client(outlast.settings), job.id, rig.new_directory()),
            shell(line, rig.new_directory()),
            route and get(route),
        )
        rows[name] = [duration(await timed(way)) if way else "" for way in ways]
    return rows


async def run(rig: Rig) -> Result:
    outlast, port, token = await Outlast.warmed_up(rig), free_port(), secrets.token_hex()
    settings, larger = outlast.settings, rig.scale(10, quick=2)
    place = {"OUTLAST_HOME": str(settings.home), "OUTLAST_STORE": settings.store_url}
    rig.cleanup.enter_context(patch.dict(os.environ, place, OUTLAST_TASK_QUEUE=outlast.queue))
    serve = [sys.executable, "starter.py", "serve", "--port", str(port)]
    await rig.start(serve, ready="Desk", OUTLAST_TOKENS=f"bench:{token}")
    headers = {"Authorization": f"Bearer {token}"}
    async with httpx2.AsyncClient(
        base_url=f"http://{HOST}:{port}/api/", headers=headers, timeout=600
    ) as desk:
        usual, large = [await measure(rig, outlast, desk, scale) for scale in (1, larger)]
    ways = ["`Client`", "Command", "HTTP"]
    return Result(
        table=[
            ["", *ways, *(f"{way}, x{larger}" for way in ways)],
            *([name, *usual[name], *large[name]] for name in usual),
        ]
    )
