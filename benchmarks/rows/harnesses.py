"""The wait that Outlast adds to a step of Codex and of Claude Code, beside the same program run bare."""

import asyncio
import os
import subprocess
import sys
from statistics import median

from benchmarks.contenders import WORKERS, Outlast
from benchmarks.model import Job
from benchmarks.results import ROOT, Result, duration, target
from benchmarks.rig import FAR, NEAR, Distance, Rig
from outlast.core import programs
from outlast.harnesses import HARNESSES
from tests.support.harnesses import path_with

THINK_S = 0.5
TARGETS_S = {"codex": 0.05, "claude": 0.12}


class OutlastWithHarness(Outlast):
    app = "outlast_harness.py"


async def run(rig: Rig) -> Result:
    table, targets = [["", "Bare", "Added, on loopback", "Added, far"]], []
    for name, harness in HARNESSES.items():
        rig.versions[harness.title] = harness.tested_version
        bare = await _bare(rig, name)
        near, far = [await _durable(rig, name, distance) - bare for distance in (NEAR, FAR)]
        table.append([harness.title, *map(duration, (bare, near, far))])
        goal = TARGETS_S[name]
        targets += [
            target(
                f"Added to a step of {harness.title}, {where}", duration(goal), duration(added), added <= goal
            )
            for where, added in [("on loopback", near), ("far", far)]
        ]
    return Result(table=table, targets=targets)


def _job(rig: Rig) -> Job:
    return Job(pairs=rig.scale(20, quick=3), think_s=THINK_S)


async def _durable(rig: Rig, name: str, distance: Distance) -> float:
    job, model = _job(rig), os.environ["OPENAI_BASE_URL"].removesuffix("/v1")
    variables = {"HARNESS": name, "PATH": path_with(name), "ANTHROPIC_BASE_URL": model}
    outlast = await OutlastWithHarness.warmed_up(rig, distance, **variables)
    await outlast.run(job)
    outlast.worker.kill()
    return median(rig.arrivals.gaps(job)) - THINK_S


async def _bare(rig: Rig, name: str) -> float:
    job, directory, notes = _job(rig), rig.new_directory(), rig.directory / "arrivals"
    (directory / "home").mkdir()
    (directory / "workspace").mkdir()
    jail = [programs.find("bwrap"), "--unshare-all", "--die-with-parent", "--ro-bind", "/", "/"]
    jail += ["--dev", "/dev", "--proc", "/proc", "--bind", directory, directory, "--bind", notes, notes]
    await asyncio.to_thread(
        subprocess.run,
        [*jail, sys.executable, WORKERS / "bare_harness.py", name, job.prompt, notes],
        cwd=directory / "workspace",
        env={"PATH": path_with(name), "PYTHONPATH": ROOT, "HOME": directory / "home", "TMPDIR": directory},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        check=True,
    )
    return median(rig.arrivals.gaps(job)) - THINK_S
