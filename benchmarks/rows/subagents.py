"""Eight sub-agents that each edit one line, in Django's tree and in a tree of only those files."""

import shutil
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.contenders import Outlast
from benchmarks.model import Job
from benchmarks.results import Result, duration, size, target, times
from benchmarks.rig import Rig
from outlast.manifests import Local, Manifest
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots.objects import SHARED
from outlast.storage.stores.keys import TASKS
from tests.support.django_source import django_source

NAMES = ("cache", "crypto", "dates", "encoding", "html", "http", "text", "timezone")
FILES = [f"django/utils/{name}.py" for name in NAMES]


class Team(Outlast):
    app = "outlast_team.py"


class FanOut(NamedTuple):
    seconds: float
    merge_s: float
    """The median of the lead's steps that each merge one child."""
    shared_bytes: int
    other_bytes: int


async def fan_out(rig: Rig, team: Team, tree: Path) -> FanOut:
    edits = [Job(pairs=1, commands=[f"sed -i '1i # edited' repo/{path}"]) for path in FILES]
    job = Job(pairs=1, delegates=edits, commands=["grep -lx '# edited' repo/django/utils/*.py | wc -l"])
    manifest = Manifest({"repo": Local(tree)})
    await team.run(Job(pairs=0), manifest=manifest)  # The tree's own content is not what is measured.
    shared, own = team.stored_bytes(SHARED), team.stored_bytes(TASKS)
    assert await team.run(job, manifest=manifest) == str(len(FILES))
    merges = [checkpoint.at for checkpoint in TaskStore(team.client.store, job.id).between(2, len(FILES) + 1)]
    merge_s = median((later - earlier).total_seconds() for earlier, later in pairwise(merges))
    added = team.stored_bytes(SHARED) - shared, team.stored_bytes(TASKS) - own
    return FanOut(rig.arrivals.gaps(job)[0], merge_s, *added)


async def run(rig: Rig) -> Result:
    django, small = django_source().root, rig.new_directory()
    for path in FILES:
        (small / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(django / path, small / path)
    team = await Team.warmed_up(rig)
    found = {"Only those files": await fan_out(rig, team, small), "Django": await fan_out(rig, team, django)}
    (_, small_merge, _, _), (_, merge, shared, _) = found.values()
    return Result(
        table=[
            [
                "Tree",
                "All eight",
                "A merge, with its step",
                "Shared content added",
                "Tasks' folders",
            ],
            *([name, *map(duration, row[:2]), *map(size, row[2:])] for name, row in found.items()),
        ],
        targets=[
            target("Eight sub-agents on Django", "no content stored again", size(shared), not shared),
            target(
                "Their merge",
                "at most 2x that in a tiny tree",
                times(merge / small_merge),
                merge <= 2 * small_merge,
            ),
        ],
    )
