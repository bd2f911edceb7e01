"""The worker is killed during command 5 of 10. Command i appends i to a file."""

import asyncio
import time
from typing import NamedTuple

from benchmarks.contenders import Contender, Dbos, LangGraph, Outlast, Plugin
from benchmarks.model import Job
from benchmarks.processes import until
from benchmarks.results import Result, Target, duration, target
from benchmarks.rig import Rig

APPEND = "echo {n} >> numbers"
COMMANDS = [*[APPEND] * 4, f"{APPEND}; sleep 2", *[APPEND] * 5, "echo $(cat numbers)"]
RIGHT = "1 2 3 4 5 6 7 8 9 10"
PLUGIN_TIMEOUT_S = 10
GIVE_UP_S = 20


class Recovery(NamedTuple):
    file: str
    """At the end."""
    after_kill_s: float | None = None
    after_restart_s: float | None = None
    """To the next request to the model, from when the new worker is up."""


async def crash(rig: Rig, kind: type[Contender], lose_files: bool) -> Recovery:
    contender = await kind.warmed_up(rig, COMMAND_TIMEOUT_S=str(PLUGIN_TIMEOUT_S))
    job = Job(pairs=len(COMMANDS), commands=COMMANDS)
    answer = asyncio.create_task(contender.run(job))
    await until(lambda: len(rig.arrivals.of(job)) == 5)
    await asyncio.sleep(1)  # Halfway through the command.
    contender.worker.kill()
    killed_at = time.monotonic()
    if lose_files:
        await asyncio.to_thread(contender.lose_files)
    await contender.worker.start()
    up_at = time.monotonic()
    try:
        file = await asyncio.wait_for(answer, GIVE_UP_S)
    except TimeoutError:
        return Recovery(f"not finished after {GIVE_UP_S} s")
    finally:
        contender.worker.kill()
    went_on_at = rig.arrivals.of(job)[5]
    return Recovery(f"`{file}`", went_on_at - killed_at, max(0, went_on_at - up_at))


async def run(rig: Rig) -> Result:
    losses, found = {"the worker": False, "the worker and its files": True}, {}
    for kind in rig.scale((Outlast, Plugin, Dbos, LangGraph), quick=(Outlast, Dbos)):
        crashes = [crash(rig, kind, lose_files) for lose_files in losses.values()]
        # The plugin's two only wait for its timeout.
        recoveries = await asyncio.gather(*crashes) if kind is Plugin else [await each for each in crashes]
        found[kind] = dict(zip(losses, recoveries, strict=True))

    def judged(work: str, goal: str, file: str, seconds: float | None, limit_s: float) -> Target:
        is_right = file == f"`{RIGHT}`"
        measured = f"{'right' if is_right else 'wrong'}, {duration(seconds or 0)}"
        return target(work, f"the right file; {goal}", measured, is_right and (seconds or 0) <= limit_s)

    kept, lost = found[Outlast].values()
    return Result(
        table=[
            ["", "What is lost", "The file at the end", "Next request after the kill", "After the restart"],
            *(
                [kind.name, loss, file, *("" if took is None else duration(took) for took in seconds)]
                for loss in losses
                for kind in found
                for file, *seconds in [found[kind][loss]]
            ),
        ],
        targets=[
            judged(
                "`kill -9`, and a restart", "goes on within 1 s of it", kept.file, kept.after_restart_s, 1
            ),
            judged("The same with its files lost", "goes on within 12 s", lost.file, lost.after_kill_s, 12),
        ],
    )
