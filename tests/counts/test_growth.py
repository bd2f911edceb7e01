"""What must not grow with time, with the number of workers, or faster than the work itself."""

import asyncio

from outlast import Agent, tool
from outlast.client import watch
from outlast.testing import call
from tests.support.waiting import until_async

deploy = tool(lambda: "ok", name="deploy", needs_approval=True)


async def test_watching_a_waiting_task_asks_nothing_of_the_store(deployment, meter, monkeypatch):
    deployment.configure(sweep_every_s=3600)
    deployment.script([call("deploy"), "Done."])
    await deployment.serve(Agent("coder", tools=[deploy]))
    task = await deployment.client.start("Ship it.")
    [approval] = await deployment.approvals(task)
    polls, next_event = [], watch._next_event
    monkeypatch.setattr(watch, "STATUS_EVERY_S", 0)
    monkeypatch.setattr(watch, "_next_event", lambda *given: polls.append(given) or next_event(*given))

    async def watched():
        return [update async for update in deployment.client.watch(task)]

    watching = asyncio.create_task(watched())
    await until_async(lambda: polls)
    meter.clear()
    await asyncio.wait([watching], timeout=0.5)  # Ten rounds, if it polled.
    assert (meter.requests, len(polls)) == (0, 1)
    await deployment.client.approve(task, approval.id)
    assert (await watching)[-1].status.result == "Done."
