"""A chaos run: each plan once in peace, and then again and again under faults."""

import asyncio
import json
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from socketserver import BaseServer
from urllib.parse import parse_qsl

from outlast.agents.prompts import NEW_SANDBOX
from outlast.client.maintenance import check
from outlast.guest.shell import OVER_DISK_LIMIT
from tests.chaos import background
from tests.chaos.faults import HOMES, WEIGHTS, Faults
from tests.chaos.people import People
from tests.chaos.plans import FLOOD, for_a_harness, plan, script
from tests.recovery.outcome import TEMPORARY_LINES, differences, outcome_of
from tests.recovery.rig import PATIENCE_S, Rig
from tests.support.harnesses import path_with
from tests.support.waiting import until_async
from tests.support.web_server import WebServer

APP = "tests.chaos.app"
UNEXPECTED = "unexpected errors in the logs"
"""The step was retried, so nothing is lost. The log may still show a bug."""


@dataclass
class Options:
    seed: int = 1
    """Fixes the plans, and the draw of faults. Where each one lands depends on timing too."""
    faults: int = 300
    minutes: float = float("inf")
    tasks: int = 4
    """At a time."""
    turns: int = 14
    kinds: tuple = tuple(WEIGHTS)
    app: str = APP
    """Of the workers that the faults strike."""
    harness: str | None = None
    """The program that runs the agents' loop, by its name."""


@dataclass
class Report:
    faults: Counter = field(default_factory=Counter)
    seen: Counter = field(default_factory=Counter)
    problems: list = field(default_factory=list)


async def run(options, directory, temporal, minio):
    """The environment must name both servers."""
    plans = {}
    rig = Rig(
        directory,
        script(plans),
        store=f"s3://{minio.new_bucket()}/chaos",
        max_history_events=80,
        release_after_s=1,
        keep_processes_s=1,
        sweep_every_s=3,
    )
    people = People(rig)
    async with rig, asyncio.TaskGroup() as group:
        shop = rig.cleanup.enter_context(_shop(rig))
        rig.setenv(SHOP=shop.host)
        faults = Faults(rig, options.app, temporal, minio, shop, people, random.Random(options.seed))
        for n in range(options.tasks):
            turns = plan(f"{options.seed}/{n}", options.turns, shop.url)
            plans[f"Plan {n}"] = [*for_a_harness(turns)] if options.harness else turns
        if options.harness:
            rig.setenv(HARNESS=options.harness, PATH=path_with(options.harness))
        comparison = _Comparison(rig, people, faults, options)

        # With one worker, even a stall on a busy machine cannot cost an outcome.
        worker = await rig.spawn(APP)
        await comparison.run_in_peace(plans)
        worker.terminate()
        keepers = [group.create_task(faults.keep_worker(slot)) for slot in range(len(HOMES))]
        await faults.ready()
        await comparison.run_under_faults(plans)
        for keeper in keepers:
            keeper.cancel()
    return comparison.report


class _InOrder(WebServer):
    """Serves one connection at a time, so that a look for an order cannot overtake that order."""

    process_request = BaseServer.process_request


def _shop(rig):
    """An order is an outside effect, like those of the function tools."""

    def respond(request):
        if request.method == "POST":
            order = dict(parse_qsl(request.body.decode()))
            with (rig.outside / "effects").open("a") as effects:
                effects.write(json.dumps(order | {"key": order["label"]}) + "\n")
        elif asked := dict(parse_qsl(request.path.partition("?")[2])):
            return (
                b"yes" if asked["label"] in [each["label"] for each in rig.effects(asked["task"])] else b"no"
            )
        return f"{request.method} {request.path}\n".encode()

    return _InOrder(rig.directory / "shop", respond=respond)


class _Comparison:
    def __init__(self, rig, people, faults, options):
        self._rig, self._people, self._faults, self._options = rig, people, faults, options
        self._expected = {}
        """By prompt, the outcomes of the task and of its sub-agents."""
        self._striking = False
        self.report = Report(faults.dealt, problems=people.problems)

    async def run_in_peace(self, prompts):
        async def run(prompt, agent):
            family = await self._family(await self._people.see_through(prompt, agent))
            self._expected[prompt] = [await outcome_of(self._rig, task) for task in family]
            for outcome in self._expected[prompt]:
                assert outcome.ending[0] == "completed" and not outcome.unknown, outcome

        await asyncio.gather(run(FLOOD, "flooder"), *(run(prompt, "coder") for prompt in prompts))
        assert OVER_DISK_LIMIT in str(self._expected[FLOOD]), self._expected[FLOOD]

    async def run_under_faults(self, prompts):
        rig, report, options = self._rig, self.report, self._options
        self._striking, ended = True, []

        async def repeat(prompt):
            while self._striking:
                ended.append((await self._people.see_through(prompt, "coder"), prompt))

        async def strike():
            calls_before = rig.model.request_count
            try:
                await self._faults.strike(options.faults, options.kinds, options.minutes)
            finally:
                self._striking = False
            report.seen["model calls under faults"] = rig.model.request_count - calls_before

        async with asyncio.TaskGroup() as group:
            work = [group.create_task(strike()), *(group.create_task(repeat(each)) for each in prompts)]
            await self._until_done_or_stuck(work)
        for task in sorted(self._people.open):
            report.problems.append(f"{task}: stuck: {await rig.client.status(task)!r}")
        for task, prompt in [*ended, *((task, FLOOD) for task in self._faults.floods)]:
            # The end of a pause may have started a task again that had just completed.
            await asyncio.wait_for(rig.client.wait(task), PATIENCE_S)
            await self._compare(task, prompt)

        logs = "".join(worker.log.read_text() for worker in rig.workers)
        report.seen[UNEXPECTED] = logs.count("A step failed unexpectedly")
        report.problems += (await check(rig.client)).problems
        with suppress(TimeoutError):
            await until_async(lambda: not rig.remains(), timeout=60)
        report.problems += [f"leaked: {sandbox}" for sandbox in rig.remains()]

    async def _until_done_or_stuck(self, work):
        model, calls = self._rig.model, None
        while calls != (calls := model.request_count) and not all(each.done() for each in work):
            await asyncio.wait(work, timeout=PATIENCE_S)
        for each in work:
            if each.cancel():
                self.report.problems.append(f"stuck: no model call for {PATIENCE_S} s")

    async def _family(self, task):
        calls = [entry.call for entry in await self._rig.client.log(task) if entry.call]
        return [task, *(call.child for call in calls if call.child)]

    async def _compare(self, root, prompt):
        rig, report = self._rig, self.report
        # A missing sub-agent shows in its parent's conversation.
        for task, expected in zip(await self._family(root), self._expected[prompt], strict=False):
            actual, results = await outcome_of(rig, task), await rig.results(task)
            problems = [*differences(expected, actual), *in_temporary_files(results)]
            problems += await asyncio.to_thread(self._in_background_data, task) if task == root else []
            report.problems += [f"{task}: {line}" for line in problems]
            report.seen.update(
                {
                    "tasks" if task == root else "sub-agents": 1,
                    "steps": actual.ending[-1],
                    "effects": len(actual.effects),
                    "outcomes unknown": len(actual.unknown),
                    "commands with a dropped request": sum(
                        "never sent" in str(each.notices) for each in results
                    ),
                    "new sandboxes": sum(NEW_SANDBOX in "".join(result.notices) for result in results),
                }
            )
        report.seen["continued as new"] += len(await rig.events(root, "workflow_execution_continued_as_new"))

    def _in_background_data(self, task):
        snapshots, task_store, problems = self._rig.client.snapshots, self._rig.task_store(task), []
        latest = task_store.latest()
        for checkpoint in background.states(snapshots, task_store.between(0, latest.step) if latest else []):
            self.report.seen["states of git and SQLite checked"] += 1
            problems += [
                f"step {checkpoint.step}: {each}" for each in background.damage_in(snapshots, checkpoint)
            ]
        return problems


def in_temporary_files(results):
    """They are all there, unless the model has been told that they are gone."""
    lines = 0
    for result in results:
        if any(NEW_SANDBOX in notice and "/tmp" not in notice for notice in result.notices):
            lines = 0
        if found := TEMPORARY_LINES.search(result.text):
            if int(found[1]) != lines + 1:
                yield f"/tmp: {found[1]} lines instead of {lines + 1}"
            lines = int(found[1])
