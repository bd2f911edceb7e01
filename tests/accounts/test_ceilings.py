"""No caller can raise an agent's ceiling."""

from outlast import Limits
from outlast.testing import call
from tests.teams.support import by_prompt, delegating, member, write

BUSY = [write("f", str(turn)) for turn in range(100)]
MORE = Limits(turns=50)


async def stopped_at(client, task):
    status = await client.wait(task)
    assert "reached its ceiling" in status.error.message
    return status.usage.turns


async def test_a_ceiling_holds_through_resumes_other_agents_and_forks(deployment):
    deployment.script(by_prompt(busy=BUSY))
    client = deployment.client
    async with deployment.serving(member(ceiling=Limits(turns=3)), member("free")):
        task = await client.start("busy", limits=MORE)
        assert await stopped_at(client, task) == 3
        await client.resume(task, "Go on.", limits=MORE)
        assert await stopped_at(client, task) == 3
        assert await stopped_at(client, await client.fork(task, 2, limits=MORE)) == 3
        assert await stopped_at(client, await client.fork(task, 2, limits=MORE, agent="free")) == 3
        await client.resume(task, limits=MORE, agent="free")
        assert await stopped_at(client, task) == 3

    async with deployment.serving(member(ceiling=Limits(turns=5)), member("free")):
        assert await stopped_at(client, await client.fork(task, 2, limits=MORE)) == 5
        await client.resume(task)
        assert await stopped_at(client, task) == 5


async def test_follow_ups_share_one_ceiling(deployment):
    deployment.script(lambda request: "Done.")
    await deployment.serve(member(ceiling=Limits(turns=1)))
    client = deployment.client
    task = (await client.run("One.")).id

    await client.resume(task, "Two.")

    assert await stopped_at(client, task) == 1


async def test_a_sub_agent_that_is_resumed_by_itself_stays_under_its_parents_ceiling(deployment):
    deployment.script(by_prompt(lead=[delegating("busy")], busy=BUSY))
    await deployment.serve(member("lead", ceiling=Limits(turns=6)), member())
    client = deployment.client
    status = await client.run("lead", limits=MORE)
    assert status.usage.turns <= 6

    [child] = status.children
    await client.resume(child.id, limits=MORE)

    assert await stopped_at(client, child.id) == 5  # The lead had used one turn.


async def test_a_later_agents_ceiling_counts_from_its_handoff(deployment):
    deployment.script(by_prompt(first=[*BUSY[:3], call("handoff", agent="coder"), *BUSY]))
    await deployment.serve(member("lead", handoffs=["coder"]), member(ceiling=Limits(turns=2)))
    client = deployment.client
    task = await client.start("first")
    assert await stopped_at(client, task) == 6

    await client.resume(task)

    assert await stopped_at(client, task) == 6
