"""Messages, decisions, pauses, cancels, terminates and resumes in a random order, against a simple model.

For more seeds: `OUTLAST_TEST_SEEDS=50 pytest tests/tasks/test_any_order.py`.
"""

import os
import random
from contextlib import AsyncExitStack, nullcontext, suppress
from dataclasses import dataclass, field

import pytest

from outlast import Agent, OutlastError, tool
from outlast.testing import call
from tests.support.waiting import until_async
from tests.tasks.support import heard

SEEDS = int(os.environ.get("OUTLAST_TEST_SEEDS", "4"))
ACTIONS = 50


def is_answer(turn):
    return turn % 4 == 3


@dataclass
class Expected:
    """A task whose model makes one gated call a turn, and sometimes answers."""

    turns: int = 0
    call: int | None = None
    is_asked: bool = False
    approved: bool | None = None
    has_answer: bool = False
    unread: list[str] = field(default_factory=list)
    heard: list[str] = field(default_factory=list)
    ran: list[int] = field(default_factory=list)
    paused: bool = False
    cancelling: bool = False
    ended: bool = False
    is_new_run: bool = True

    def work(self):
        """All that a worker does, until the task waits or ends."""
        self.is_new_run = False
        while not self.ended:
            if self.cancelling or (self.has_answer and not self.unread):
                self.end()
            elif self.paused:
                return
            elif self.call is not None and self.approved is None:
                self.is_asked = True
                return
            elif self.call is not None:
                self.ran += [self.call] if self.approved else []
                self.call, self.approved, self.is_asked = None, None, False
            elif self.unread:
                self.heard, self.unread, self.has_answer = self.heard + self.unread, [], False
            else:
                self.has_answer = is_answer(self.turns)
                self.call = None if self.has_answer else self.turns
                self.turns += 1

    def decide(self, approved):
        if self.approved is None:
            self.approved = approved

    def end(self):
        self.ended, self.paused, self.cancelling = True, False, False
        self.is_asked, self.approved = False, None

    def resume(self, message):
        if self.cancelling:
            self.end()
        if self.ended:
            self.ended, self.is_new_run = False, True
            self.call = None if message else self.call
        self.paused = False
        self.unread += [message] if message else []

    def seen(self):
        state = "ended" if self.ended else "paused" if self.paused else "waiting"
        asked = [self.call] if self.is_asked and self.approved is None else []
        return state, self.turns, asked, self.heard, self.ran


class Driver:
    """Does each action to the task and to its model."""

    def __init__(self, deployment, seed):
        self.deployment, self.client, self.random = deployment, deployment.client, random.Random(seed)
        self.expected, self.ran, self.approvals, self.said = Expected(), [], [], []
        self.hands_off = seed % 2 == 1
        self.worker = None

    async def start(self):
        def script(request):
            if self.hands_off and request.turn == 0:
                return call("handoff", agent="b")
            return "Done." if is_answer(request.turn) else call("act", turn=request.turn)

        @tool(needs_approval=True)
        def act(turn: int) -> None:
            self.ran.append(turn)

        self.deployment.script(script, record=False)
        self.agents = Agent("a", tools=[act], handoffs=["b"]), Agent("b", tools=[act])
        self.expected.turns = int(self.hands_off)
        self.task = await self.client.start("Work.")
        self.handle = await self.deployment.handle(self.task)
        await self.start_or_stop_worker()

    async def start_or_stop_worker(self):
        if self.worker:
            await self.worker.aclose()
            self.worker = None
        else:
            self.worker = AsyncExitStack()
            await self.worker.enter_async_context(self.deployment.serving(*self.agents))

    async def say(self):
        text = f"message {len(self.said)}"
        if self.expected.ended:
            with pytest.raises(OutlastError, match="has ended"):
                await self.client.say(self.task, text, id=text)
            return
        self.said.append(text)
        self.expected.unread.append(text)
        await self._say(text)

    async def say_again(self):
        if self.said and not self.expected.ended:
            await self._say(self.random.choice(self.said))

    async def decide(self):
        if self.expected.ended or not self.approvals:
            return
        approved, is_current = self.random.random() < 0.7, self.random.random() < 0.8
        approval = self.approvals[-1] if is_current else self.random.choice(self.approvals)
        is_known = self.expected.is_asked and approval == self.approvals[-1]
        if is_known:
            self.expected.decide(approved)
        if self.worker and self.random.random() < 0.5:
            with nullcontext() if is_known else suppress(OutlastError):  # It may have closed undecided.
                await (self.client.approve if approved else self.client.reject)(self.task, approval)
        else:
            await self.handle.signal("decide", {"approval": approval, "approved": approved})

    async def pause(self):
        if not self.expected.ended:
            self.expected.paused = True
            await self.client.pause(self.task)

    async def cancel(self):
        # A handoff hears of a cancel a moment after its root, and may take a step that was due meanwhile.
        is_a_race = self.hands_off and not (self.worker or self.expected.is_new_run)
        if not (self.expected.ended or is_a_race):
            self.expected.cancelling = True
            await self.client.cancel(self.task)

    async def terminate(self):
        if not self.expected.ended:
            self.expected.end()
            await self.handle.terminate()

    async def resume(self):
        if self.expected.cancelling and not self.expected.is_new_run:
            return  # That needs a worker.
        message = f"message {len(self.said)}" if self.random.random() < 0.5 else None
        self.said += [message] if message else []
        self.expected.resume(message)
        await self.client.resume(self.task, message, message_id=message)

    async def check(self):
        if not self.worker:
            return
        self.expected.work()
        seen = None

        async def agrees():
            nonlocal seen
            status = await self.client.status(self.task)
            self.approvals += [each.id for each in status.approvals if each.id not in self.approvals]
            asked = [each.arguments["turn"] for each in status.approvals]
            state = "ended" if status.ended else status.state
            seen = state, status.usage.turns, asked, await heard(self.deployment, self.task), self.ran
            return seen == self.expected.seen()

        with suppress(TimeoutError):
            await until_async(agrees, 60, every=0.05)
        assert seen == self.expected.seen()

    async def _say(self, text):
        if self.random.random() < 0.5:
            await self.client.say(self.task, text, id=text)
        else:
            await self.handle.signal("say", {"text": text, "id": text})


@pytest.mark.acceptance
@pytest.mark.parametrize("seed", range(SEEDS))
async def test_any_order_of_input_has_the_outcome_of_a_simple_model(deployment, seed):
    if seed % 4 >= 2:
        deployment.configure(max_history_events=40)
    driver = Driver(deployment, seed)
    weights = {
        driver.say: 4,
        driver.say_again: 1,
        driver.decide: 7,
        driver.pause: 1,
        driver.cancel: 1,
        driver.terminate: 1,
        driver.resume: 4,
        driver.start_or_stop_worker: 2,
    }
    await driver.start()
    try:
        await driver.check()
        for action in driver.random.choices(list(weights), list(weights.values()), k=ACTIONS):
            print(action.__name__, "with a worker" if driver.worker else "", driver.expected)
            await action()
            await driver.check()
        if not driver.worker:
            await driver.start_or_stop_worker()
            await driver.check()

        await driver.cancel()
        await driver.check()
        driver.expected.resume("last")
        await driver.client.resume(driver.task, "last")
        await driver.check()
        assert driver.expected.heard == [*driver.said, "last"]
    finally:
        if driver.worker:
            await driver.worker.aclose()
