"""Django's tree from a sandbox into the store and back, beside `tar --zstd` and the transfer of its file."""

import asyncio
import gc
import os
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.processes import shell, timed
from benchmarks.results import Result, duration, size, target, times
from benchmarks.rig import Rig
from benchmarks.workbench import TASK, workbench
from outlast.storage.snapshots import Snapshot, Snapshots
from outlast.storage.stores import Store
from tests.support.django_source import django_source

FIRST, RESTORE, LATER = "First snapshot", "Cold restore", "Restore after 1,000 edits"
GOALS = {FIRST: 1.5, RESTORE: 2}


async def pack(tree: Path, archive: Path, store: Store) -> None:
    await shell(f"tar --zstd -cf {archive} .", tree)
    await asyncio.to_thread(store.put, "tree", archive.read_bytes())


async def unpack(store: Store, archive: Path, destination: Path) -> None:
    archive.write_bytes(await asyncio.to_thread(store.get, "tree") or b"")
    await shell(f"tar --zstd -xf {archive}", destination)


def edited(snapshots: Snapshots, snapshot: Snapshot, tree: Path) -> Snapshot:
    """One checkpoint for each of 1,000 modules."""
    for path in [path for path in snapshots.entries(snapshot) if path.endswith(".py")][:1000]:
        snapshot = snapshots.write_files(TASK, snapshot, {path: (tree / path).read_bytes() + b"# edited\n"})
    return snapshot


async def run(rig: Rig) -> Result:
    tree, archive, rounds = (
        django_source().root,
        rig.directory / "tree.tar.zst",
        rig.scale(3, quick=1, long=5),
    )
    ours: dict[str, list[float]] = defaultdict(list)
    tar: dict[str, list[float]] = defaultdict(list)
    traffic: dict[str, tuple[int, int]] = {}
    for _ in range(rounds):
        store = rig.new_store()
        async with workbench(rig, store) as bench:
            gc.freeze()  # A worker does these two.
            gc.set_threshold(50_000)
            await bench.load(Snapshot())
            await shell(
                f"cp -a {tree}/. .; chown -R --reference=../tmp .; chmod 700 .; sync", bench.workspace
            )
            ours[FIRST].append(await timed(bench.run("true")))
            traffic[FIRST], first = (bench.meter.requests, bench.meter["bytes_written"]), bench.snapshot
            tar[FIRST].append(await timed(pack(bench.workspace, archive, bench.snapshots.store)))
    later = await asyncio.to_thread(edited, bench.snapshots, first, tree)

    for _ in range(rounds):
        # The sandboxes stay until the end, since a disk is slow to reuse what was just deleted.
        for work, snapshot in [(RESTORE, first), (LATER, later)]:
            bench = await rig.cleanup.enter_async_context(workbench(rig, store))
            os.sync()
            ours[work].append(await timed(bench.load(snapshot)))
            traffic[work] = bench.meter.requests, bench.meter["bytes_read"]
        os.sync()
        tar[RESTORE].append(await timed(unpack(bench.snapshots.store, archive, rig.new_directory())))

    table, targets = [["", "Outlast", "Requests", "Bytes moved", "`tar --zstd` and its transfer"]], []
    for work, (requests, moved) in traffic.items():
        floor = duration(median(tar[work])) if tar[work] else ""
        table.append([work, duration(median(ours[work])), str(requests), size(moved), floor])
        if work in GOALS:
            ratio, goal = (
                median(ours[work]) / median(tar[work]),
                f"at most {GOALS[work]}x tar; under 50 requests",
            )
            measured = f"{times(ratio)}; {requests} requests"
            targets.append(
                target(f"{work} of Django", goal, measured, ratio <= GOALS[work] and requests < 50)
            )
    ageing = median(ours[LATER]) / median(ours[RESTORE])
    targets.append(target(LATER, "at most 1.5x a fresh restore", times(ageing), ageing <= 1.5))
    return Result(table=table, targets=targets)
