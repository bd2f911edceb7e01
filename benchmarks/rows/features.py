"""What people do with a task, through each interface, on a usual task and on one ten times larger."""

import asyncio
import os
import pty
import secrets
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from benchmarks.interfaces import Feature, Interfaces, Rows, side_by_side
from benchmarks.model import Job
from benchmarks.processes import shell, timed, until
from benchmarks.results import ROOT, Result, duration
from benchmarks.rig import Rig
from benchmarks.rows.edits import COMMIT, ONE_LINE
from outlast import Client
from outlast.storage.checkpoints.task_store import TaskStore
from tests.support.django_source import django_source

PAIRS = 40
ONLY_ANSWERS = Job(pairs=0).prompt
REVIEWED = "repo/0/docs/**"


async def checkout(rig: Rig, copies: int) -> Path:
    path, source = rig.new_directory() / "repo", shlex.quote(str(django_source().root))
    path.mkdir()
    copy = f"for n in $(seq 0 {copies - 1}); do cp -a {source} $n; done"
    await shell(f"{copy}; find 0/django -name '*.py' -size +0 > 0/modules; git init -q; {COMMIT}", path)
    return path


def reading(rig: Rig, task: str, pairs: int) -> dict[str, Feature]:
    of = f"?id={task}"
    unedited = f"! head -1 repo/$(sed -n {pairs // 2 + 1}p repo/0/modules) | grep -qx '# [0-9]*'"
    return {
        "Status": Feature(lambda client: client.status(task), f"status {task}", f"task{of}"),
        "The whole log": Feature(lambda client: client.log(task), f"log {task}", f"task/log{of}"),
        "The last request": Feature(lambda client: client.model_request(task), f"request {task}"),
        "The diff": Feature(lambda client: client.diff(task), f"diff {task}", f"task/patch{of}"),
        "The list of files": Feature(lambda client: client.entries(task), route=f"task/files{of}"),
        "All files": Feature(
            lambda client: client.files(task, rig.new_directory()), f"files {task} .", f"task/archive{of}"
        ),
        "`shell`": Feature(None, f"shell {task} -- true"),
        "`bisect`": Feature(None, f"bisect {task} -- sh -c {shlex.quote(unedited)}"),
        "`apply --branch`": Feature(
            lambda client: client.apply(task, branch="by-client"), f"apply {task} --branch by-command"
        ),
    }


@dataclass
class Changing:
    """Each method gets a task or the checkout ready for one feature, and returns that feature."""

    client: Client
    repo: Path
    task: str
    is_applied: bool = False

    async def apply(self, undo: bool = False) -> Feature:
        if self.is_applied != undo:
            await self.client.apply(self.task, undo=not undo)
        self.is_applied = not undo
        command = f"apply {self.task}{' --undo' if undo else ''}"
        return Feature(lambda client: client.apply(self.task, undo=undo), command)

    async def undo(self) -> Feature:
        return await self.apply(undo=True)

    async def follow_up(self) -> Feature:
        task = self.task
        return Feature(
            lambda client: client.resume(task, "More."),
            *(f"resume {task} More.", f"task/resume?id={task}", {"message": "More."}),
            until_ended=task,
        )

    async def sync(self) -> Feature:
        await shell("echo by hand >> 0/AUTHORS", self.repo)
        task = self.task
        return Feature(
            lambda client: client.resume(task, "More.", sync=True),
            f"resume {task} More. --sync",
            until_ended=task,
        )

    async def fork(self) -> Feature:
        """From just before the last command."""
        task, fork = self.task, secrets.token_hex(6)
        step = max(entry.step for entry in await self.client.log(task) if entry.call) - 1
        return Feature(
            lambda client: client.fork(task, step, id=fork),
            *(f"fork {task} --step {step} --id {fork}", f"task/fork?id={task}", {"step": step, "id": fork}),
            until_ended=fork,
        )

    async def approve_review(self) -> Feature:
        task = await self._started("echo more >> repo/0/docs/index.txt")
        while not (approvals := (await self.client.status(task)).approvals):
            await asyncio.sleep(0.05)
        approval = approvals[0].id
        return Feature(
            lambda client: client.approve(task, approval),
            *(
                f"approve {task} {approval}",
                f"task/decide?id={task}",
                {"approval": approval, "approved": True},
            ),
            until_ended=task,
        )

    async def interrupt(self) -> Feature:
        task = await self._in_a_long_command()
        return Feature(
            lambda client: client.say(task, "Stop.", interrupt=True),
            *(f"say {task} Stop. --interrupt", f"task/say?id={task}", {"text": "Stop.", "interrupt": True}),
            until_ended=task,
        )

    async def cancel(self) -> Feature:
        task = await self._in_a_long_command()
        return Feature(
            lambda client: client.cancel(task), f"cancel {task}", f"task/cancel?id={task}", {}, task
        )

    async def delete(self) -> Feature:
        await self.client.wait(task := await self._started("true"))
        return Feature(lambda client: client.delete(task), f"delete {task}", f"task/delete?id={task}", {})

    async def _in_a_long_command(self) -> str:
        task = await self._started("echo begun; sleep 600")
        await until(TaskStore(self.client.store, task).live, every_s=0.1)
        return task

    async def _started(self, command: str) -> str:
        return await self.client.start(Job(pairs=1, commands=[command]).prompt, files=[self.repo])


async def upload(interfaces: Interfaces, repo: Path) -> list[str]:
    """The checkout's files, without its `.git`, as a browser sends a folder."""
    paths = (path for path in repo.glob("[0-9]*/**/*") if path.is_file())
    files = [("tree", (quote(str(path.relative_to(repo.parent))), path.read_bytes())) for path in paths]
    request = interfaces.http.build_request("POST", "tasks", data={"prompt": ONLY_ANSWERS}, files=files)
    body = request.read()  # Encoding the form is the sender's work.

    async def send() -> None:
        (await interfaces.http.post("tasks", content=body, headers=request.headers)).raise_for_status()

    return ["", "", duration(await timed(send()))]


def chat_until_answered(repo: Path) -> None:
    screen, terminal = pty.openpty()
    command = [sys.executable, ROOT / "starter.py", "chat", ONLY_ANSWERS]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen(command, cwd=repo, env=os.environ | {"TERM": "xterm"}, **streams) as chat:
        os.close(terminal)
        shown = b""
        while b"Done." not in shown:
            shown += os.read(screen, 2**16)
        chat.terminate()
    os.close(screen)


async def measure(rig: Rig, interfaces: Interfaces, scale: int) -> Rows:
    job = Job(pairs=rig.scale(PAIRS, quick=2) * scale, commands=[f"cd repo; {ONE_LINE}; printf %04095d 1"])
    client, repo = interfaces.outlast.client, await checkout(rig, scale)
    start = Feature(lambda client: client.start(job.prompt, id=job.id, files=[repo]))
    rows = {"Attach and start": await interfaces.time(start)}
    await client.wait(job.id)
    rows["Attach again, and run"] = await interfaces.time(
        Feature(
            lambda client: client.run(ONLY_ANSWERS, files=[repo]),
            f"run {shlex.quote(ONLY_ANSWERS)} --file {repo}",
        )
    )
    rows["Upload and start"] = await upload(interfaces, repo)
    rows["`chat`, to its first answer"] = [
        "",
        duration(await timed(asyncio.to_thread(chat_until_answered, repo))),
        "",
    ]
    for name, feature in reading(rig, job.id, job.pairs).items():
        rows[name] = await interfaces.time(feature)
    changing = Changing(client, repo, job.id)
    for name, set_up in {
        "`apply`": changing.apply,
        "`apply --undo`": changing.undo,
        "A fork, to its end": changing.fork,
        "A follow-up, to its end": changing.follow_up,
        "The same with `--sync`": changing.sync,
        "A review's approval, to the end": changing.approve_review,
        "An interrupt, to the end": changing.interrupt,
        "A cancel, to the end": changing.cancel,
        "`delete`": changing.delete,
    }.items():
        rows[name] = await interfaces.time_anew(set_up)
    return rows


async def run(rig: Rig) -> Result:
    interfaces, larger = await Interfaces.start(rig, REVIEWED=REVIEWED), rig.scale(10, quick=2)
    return side_by_side(await measure(rig, interfaces, 1), await measure(rig, interfaces, larger), larger)
