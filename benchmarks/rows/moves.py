"""A merge of files that one side has moved and the other has edited, beside git's own merge."""

import asyncio
from collections.abc import Iterator
from statistics import median

from benchmarks.processes import shell, timed
from benchmarks.results import Result, duration, times
from benchmarks.rig import Rig
from benchmarks.rows.edits import COMMIT, GIT
from outlast.storage.snapshots import Change, Snapshot, Snapshots
from outlast.storage.snapshots.disk import read_path
from outlast.storage.stores import open_store

MOVE, EDIT = "mv old new", "find old -type f -exec sed -i '5s/.*/edited/' {} +"


def files_in(snapshots: Snapshots, snapshot: Snapshot) -> dict[str, bytes]:
    paths = (path for path, entry in snapshots.entries(snapshot).items() if entry.kind == "file")
    return {path: b"".join(snapshots.read(snapshot, path)) for path in paths}


async def run(rig: Rig) -> Result:
    tree, (files, rounds) = rig.new_directory(), rig.scale((4_000, 3), quick=(200, 1))
    for number in range(files):
        file = tree / f"old/package{number % 40}/module{number}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(f"value_{number}_{line} = {line}\n" for line in range(40)))

    def read(folder: str) -> Iterator[Change]:
        paths = sorted((tree / folder).rglob("*.py"))
        return filter(None, (read_path(str(path), str(path.relative_to(tree)), "") for path in paths))

    snapshots = Snapshots(open_store(url := rig.new_store()))
    base = snapshots.extend("lead", Snapshot(), read("old"))
    await shell(f"git init -q -b moved; {COMMIT}; git switch -qc edited; {EDIT}; {COMMIT}", tree)
    theirs = snapshots.extend("child", base, read("old"))
    await shell(f"git switch -q moved; {MOVE}; {COMMIT}; git tag before", tree)
    ours = snapshots.extend("lead", base, [Change("old", "gone"), *read("new")])

    def merge() -> Snapshot:  # Nothing is in memory, as for git.
        return Snapshots(open_store(url)).merge("lead", base, ours, theirs, "child").snapshot

    by_outlast, by_git = [], []
    for _ in range(rounds):
        by_outlast.append(await timed(asyncio.to_thread(merge)))
        await shell("git reset -q --hard before", tree)
        by_git.append(await timed(shell(f"{GIT} merge -q --no-edit edited", tree)))
    on_disk = {str(path.relative_to(tree)): path.read_bytes() for path in tree.rglob("*.py")}
    assert files_in(snapshots, merge()) == on_disk

    own_s, git_s = median(by_outlast), median(by_git)
    row = [f"{files:,}", duration(own_s), duration(git_s), times(own_s / git_s)]
    return Result(table=[["Files", "Outlast", "git merge", "Ratio"], row])
