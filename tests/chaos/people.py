"""The people of a chaos run, who start tasks, answer them, and resume those that were stopped."""

import asyncio
import itertools
from collections import Counter
from contextlib import suppress

from outlast.core.errors import Outage, OutlastError
from outlast.temporal.rpc import open_status

OVERTAKEN = ("task_ended", "unknown_approval")
"""What a request is told when the task was stopped meanwhile."""


class People:
    def __init__(self, rig):
        self._rig, self._numbers = rig, itertools.count()
        self.open = set()
        """The tasks that are being seen through."""
        self.habits = Counter()
        """How many of the next answers are to be `slow_answer` and `doubled_answer`."""
        self.problems = []

    async def see_through(self, prompt, agent):
        """Start a task and be its person, until it has completed or failed."""
        client = self._rig.client
        task = f"{client.settings.task_queue}-{next(self._numbers)}"
        await patiently(lambda: client.start(prompt, agent=agent, id=task))
        self.open.add(task)
        while True:
            await self._answer_while_open(task)
            # A task that is stopped after this look is resumed all the same.
            if (await patiently(lambda: client.status(task))).state in ("completed", "failed"):
                self.open.remove(task)
                return task
            await patiently(lambda: client.resume(task))

    async def _answer_while_open(self, task):
        temporal, answered = await self._rig.client.temporal(), set()
        while status := await patiently(lambda: open_status(temporal, task)):
            for approval in status.approvals:
                if approval.id not in answered:
                    try:
                        await self._answer(task, approval)
                        answered.add(approval.id)
                    except OutlastError as error:
                        if error.kind not in OVERTAKEN:
                            raise
            await asyncio.sleep(0.2)

    async def _answer(self, task, approval):
        """The message goes first, so its place in the conversation is the same in every run."""
        client, label = self._rig.client, approval.arguments["label"]
        if self._has_habit("slow_answer"):
            await self._until_released(task)
        is_doubled, approves = self._has_habit("doubled_answer"), label.startswith("approve")
        says = (lambda: client.say(task, f"About {label}.", id=label) for _ in range(1 + is_doubled))
        await asyncio.gather(*map(patiently, says))

        decide, opposite = (client.approve, client.reject) if approves else (client.reject, client.approve)
        first = await patiently(lambda: decide(task, approval.id))
        if is_doubled:
            # Until a worker has taken the first decision, a contrary one might rightly stand.
            second = await patiently(lambda: (opposite if first else decide)(task, approval.id))
            if second and second.approved != approves:
                self.problems.append(f"{task}: a second decision on {label} overturned the first")

    def _has_habit(self, habit):
        if has := self.habits[habit] > 0:
            self.habits[habit] -= 1
        return has

    async def _until_released(self, task):
        temporal = await self._rig.client.temporal()
        while status := await patiently(lambda: open_status(temporal, task)):
            if not (status.sandbox and status.sandbox.state != "released"):
                return
            await asyncio.sleep(0.2)


async def patiently(request):
    while True:
        with suppress(Outage):
            return await request()
        await asyncio.sleep(0.3)
