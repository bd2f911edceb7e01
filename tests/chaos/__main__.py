"""Runs tasks while killing things at random, and compares each with an undisturbed run."""

import argparse
import asyncio
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from temporalio.runtime import Runtime, TelemetryConfig

from outlast.harnesses import HARNESSES
from tests.chaos.faults import WEIGHTS
from tests.chaos.run import UNEXPECTED, Options, Report, run
from tests.conftest import ACCOUNT_PREFIXES, QUIET
from tests.support.servers import Minio, Temporal


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, nargs="+", default=[Options.seed], help="a run for each")
    parser.add_argument("--faults", type=int, default=Options.faults, help="how many in a run, at least")
    parser.add_argument("--tasks", type=int, default=Options.tasks, help="how many at a time")
    parser.add_argument("--minutes", type=float, default=Options.minutes, help="deal no faults after this")
    parser.add_argument("--kinds", nargs="+", choices=WEIGHTS, default=Options.kinds, metavar="KIND")
    parser.add_argument("--harness", choices=HARNESSES, help="let this program run the agents' loop")
    given = vars(parser.parse_args())
    if min(given["faults"], given["tasks"]) < 1:
        parser.error("--faults and --tasks must be at least 1")

    for name in [name for name in os.environ if name.startswith(ACCOUNT_PREFIXES)]:
        del os.environ[name]
    total, began, seeds = Report(), time.monotonic(), given.pop("seed")
    # A run spends much of its time on timeouts, so one does not keep two cores busy.
    with ProcessPoolExecutor(min(len(seeds), os.cpu_count()), initializer=silence_client) as processes:
        for report in processes.map(run_on_new_servers, [Options(seed=seed, **given) for seed in seeds]):
            total.faults.update(report.faults)
            total.seen.update(report.seen)
            total.problems += report.problems

    print(f"{total.faults.total()} faults in {time.monotonic() - began:.0f} s")
    for name, count in [*total.faults.most_common(), *total.seen.items()]:
        print(f"{count:7} {name.replace('_', ' ')}")
    if total.problems:
        sys.exit("\n".join([*total.problems, f"{len(total.problems)} problems"]))
    print("Nothing lost, doubled, damaged, stuck or leaked.")


def silence_client():
    """It would log every retry while Temporal is down."""
    Runtime.set_default(Runtime(telemetry=TelemetryConfig(logging=None)))


def run_on_new_servers(options):
    directory = Path(tempfile.mkdtemp(prefix="outlast-chaos-"))
    print(f"Seed {options.seed}, {options.faults} faults. Logs are in {directory}", flush=True)
    with Temporal(directory / "temporal") as temporal, Minio(directory / "minio") as minio:
        os.environ.update(QUIET | temporal.env | minio.env)
        report = asyncio.run(run(options, directory, temporal, minio))
    print(f"Seed {options.seed}: {report.faults.total()} faults, {len(report.problems)} problems", flush=True)
    if not (report.problems or report.seen[UNEXPECTED]):
        shutil.rmtree(directory)
    return report


if __name__ == "__main__":
    main()
