"""A second task on a Node and a Python project, beside the time of installing from an index on loopback."""

import time
from pathlib import Path

from benchmarks.contenders import Outlast
from benchmarks.model import Job
from benchmarks.results import Result, duration, target, times
from benchmarks.rig import Rig
from tests.support import package_indexes as indexes
from tests.support.web_server import WebServer

NODE_PACKAGES = ("express@4.21.2", "eslint@8.57.1", "typescript@5.6.3", "webpack@5.97.1", "lodash@4.17.21")


class Prepared(Outlast):
    app = "outlast_prepared.py"


def node(project: Path, index: WebServer) -> tuple[str, str]:
    """Returns the command that installs, and a quick one that needs what it installed."""
    indexes.npm_project(project, index, *NODE_PACKAGES)
    return "npm ci --prefix project", "ls project/node_modules/express/index.js"


def flask(project: Path, index: WebServer) -> tuple[str, str]:
    indexes.unpack_flask(project)
    url = indexes.publish_wheels(index, indexes.downloaded(*indexes.FOR_FLASKS_TESTS).iterdir())
    install = f"cd project && python3 -m venv .venv && .venv/bin/pip install -q -i {url} -e . pytest"
    return install, "ls project/.venv/bin/pytest"


async def run(rig: Rig) -> Result:
    table, targets = [["", "The install", "First task", "Second task", "Its requests to the index"]], []
    for name, make in {"Node": node, "Python": flask}.items():
        index = rig.cleanup.enter_context(WebServer(rig.new_directory()))
        project = rig.new_directory() / "project"
        install, use = make(project, index)
        outlast = await Prepared.warmed_up(rig, INDEX=index.host, INSTALL=install)
        timed_install = Job(pairs=1, commands=[f"TIMEFORMAT=%R; time ({install} >/dev/null)"])
        install_s, seconds = float(await outlast.run(timed_install, files=[project])), []
        for _ in range(2):
            job, requests = Job(pairs=1, commands=[use]), len(index.received)
            await outlast.client.start(job.prompt, id=job.id, files=[project], agent="prepared")
            began, status = time.monotonic(), await outlast.client.wait(job.id)
            assert status.result == use.removeprefix("ls "), status
            seconds.append(rig.arrivals.of(job)[1] - began)
        outlast.worker.kill()
        requests, share = len(index.received) - requests, seconds[1] / install_s
        table.append([name, duration(install_s), *map(duration, seconds), str(requests)])
        goal, measured = "a fifth of the install; no request", f"{times(share)}; {requests}"
        targets.append(
            target(f"A second task on a {name} project", goal, measured, share <= 0.2 and not requests)
        )
    return Result(table=table, targets=targets)
