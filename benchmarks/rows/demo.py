"""From `git clone` to the end of `make demo`, with empty caches as on a new machine."""

import shlex

from benchmarks.processes import shell, timed
from benchmarks.results import ROOT, Result, duration, target
from benchmarks.rig import Rig


async def run(rig: Rig) -> Result:
    work = rig.new_directory()
    caches = rig.scale(f"export XDG_CACHE_HOME={work}/cache", quick="true")
    make = f"unset {' '.join(rig.temporal.env)}; {caches}; OUTLAST_HOME={work}/home make -sC outlast"
    install = await timed(
        shell(f"git clone -q {shlex.quote(str(ROOT))} outlast; {make} .venv/.runtime", work)
    )
    demo = await timed(shell(f"{make} demo </dev/null >/dev/null", work))
    total = install + demo
    return Result(
        table=[["", "Time"], ["Clone and install", duration(install)], ["The demo", duration(demo)]],
        targets=[target("Clone to the end of `make demo`", "40 s", duration(total), total <= 40)],
    )
