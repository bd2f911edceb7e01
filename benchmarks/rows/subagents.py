"""Eight sub-agents that each edit one line, in Django's tree and in a tree of only those files."""

import shutil
from pathlib import Path

from benchmarks.contenders import Outlast
from benchmarks.model import Job
from benchmarks.results import Result, duration, size, target, times
from benchmarks.rig import Rig
from outlast.manifests import Local, Manifest
from outlast.storage.snapshots.objects import SHARED
from outlast.storage.stores.keys import TASKS
from tests.support.django_source import django_source

NAMES = ("cache", "crypto", "dates", "encoding", "html", "http", "text", "timezone")
FILES = [f"django/utils/{name}.py" for name in NAMES]


class Team(Outlast):
    app = "outlast_team.py"


async def fan_out(rig: Rig, team: Team, tree: Path) -> tuple[float, float, int, int]:
    """The time in all and after the last child's last request, and the shared and other bytes added."""
    edits = [Job(pairs=1, commands=[f"sed -i '1i # edited' repo/{path}"]) for path in FILES]
    job = Job(pairs=1, delegates=edits, commands=["grep -lx '# edited' repo/django/utils/*.py | wc -l"])
    manifest = Manifest({"repo": Local(tree)})
    await team.run(Job(pairs=0), manifest=manifest)  # The tree's own content is not what is measured.
    shared, own = team.stored_bytes(SHARED), team.stored_bytes(TASKS)
    assert await team.run(job, manifest=manifest) == str(len(FILES))
    asked, merged = rig.arrivals.of(job)[:2]
    finished = max(rig.arrivals.of(edit)[-1] for edit in edits)
    return (
        merged - asked,
        merged - finished,
        team.stored_bytes(SHARED) - shared,
        team.stored_bytes(TASKS) - own,
    )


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
                "Last child to the lead's request",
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
