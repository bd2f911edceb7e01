"""Many tasks that start from Django's tree."""

from benchmarks.contenders import Outlast
from benchmarks.model import Job
from benchmarks.results import Result, size, target
from benchmarks.rig import Rig
from outlast.storage.snapshots.objects import SHARED
from outlast.storage.stores.keys import TASKS
from tests.support.django_source import django_source


async def run(rig: Rig) -> Result:
    tasks, outlast = rig.scale(8, quick=2, long=100), await Outlast.warmed_up(rig)
    table, content = [["Tasks", "Shared content", "The tasks' own folders"]], []
    for count in range(1, tasks + 1):
        await outlast.run(Job(pairs=0), files=[django_source().root])
        if count in (1, tasks):
            content.append(outlast.stored_bytes(SHARED))
            table.append([str(count), size(content[-1]), size(outlast.stored_bytes(TASKS))])
    measured = f"{size(content[0])} for one, {size(content[1])} for all"
    work = f"{tasks} tasks from one repository"
    return Result(
        table=table, targets=[target(work, "content stored once", measured, content[0] == content[1])]
    )
