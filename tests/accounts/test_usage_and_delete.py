"""`outlast usage` and `outlast delete`."""

from datetime import UTC, datetime

import pytest

from outlast import Model, OutlastError, Prices
from outlast.client import maintenance
from outlast.storage.stores.keys import task_prefix
from outlast.testing import call
from tests.cli.support import outlast, read_json, refusal
from tests.support.waiting import until_async
from tests.teams.support import by_prompt, delegating, member, write
from tests.web.support import JUDGE

PRICED = Model("priced", prices=Prices(input=1, output=2))
TEAM = by_prompt(
    lead=[delegating("help", "help"), call("handoff", agent="closer"), "Closed."],
    help=[write("f", "x"), "Helped."],
    wait=[call("ship")],
)


@pytest.fixture
async def client(deployment):
    deployment.script(TEAM)
    lead = member("lead", handoffs=["closer"], model=PRICED)
    await deployment.serve(lead, member(model=PRICED), member("closer", model=PRICED))
    return deployment.client


async def test_each_request_is_counted_once_for_its_person_agent_and_label(deployment, client, desk):
    team = await client.run("lead", by="ann", labels={"team": "shop"})
    alone = await client.run("help", agent="coder", by="bob")
    midway = datetime.now(UTC)
    fork = await client.wait(await client.fork(alone.id, 2, by="cy"))
    await client.resume(alone.id, "More.", by="ann")
    alone = await client.wait(alone.id)

    async def turns(*by, **options):
        return {row.name: row.turns for row in await client.usage(*by, **options)}

    async def all_are_listed():
        return len(await client.list(state="completed")) == 5

    await until_async(all_are_listed)
    assert await turns("person") == {"ann": 7, "bob": 3, "cy": 1}
    assert await turns("agent") == {"lead": 2, "closer": 1, "coder": 8}
    assert await turns("label:team") == {"shop": 7, None: 4}
    assert await turns("person", since=midway) == {"bob": 1, "cy": 1}
    assert await turns("agent", labels={"team": "shop"}) == {"lead": 2, "closer": 1, "coder": 4}
    assert deployment.model.request_count == 11
    costs = {row["name"]: row["cost"] for row in await desk.get("usage", by="person")}
    assert costs == pytest.approx({"ann": team.usage.cost, "bob": alone.usage.cost, "cy": fork.usage.cost})
    assert (await read_json("usage", "--by", "person", "--since", "1h"))[0]["name"] == "ann"
    assert "(none)" in (await outlast("usage", "--by", "label:team")).stdout
    assert "label:KEY" in await refusal("usage", "--by", "team")


@pytest.mark.acceptance
async def test_delete_removes_a_task_and_its_children_once_nothing_needs_them(deployment, client, desk):
    temporal, store = await client.temporal(), client.store
    kept, team = await client.run("help", agent="coder"), await client.run("lead")
    family = [team.id, *(child.id for child in team.children)]
    fork = (await client.wait(await client.fork(family[1], 2))).id
    waiting = await client.start("wait")

    async def workflows():
        listed = temporal.list_workflows(f"TaskQueue='{client.settings.task_queue}'")
        return {run.id async for run in listed if run.workflow_type.startswith("Agent")}

    async def has_handoff():
        return any(id.startswith(f"{team.id}:closer") for id in await workflows())

    await until_async(has_handoff)
    assert "has not ended" in await refusal("delete", waiting)
    assert "no task" in await refusal("delete", "missing")
    assert "no task" in await refusal("delete", kept.id[:-1])
    assert f"{fork} was forked from it" in await refusal("delete", team.id)
    assert (await client.status(team.id)).state == "completed"
    assert (await desk.post("delete", fork, JUDGE)).status_code == 403
    assert (await desk.post("delete", fork)).json()["tasks"] == [fork]

    assert (await read_json("delete", team.id))["tasks"] == sorted(family)

    async def only_the_others_remain():
        return await workflows() == {kept.id, waiting}

    await until_async(only_the_others_remain, 90, every=0.2)
    assert not any(found for task in family for found in store.list(task_prefix(task)))
    assert {task.id for task in await client.list()} == {kept.id, waiting}
    with pytest.raises(OutlastError, match="removed task"):
        await client.resume(team.id, "More.")
    assert await client.read_file(kept.id, "f") == b"x"
    assert (await maintenance.check(client)).problems == []
