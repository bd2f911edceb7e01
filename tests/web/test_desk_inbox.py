"""Approvals and questions, in Chromium."""

import asyncio
import threading

import pytest
from playwright.async_api import expect

from outlast import Agent, ask_user
from outlast.testing import call, say
from tests.web.support import button, shipper

pytestmark = pytest.mark.acceptance


async def test_the_inbox_shows_and_runs_exactly_what_was_asked(deployment, desk, page):
    agent, shipped = shipper()
    target, build = "safe\u202e\u200b\U000e0041\u00a0\r", 2**64 + 1
    others = call("deploy", target="second") + call("deploy", target="third")
    deployment.script([call("deploy", target=target, build=build) + others, "Done."])
    await deployment.serve(agent)
    task = await deployment.client.start("Ship.")
    approvals = await deployment.approvals(task, 3)

    await page.get_by_role("link", name="Inbox").click()
    first, second = page.locator(".approval").first, page.locator(".approval").nth(1)
    await expect(first.locator("dd")).to_have_text(["safeU+202EU+200BU+E0041U+00A0U+000D", str(build)])
    await button(first, "Edit").click()
    editor = first.get_by_label("Arguments")
    edited = (await editor.input_value()).replace("safe", "sound")
    assert edited.isascii()
    await editor.fill(edited + ",")
    await button(first, "Approve edit").click()
    await expect(first.get_by_role("alert")).to_contain_text("not valid JSON")
    await editor.fill(edited)

    await deployment.client.reject(task, approvals[1].id, by="lead", reason="not today")
    await expect(second.get_by_role("status")).to_contain_text("Rejected by lead")
    await expect(second.get_by_role("status")).to_contain_text("not today")
    await expect(second.get_by_role("button")).to_have_count(0)
    await expect(editor).to_have_value(edited)
    await expect(editor).to_be_focused()

    await button(first, "Approve edit").click()
    await expect(first.get_by_role("status")).to_contain_text("Approved with an edit by owner")
    await first.get_by_role("link").click()
    await expect(page.locator(".approval dd")).to_have_text(["third"])
    await page.get_by_label("Reason").fill("wrong folder")
    await button(page, "Reject").click()

    await expect(page.get_by_label("Result")).to_contain_text("Done.")
    assert shipped == [(target.replace("safe", "sound"), build)]
    await expect(page.locator(".approval")).to_have_count(0)
    await expect(page.locator(".decision").first).to_contain_text(str(build))
    await expect(page.locator(".decision").last).to_contain_text("Rejected by owner")


async def test_like_approvals_are_told_apart_and_a_lost_decision_names_the_winner(deployment, desk, page):
    agent, shipped = shipper()
    target, client = "\n".join(f"line {number}" for number in range(3000)), deployment.client
    deployment.script([call("deploy", target=target), "Done."])
    async with deployment.serving(agent):
        shop, blog = await client.start("Ship the shop."), await client.start("Ship the blog.")
        [approval], _ = await deployment.approvals(shop), await deployment.approvals(blog)
        await client.pause(blog)
        await deployment.until(blog, lambda status: status.state == "paused")

    await page.get_by_role("link", name="Inbox").click()
    await expect(page.locator("#waiting")).to_have_text("2")
    await expect(page.locator(".approval")).to_have_count(2)
    await expect(page.locator(".approval", has_text="Ship the blog.")).to_be_visible()
    card = page.locator(".approval", has_text="Ship the shop.")
    assert (await card.bounding_box())["height"] < 600
    await button(card, "Show more: 2,988 lines not shown").click()
    await expect(card).to_contain_text("line 2999")
    await button(card, "Show less").click()

    other = page.locator(".approval", has_text="Ship the blog.")
    await button(other, "Edit").click()
    await other.get_by_label("Arguments").fill('{"build": "none"}')
    await button(other, "Approve edit").click()
    await expect(other.get_by_role("status")).to_contain_text("when a worker runs")

    await client.reject(shop, approval.id, by="lead", reason="not today")
    await button(card, "Approve").click()
    await expect(card.get_by_role("button", name="Approve")).to_have_count(0)
    async with deployment.serving(agent):
        await expect(card.get_by_role("status")).to_contain_text("did not count. Rejected by lead")
        await expect(other.get_by_role("alert")).to_contain_text("The decision was refused")
        await expect(button(other, "Approve edit")).to_be_visible()
        await client.wait(shop)
    assert shipped == []


async def test_an_approval_that_the_stream_never_showed_closes_too(deployment, desk, page):
    (agent, _), client, go_on, decided = shipper(), deployment.client, threading.Event(), asyncio.Event()
    deployment.cleanup.callback(go_on.set)
    deployment.script([call("deploy", target="prod").after(go_on), "Done."])
    await deployment.serve(agent)
    task = await client.start("Ship.")

    async def answer_late(route):
        go_on.set()
        [approval] = await deployment.approvals(task)
        response = await route.fetch()
        await client.approve(task, approval.id, by="lead")
        await client.wait(task)
        await route.fulfill(response=response)

    async def hold(route):
        await decided.wait()
        await route.continue_()

    await page.route("**/api/inbox?*", answer_late, times=1)
    await page.route("**/api/task/events?*", hold)
    async with page.expect_response("**/api/inbox?*"):
        await page.goto(desk.task_page(task))
    decided.set()
    await expect(page.get_by_label("Result")).to_be_visible()
    await expect(page.locator(".approval")).to_have_count(0)


async def test_an_answer_whose_receipt_comes_late_ends_as_answered(deployment, desk, page):
    deployment.script([call("ask_user", question="Which?", choices=["Red"]), "Done."])
    await deployment.serve(Agent("asker", sandbox_tools=False, tools=[ask_user]))
    await deployment.client.start("Ask.")
    outcome = page.locator(".question").get_by_role("status")

    async def answer_late(route):
        response = await route.fetch()
        await expect(outcome).to_contain_text("Answered")
        await route.fulfill(response=response)

    await page.route("**/api/task/answer?*", answer_late)
    await page.get_by_role("link", name="Inbox").click()
    await button(page, "Red").click()
    await expect(outcome).to_have_text("Answered by owner: Red")


async def test_a_task_that_waits_for_input_is_answered_paused_and_cancelled(deployment, desk, page):
    go_on = threading.Event()
    deployment.cleanup.callback(go_on.set)
    flaky = say("x").dropped().times(2, then=say("Which one?").after(go_on))
    deployment.script([flaky, "Anything else?", "Bye."])
    await deployment.serve(Agent("helper", sandbox_tools=False, human_input="always"))
    await page.goto(desk.task_page(await deployment.client.start("Help.", id="..")))

    await expect(page.get_by_text("Retrying")).to_be_visible()
    go_on.set()
    await expect(page.locator(".question")).to_contain_text("waits for your answer")
    await page.get_by_role("textbox", name="Answer").fill("The first.")
    await button(page, "Answer").click()
    await expect(page.locator(".step").last).to_contain_text("Anything else?")
    await expect(page.locator(".question:not(.closed)")).to_have_count(1)
    await button(page, "Pause").click()
    await expect(page.locator(".task-head .badge")).to_have_text("paused")
    await button(page, "Cancel").click()
    await button(page, "Cancel task").click()
    await expect(page.locator(".task-head .badge")).to_have_text("cancelled")
