"""Sub-agents and attempts, with their approvals and questions, in Chromium."""

import pytest
from playwright.async_api import expect

from outlast import Agent, ask_user, request_network
from outlast.testing import call, say
from tests.support.waiting import until_async
from tests.web.support import JUDGE, button, refusal, shipper

pytestmark = pytest.mark.acceptance

SCRIPTS = {
    "Lead the release.": call("delegate", agent="shipper", task="Ship the shop.")
    + call("delegate", agent="asker", task="Pick a colour."),
    "Ship the shop.": call("deploy", target="shop"),
    "Pick a colour.": call("ask_user", question="Which **colour**?", choices=["Red", "Green"]),
    "Name it.": call("ask_user", question="What name?"),
}


async def test_what_sub_agents_ask_is_listed_once_and_the_tree_is_walked_both_ways(deployment, desk, page):
    deployment.script(lambda request: say("Done.") if request.turn else SCRIPTS[request.prompt])
    (agent, shipped), client = shipper(), deployment.client
    await deployment.serve(
        Agent("lead", subagents=["shipper", "asker"]), agent, Agent("asker", tools=[ask_user])
    )
    root = await client.start("Lead the release.", labels={"team": "web"})
    other = await client.start("Name it.", agent="asker", labels={"team": "data"})
    await deployment.until(root, lambda status: status.approvals and status.question)

    async def all_are_listed():
        return len(await client.list(state="waiting")) == 4

    await until_async(all_are_listed)
    [approval], [question] = await client.approvals(), await client.questions(labels={"team": "web"})
    assert (approval.title, approval.root, question.agent, question.root) == (
        "Ship the shop.",
        root,
        "asker",
        root,
    )
    assert await client.approvals(labels={"team": "data"}) == []
    assert [task.parent for task in await client.list(labels={"team": "web"})] == [root, root, None]
    stale = await desk.post("answer", other, token=JUDGE, question=question.id, text="Do something else")
    assert refusal(stale) == (409, "question_closed")

    await page.get_by_role("link", name="Inbox").click()
    await expect(page.locator("#waiting")).to_have_text("3")
    await expect(page.locator(".asks")).to_have_count(3)
    await page.get_by_label("Label").select_option("team=web")
    await expect(page.locator(".of-task")).to_have_text(["Pick a colour.", "Ship the shop."])
    await expect(page.locator(".question strong")).to_have_text("colour")
    await button(page, "Green").click()
    await expect(page.locator(".question").get_by_role("status")).to_have_text("Answered by owner: Green")

    await page.locator(".approval").get_by_role("link", name=root).click()
    await expect(page.locator("h1")).to_have_text("Lead the release.")
    await button(page, "Approve").click()
    await expect(page.get_by_label("Result")).to_be_visible()
    assert shipped == [("shop", 0)]

    family = page.get_by_label("Related tasks")
    await expect(family.locator("li li")).to_contain_text(["sub-agent · shipper", "sub-agent · asker"])
    await page.get_by_role("link", name="Open the sub-agent's task").first.click()
    await expect(page.locator(".decision")).to_contain_text("Approved by owner")
    await family.get_by_role("link", name="Pick a colour.").click()
    await expect(page.locator(".step .output")).to_contain_text("Green")
    await family.get_by_role("link", name="Lead the release.").click()
    await expect(page.locator("h1")).to_have_text("Lead the release.")


async def test_a_request_for_network_access_is_decided_in_the_inbox(deployment, desk, page):
    deployment.script(
        [call("request_network", hosts=["example.com", "*.example.com"], reason="For a package."), "Done."]
    )
    await deployment.serve(Agent("coder", tools=[request_network]))
    task = await deployment.client.start("Install it.")
    await page.get_by_role("link", name="Inbox").click()
    card = page.locator(".approval", has_text="coder asks for network access")
    await expect(card.get_by_role("listitem")).to_have_text(["example.com", "*.example.com"])
    await card.get_by_label("Reason").fill("Use the mirror")
    await button(card, "Reject").click()
    await deployment.client.wait(task)
    assert "Use the mirror" in (await deployment.results(task))[0].text


async def test_attempts_are_started_from_the_form_and_stay_readable(deployment, desk, page):
    deployment.script(say("Done."))
    await deployment.serve()
    await page.get_by_role("link", name="New task").click()
    await page.get_by_label("Prompt").fill("Try.")
    await page.get_by_text("More options").click()
    await page.get_by_label("Verify command").fill("true")
    await page.get_by_label("Attempts").fill("2")
    await page.get_by_label("Labels").fill("team=web, kind=trial")
    await button(page, "Start task").click()

    await expect(page.get_by_label("Result")).to_be_visible()
    await expect(page.locator(".task-head .chip")).to_have_count(2)
    family = page.get_by_label("Related tasks")
    await expect(family.locator("li li")).to_contain_text(["attempt", "attempt"])
    await family.get_by_role("link").first.click()
    await expect(family.locator("li li [aria-current]")).to_be_visible()
