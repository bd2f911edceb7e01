"""A large file of random bytes: written, appended to, edited in place, and restored."""

import asyncio
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.contenders import Outlast
from benchmarks.model import Job
from benchmarks.processes import sampling, until
from benchmarks.results import Result, duration, size, target
from benchmarks.rig import Rig
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots.embedded import object_key

CHANGES = {
    "Write it": "head -c {size} /dev/urandom > large",
    "Append a line": "echo more >> large",
    "Edit in place": "printf edit | dd of=large bs=1 seek=10000000 conv=notrunc",
}


def guest_memory(home: Path) -> int:
    """Of the guest whose workspace is in `home`, if there is one."""
    workspaces = list(home.glob("sandboxes/*/workspace"))
    for process in psutil.process_iter(["name"]):
        with suppress(OSError, psutil.Error):
            if process.info["name"] == "outlast-guest" and any(
                workspace.samefile(f"/proc/{process.pid}/root/workspace") for workspace in workspaces
            ):
                return process.memory_info().rss
    return 0


def added_by_steps(outlast: Outlast, job: Job) -> list[int]:
    task_store, snapshots = TaskStore(outlast.client.store, job.id), outlast.client.snapshots
    sizes = {stored.key: stored.size for stored in task_store.store.list("")}
    needed = [snapshots.objects(task_store.at(2 * pair).workspace) for pair in range(len(CHANGES) + 1)]
    return [
        sum(sizes[object_key(key)] for key in needed[pair + 1] - needed[pair]) for pair in range(len(CHANGES))
    ]


async def run(rig: Rig) -> Result:
    length, outlast = rig.scale(5 * 10**8, quick=2 * 10**7, long=10**9), await Outlast.warmed_up(rig)
    commands = [command.replace("{size}", str(length)) for command in CHANGES.values()]
    job = Job(pairs=len(commands) + 1, commands=[*commands, "stat -c %s large"])
    async with (
        sampling(lambda: outlast.worker.memory, 0.02) as worker,
        sampling(lambda: guest_memory(outlast.directory), 0.1) as guest,
    ):
        await outlast.run(job)
        fork = await outlast.client.fork(job.id, 2 * len(commands))  # Its one command needs a restore.
        await until(lambda: len(rig.arrivals.of(job)) == job.pairs + 3, every_s=0.2)
        assert (await outlast.client.wait(fork)).result == str(length + len("more\n"))

    at, stored = rig.arrivals.of(job), await asyncio.to_thread(added_by_steps, outlast, job)
    in_worker, in_sandbox, edit = max(worker) - worker[0], max(guest), max(stored[1:])
    memory = f"worker {size(in_worker)}, sandbox {size(in_sandbox)}"
    return Result(
        table=[
            ["Change", "The pair", "Stored"],
            *([name, duration(at[n + 1] - at[n]), size(stored[n])] for n, name in enumerate(CHANGES)),
            ["Restore it in a new sandbox", duration(at[-1] - at[-2]), ""],
        ],
        targets=[
            target(
                f"A file of {size(length)}", "under 300 MB added", memory, max(in_worker, in_sandbox) < 3e8
            ),
            target("An append or an edit to it", "stores under 8 MB", size(edit), edit < 8e6),
        ],
    )
