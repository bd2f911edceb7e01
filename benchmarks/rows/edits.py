"""Small changes in Django's tree, and in one ten times larger. Outlast's time is that of a whole pair."""

import asyncio
from pathlib import Path
from statistics import median

from benchmarks.contenders import Outlast
from benchmarks.model import Job
from benchmarks.processes import shell, timed
from benchmarks.results import Result, duration, size, target, times
from benchmarks.rig import Rig
from outlast.manifests import Local, Manifest
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots.embedded import object_key
from tests.support.django_source import django_source

# A different module each time.
ONE_LINE = "sed -i '1i # {n}' $(sed -n {n}p 0/modules)"
CHANGES = {
    "Edit one line": ONE_LINE,
    "Write in a new directory": "mkdir 0/new{n}; echo {n} > 0/new{n}/file",
    "Move a directory": "mv 0/new{n} 0/moved{n}",
    "Edit through a temporary file": "echo {n} > 0/draft; cat 0/draft >> 0/AUTHORS; rm 0/draft",
}
GIT = "git -c user.name=bench -c user.email=bench@example.com -c gc.auto=0 -c commit.gpgsign=false"
COMMIT = f"{GIT} add -A && {GIT} commit -qm step"


async def by_outlast(
    rig: Rig, outlast: Outlast, tree: Path, copies: int, steps: int
) -> tuple[list[float], Job]:
    """The median pair for each kind of change."""
    job = Job(pairs=steps * len(CHANGES), commands=in_order(steps))
    await outlast.run(job, manifest=Manifest({str(copy): Local(tree) for copy in range(copies)}))
    pairs = rig.arrivals.gaps(job)
    return [median(pairs[first : first + steps]) for first in range(0, len(pairs), steps)], job


async def by_git(rig: Rig, tree: Path, steps: int) -> list[float]:
    work = rig.new_directory()
    await shell(f"cp -a {tree} 0; git init -q; {COMMIT}", work)
    await shell("sleep 1; git status --short", work)  # Or git would doubt every file of the last second.
    seconds = [await timed(shell(f"{command}; {COMMIT}", work)) for command in in_order(steps)]
    return [median(seconds[first : first + steps]) for first in range(0, len(seconds), steps)]


def in_order(steps: int) -> list[str]:
    return [command.replace("{n}", str(n + 1)) for command in CHANGES.values() for n in range(steps)]


def written_by_edits(outlast: Outlast, job: Job, steps: int) -> list[list[int]]:
    """For each one-line edit, the sizes of the objects that its checkpoint added."""
    task_store, store = TaskStore(outlast.client.store, job.id), outlast.client.store
    sizes, snapshots = {stored.key: stored.size for stored in store.list("")}, outlast.client.snapshots
    written, known = [], snapshots.objects(task_store.at(0).workspace)
    for step in range(2, 2 * steps + 1, 2):
        needed = snapshots.objects(task_store.at(step).workspace)
        written.append([sizes[key] for key in {task_store.step_key(step), *map(object_key, needed - known)}])
        known |= needed
    return written


async def run(rig: Rig) -> Result:
    tree, (steps, copies) = rig.directory / "django", rig.scale((32, 10), quick=(3, 2), long=(100, 10))
    await shell(f"cp -a {django_source().root} {tree}", rig.directory)
    await shell("find django -name '*.py' -size +0 -printf '0/%p\\n' | sort > modules", tree)
    outlast = await Outlast.warmed_up(rig)
    ours, job = await by_outlast(rig, outlast, tree, 1, steps)
    written = await asyncio.to_thread(written_by_edits, outlast, job, steps)
    ours_larger, _ = await by_outlast(rig, outlast, tree, copies, min(steps, 10))
    git = await by_git(rig, tree, min(steps, 5))

    totals, writes = sorted(map(sum, written)), max(map(len, written))
    over = sum(total > 32_000 for total in totals)
    stored = (
        f"median {size(median(totals))}; {over} of {steps} over, up to {size(totals[-1])}; {writes} writes"
    )
    growth = ours_larger[0] / ours[0]
    others = max(ours_larger[1:]) / ours_larger[0]
    columns = zip(CHANGES, ours, git, ours_larger, strict=True)
    return Result(
        table=[
            ["Change", "Outlast", "git", f"Outlast, tree x{copies}"],
            *([change, *map(duration, seconds)] for change, *seconds in columns),
        ],
        targets=[
            target(
                "A one-line edit in Django", "no slower than git", times(ours[0] / git[0]), ours[0] <= git[0]
            ),
            target("What that edit stores", "at most 32 KB and 3 writes", stored, not over and writes <= 3),
            target(f"The same in a tree x{copies}", "at most twice the time", times(growth), growth <= 2),
            target(
                "A new directory or a temporary file there", "at most 2x an edit", times(others), others <= 2
            ),
        ],
    )
