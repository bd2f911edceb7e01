"""Commands with nothing configured, in a home whose tasks have ended."""

import os
import subprocess
import sys
import time
from statistics import median

from benchmarks.model import Job
from benchmarks.results import ROOT, Result, duration, target
from benchmarks.rig import Rig

SDKS = ("temporalio", "openai", "modal", "boto3")


def imports_of_help() -> set[str]:
    command = [sys.executable, "-X", "importtime", "starter.py", "--help"]
    log = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip() for line in log.splitlines()}


async def run(rig: Rig) -> Result:
    home = rig.new_directory()
    variables = {name: value for name, value in os.environ.items() if name not in rig.temporal.env}

    def seconds_of(*arguments: str) -> float:
        began = time.monotonic()
        command, env = (
            [sys.executable, ROOT / "starter.py", *arguments],
            variables | {"OUTLAST_HOME": str(home)},
        )
        subprocess.run(command, cwd=home, env=env, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        return time.monotonic() - began

    seconds = {
        command: median(seconds_of(command, *arguments) for _ in range(rig.scale(3, quick=1)))
        for command, *arguments in (["run", Job(pairs=1).prompt], ["list"], ["approvals"], ["--help"])
    }
    slowest, loaded = max(seconds["list"], seconds["approvals"]), sorted(imports_of_help() & set(SDKS))
    return Result(
        table=[
            ["Command", "Time"],
            *([f"`outlast {name}`", duration(took)] for name, took in seconds.items()),
        ],
        targets=[
            target(
                "`outlast run`, with nothing configured", "2 s", duration(seconds["run"]), seconds["run"] <= 2
            ),
            target("`list` or `approvals`, with nothing configured", "1 s", duration(slowest), slowest <= 1),
            target("`outlast --help`", "imports no SDK", ", ".join(loaded) or "none", not loaded),
        ],
    )
