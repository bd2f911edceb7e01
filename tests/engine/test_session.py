"""The session's invariants, with fake steps and a fake store, in seeded random orders of events.

Every fake step and every access to the store stops at `World.pause`, and the seed picks what goes on next.
"""

import asyncio
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from outlast.core.contracts import Usage
from outlast.core.errors import Outage
from outlast.core.protocol import StepInput, Wait
from outlast.engine.charges import Charges
from outlast.engine.runtime import Runtime
from outlast.engine.sandboxes.task_sandbox import TaskSandbox
from outlast.engine.session import Session
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.records import Request
from outlast.storage.checkpoints.state import TaskState
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import Snapshots

STEPS = 12
MOST_EARLY = 3


class MemoryStore:
    url = "memory"

    def __init__(self):
        self.objects = {}

    def get(self, key):
        return self.objects.get(key)

    def put(self, key, data):
        self.objects[key] = data

    def create(self, key, data):
        return self.objects.setdefault(key, data) is data


class CurrentAttempt:
    seems_current = True

    async def ensure_current(self):
        pass


class World:
    """Plays the workflow, Temporal, the store and another worker around one real session."""

    def __init__(self, seed, has_rival):
        self.random, self.has_rival = random.Random(seed), has_rival
        self.task_store = TaskStore(MemoryStore(), "t")
        self.task_store.add_request(Request(task="t", prompt="Go."))
        state = TaskState(agent="a", next="model", nonce="n")
        self.task_store.add_checkpoint(
            Checkpoint(task="t", step=0, kind="start", agent="a", summary="", state=state)
        )
        services = SimpleNamespace(snapshots=Snapshots(self.task_store.store), app=SimpleNamespace(agents={}))
        sandbox = TaskSandbox(None, "t")
        self.session = Session(self.task_store, services, sandbox, self.early_step, self.on_commit)
        self.paused, self.activities, self.violations, self.seen = [], [], [], Counter()
        self.asked = {}
        """The step function that the workflow has asked for, by step."""
        self.request, self.after, self.stopped_after, self.paid = None, 0, -1, 0

    async def pause(self):
        self.paused.append(future := asyncio.get_running_loop().create_future())
        await future

    async def in_thread(self, function, *arguments):
        """A write may fail before it reaches the store, or after."""
        may_fail = function == self.task_store.add_checkpoint
        await self.pause()
        if may_fail and self.random.random() < 0.1:
            raise Outage("store_unavailable", "The request was lost")
        try:
            return function(*arguments)
        finally:
            await self.pause()
            if may_fail and self.random.random() < 0.1:
                raise Outage("store_unavailable", "The answer was lost")

    def check(self, holds, invariant):
        if not holds:
            self.violations.append(invariant)

    async def usual(self, ctx):
        return await self.work(ctx, "model")

    async def message(self, ctx):
        return await self.work(ctx, "message")

    async def work(self, ctx, kind):
        await self.pause()
        if kind == "model":
            self.paid += 1
            ctx.charges.add(Usage(output_tokens=1))
        if self.random.random() < 0.3:
            await ctx.effects.perform(self.effect, ctx, kind)
        if self.random.random() < 0.1:
            return Wait()
        return ctx.checkpoint(kind, ctx.parent.at.isoformat(), ctx.state)

    async def effect(self, ctx, kind):
        self.seen["effects"] += 1
        parent = self.task_store.checkpoint(ctx.parent.step)
        self.check(parent and parent.at == ctx.parent.at, "an effect came before its parent's commit")
        self.check(self.asked.get(ctx.step) == kind, "an effect came from a step that nobody asked for")

    def early_step(self, parent, standing):
        if parent.step >= min(STEPS, self.after + MOST_EARLY):
            return None
        self.seen[f"early after {standing}"] += 1
        self.check(max(self.asked) > self.stopped_after, "a step started early after a stop")
        return self.usual

    def on_commit(self, parent, checkpoint):
        self.check(checkpoint.step in self.asked, "a step was committed before it was asked for")

    async def activity(self, kind, step, number):
        """As `Activities.advance` does it."""
        session = self.session
        follows_on = number == 1 and session.head and session.head.checkpoint.step == step.after
        with session.activities.joined(CurrentAttempt()):
            try:
                run = self.usual if kind == "model" else self.message
                return await session.advance(run, step, number, may_be_committed=not follows_on)
            except asyncio.CancelledError:
                if len(session.activities) == 1:
                    await session.leave()
                raise

    def schedule(self):
        kind, step, number = self.request
        self.request = kind, step, number + 1
        self.activities.append(asyncio.create_task(self.activity(kind, step, number)))

    def play_the_workflow(self):
        """Ask for the next step when the last attempt has returned, and retry one that has failed."""
        if self.request and (last := self.activities[-1]).done():
            if last.cancelled() or isinstance(last.exception(), Outage):
                self.seen["retries"] += 1
                self.schedule()
            else:
                self.after, self.request = last.result().checkpoint.step, None
        elif not self.request and self.after < STEPS:
            usual = "message" if self.random.random() < 0.2 else "model"
            kind, hold = self.asked.setdefault(self.after + 1, usual), self.random.random() < 0.1
            self.request = kind, StepInput(task="t", after=self.after, hold=hold), 1
            self.schedule()

    def commit_elsewhere(self):
        parent = self.task_store.at(self.after)
        theirs = Checkpoint(
            task="t",
            step=parent.step + 1,
            kind=self.request[0],
            agent="rival",
            summary=parent.at.isoformat(),
            state=parent.state,
        )
        self.seen["lost to a rival"] += self.task_store.add_checkpoint(theirs) is theirs

    def go_on(self):
        if self.paused and not (future := self.paused.pop(self.random.randrange(len(self.paused)))).done():
            future.set_result(None)

    async def run(self):
        while self.after < STEPS:
            event = self.random.random()
            if event < 0.65:
                self.go_on()
            elif event < 0.9:
                self.play_the_workflow()
            elif event < 0.92 and self.request:
                self.stopped_after = self.after + 1
                self.session.stop_early_starts(self.stopped_after)
            elif event < 0.94 and self.request:
                self.activities[-1].cancel()
            elif event < 0.96 and self.request:
                self.schedule()  # The last attempt has timed out, and does not know it.
            elif event < 0.98 and self.request and self.has_rival:
                self.commit_elsewhere()
            elif not self.request:
                self.seen["drops"] += 1
                await self.session.drop_work()
            for _ in range(self.random.randrange(6)):
                await asyncio.sleep(0)
        await self.finish(asyncio.gather(*self.activities, return_exceptions=True))
        await self.finish(asyncio.ensure_future(self.session.drop_work()))

    async def finish(self, future):
        while not future.done():
            self.go_on()
            await asyncio.sleep(0)


@pytest.mark.parametrize("has_rival", [False, True])
async def test_the_invariants_hold_in_any_order_of_events(monkeypatch, has_rival):
    seen = Counter()
    for seed in range(150):
        world = World(seed, has_rival)
        monkeypatch.setattr(asyncio, "to_thread", world.in_thread)
        await world.run()
        seen += world.seen

        stored = list(world.task_store.between(0, STEPS))
        assert world.violations == [], seed
        assert world.task_store.checkpoint(STEPS + 1) is None, seed
        assert [each.kind for each in stored[1:]] == [world.asked[n] for n in range(1, STEPS + 1)], seed
        assert [each.summary for each in stored[1:]] == [each.at.isoformat() for each in stored[:-1]], seed
        counted = stored[-1].state.usage.tokens + world.session.charges.since(stored[-1]).tokens
        # A rival commits without the charges that this worker is about to store.
        assert counted <= world.paid if has_rival else counted == world.paid, seed

    early = [f"early after {standing}" for standing in ("confirmed", "early")]
    assert all(seen[event] > 50 for event in ["effects", "retries", "drops", *early]), seen
    assert (seen["lost to a rival"] > 50) == has_rival


async def test_eviction_leaves_a_session_alone_that_a_resume_has_replaced():
    runtime = object.__new__(Runtime)
    runtime.settings, closed = SimpleNamespace(max_session_bytes=0), []

    def session(name, on_close=lambda: None):
        async def close():
            closed.append(name)
            on_close()

        calls = type("NoCalls", (list,), {"running": False})()
        return SimpleNamespace(size=0, used_at=0, activities=[], calls=calls, close=close)

    resumed = session("resumed")
    runtime.sessions = {"a": session("a", lambda: runtime.sessions.update(b=resumed)), "b": session("b")}
    await runtime.evict_sessions()

    assert (closed, runtime.sessions) == (["a"], {"b": resumed})


@pytest.mark.parametrize("has_landed", [False, True])
async def test_charges_are_stored_by_the_next_try_after_a_failed_write_and_count_once(has_landed):
    store = MemoryStore()
    task_store, state = TaskStore(store, "t"), TaskState(agent="a", next="model", nonce="n")
    parent = Checkpoint(task="t", step=0, kind="start", agent="a", summary="", state=state)
    charges, next_workers = Charges(task_store), Charges(task_store)
    charges.add(Usage(input_tokens=7))

    def fail(key, data):
        if has_landed:
            store.objects[key] = data
        raise Outage("store", "The store is away")

    store.put = fail
    with pytest.raises(Outage):
        await charges.store(parent)
    del store.put
    await charges.load(0)
    await charges.store(parent)
    await next_workers.load(0)

    assert (charges.since(parent).input_tokens, next_workers.since(parent).input_tokens) == (7, 7)
