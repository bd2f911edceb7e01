"""Attaching a large project for the first time, and again after one edit."""

import asyncio
import os
from pathlib import Path
from statistics import median
from unittest.mock import patch

from benchmarks.processes import shell, timed
from benchmarks.results import Result, duration, target, times
from benchmarks.rig import Rig
from benchmarks.rows.edits import COMMIT
from outlast.manifests import Manifest
from outlast.manifests.resolve import resolve
from outlast.manifests.reuse import SETTLED_NS
from outlast.storage.snapshots import Snapshots
from outlast.storage.stores import open_store
from tests.support.django_source import django_source


def build(tree: Path, files: int) -> None:
    """Django's small files, ten to a directory. Each gets a last line of its own, so that all differ."""
    paths = sorted(path for path in django_source().root.rglob("*") if path.is_file())
    texts = [path.read_bytes() for path in paths if path.stat().st_size < 50_000]
    for number in range(files):
        file = tree / f"package{number // 200}/folder{number // 10}/file{number}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(texts[number % len(texts)] + b"\n# %d\n" % number)


def attach(tree: Path, store_url: str, task: str) -> None:
    store = open_store(store_url)  # Nothing is kept in memory, as between two commands.
    resolve(Manifest.of_files([tree]), task, Snapshots(store), store)


async def run(rig: Rig) -> Result:
    tree, (files, rounds) = rig.new_directory() / "project", rig.scale((60_000, 3), quick=(2_000, 1))
    rig.cleanup.enter_context(patch.dict(os.environ, OUTLAST_HOME=str(rig.new_directory())))
    await asyncio.to_thread(build, tree, files)
    table, targets = [[f"{files:,} files", "The first time", "Again, after one edit"]], []
    for kind, preparation in {
        "A folder": "true",
        "A checkout": f"git init -q; {COMMIT}; git repack -qad",
    }.items():
        await shell(f"{preparation}; sync", tree)
        await asyncio.sleep(SETTLED_NS / 1e9)
        first, again = [], []
        for _ in range(rounds):
            store = rig.new_store()
            first.append(await timed(asyncio.to_thread(attach, tree, store, "first")))
            await shell("echo edited >> package0/folder0/file0.py", tree)
            again.append(await timed(asyncio.to_thread(attach, tree, store, "second")))
        ratio = median(again) / median(first)
        table.append([kind, duration(median(first)), duration(median(again))])
        targets.append(
            target(f"{kind}, attached again", "a fifth of the first time", times(ratio), ratio <= 0.2)
        )
    return Result(table=table, targets=targets)
