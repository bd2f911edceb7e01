"""A chaos run: each plan once in peace, and then again and again under faults."""

import asyncio
import itertools
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from outlast.core.errors import Outage
from outlast.temporal.rpc import open_status
from tests.chaos.faults import HOMES, WEIGHTS, Faults
from tests.chaos.plans import plan
from tests.recovery.outcome import differences, outcome_of
from tests.recovery.rig import APP, PATIENCE_S, Rig
from tests.support.waiting import until_async


@dataclass
class Options:
    seed: int = 1
    """Fixes the plans, and the draw of faults. Where each one lands depends on timing too."""
    faults: int = 300
    minutes: float = float("inf")
    tasks: int = 4
    """At a time."""
    turns: int = 12
    kinds: tuple = tuple(WEIGHTS)
    app: str = APP


@dataclass
class Report:
    faults: Counter = field(default_factory=Counter)
    seen: Counter = field(default_factory=Counter)
    problems: list = field(default_factory=list)


async def run(options, directory, temporal, minio):
    """The environment must name both servers."""
    plans = {f"Plan {n}": plan(f"{options.seed}/{n}", options.turns) for n in range(options.tasks)}
    rig = Rig(
        directory,
        lambda request: plans[request.prompt][request.turn],
        store=f"s3://{minio.new_bucket()}/chaos",
        max_history_events=80,
        release_after_s=2,
        sweep_every_s=3,
    )
    faults = Faults(rig, options.app, temporal, minio, random.Random(options.seed))
    async with rig, asyncio.TaskGroup() as group:
        keepers = [group.create_task(faults.keep_worker(slot)) for slot in range(len(HOMES))]
        await faults.ready()
        report = await _Run(rig, faults, options).compare(plans)
        for supervisor in keepers:
            supervisor.cancel()
    return report


class _Run:
    def __init__(self, rig, faults, options):
        self._rig, self._faults, self._options = rig, faults, options
        self._report = Report(faults.dealt)
        self._numbers = itertools.count()
        self._striking = False

    async def compare(self, prompts):
        rig, report = self._rig, self._report
        calm = await asyncio.gather(*map(self._see_through, prompts))
        expected = [await outcome_of(rig, task) for task in calm]
        assert all(outcome.ending[0] == "completed" and not outcome.unknown for outcome in expected), expected
        report.seen.clear()

        self._striking = True
        lanes = [asyncio.create_task(self._repeat(prompt)) for prompt in prompts]
        calls_before = rig.model.request_count
        await self._faults.strike(self._options.faults, self._options.kinds, self._options.minutes)
        report.seen["model calls under faults"] = rig.model.request_count - calls_before
        self._striking = False
        _, stuck = await asyncio.wait(lanes, timeout=4 * PATIENCE_S)
        for lane, wanted in zip(lanes, expected, strict=True):
            if lane in stuck:
                lane.cancel()
            else:
                for task in lane.result():
                    await self._check(task, wanted)

        for task in await rig.client.list(limit=None) if stuck else ():
            if not (status := await rig.client.status(task.id)).ended:
                report.problems.append(f"{task.id}: stuck: {status!r}")
        report.problems += ["stuck: a task did not end"] * len(stuck)
        with suppress(TimeoutError):
            await until_async(lambda: not rig.remains(), timeout=60)
        report.problems += [f"leaked: {sandbox}" for sandbox in rig.remains()]
        return report

    async def _check(self, task, expected):
        actual = await outcome_of(self._rig, task)
        self._report.problems += [f"{task}: {line}" for line in differences(expected, actual)]
        renewals = await self._rig.events(task, "workflow_execution_continued_as_new")
        self._report.seen.update(
            {
                "tasks": 1,
                "steps": actual.ending[-1],
                "effects": len(actual.effects),
                "outcomes unknown": len(actual.unknown),
                "new sandboxes": sum(await self._rig.new_sandboxes(task)),
                "continued as new": len(renewals),
            }
        )

    async def _repeat(self, prompt):
        tasks = []
        while self._striking:
            tasks.append(await self._see_through(prompt))
        return tasks

    async def _see_through(self, prompt):
        """Start a task and be its person, until it has ended."""
        client, answered = self._rig.client, set()
        task = f"{client.settings.task_queue}-{next(self._numbers)}"
        await _patiently(lambda: client.start(prompt, id=task))
        temporal = await client.temporal()
        while status := await _patiently(lambda: open_status(temporal, task)):
            for approval in status.approvals:
                if approval.id not in answered:
                    answered.add(approval.id)
                    await self._answer(task, approval)
            await asyncio.sleep(0.5)
        return task

    async def _answer(self, task, approval):
        """The message goes first, so its place in the conversation is the same in every run."""
        client, faults, label = self._rig.client, self._faults, approval.arguments["label"]
        # A message whose sending broke off could not be sent again without the risk of a second copy.
        async with faults.temporal_is_up:
            await _patiently(lambda: client.status(task))
            await client.say(task, f"About {label}.")
        with suppress(TimeoutError):  # A fault may find nothing to strike while every task waits.
            await until_async(lambda: faults.under_way or not self._striking, timeout=3)
        self._report.seen.update({"messages": 1, "decisions in mid-fault": bool(faults.under_way)})
        decide = client.approve if label.startswith("approve") else client.reject
        await _patiently(lambda: decide(task, approval.id))


async def _patiently(request):
    while True:
        with suppress(Outage):
            return await request()
        await asyncio.sleep(0.3)
