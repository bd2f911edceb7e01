"""Steering a task from its page, in Chromium."""

import pytest
from playwright.async_api import expect

from outlast import Agent, Limits, Model, Prices
from outlast.testing import call, say
from tests.web.support import button

pytestmark = pytest.mark.acceptance

NOISY = "seq 200; printf '10%%\\r50%%\\r90%%\\n'; while :; do echo tick; sleep 0.2; done"


async def test_actions_are_pending_and_then_done_and_live_output_stays(deployment, desk, page):
    deployment.script([call("shell", command=NOISY), "Done."])
    await deployment.serve()
    await page.goto(desk.task_page(await deployment.client.start("Make noise.")))

    live = page.get_by_label("Live output")
    await expect(live).to_contain_text("200\n90%\ntick")
    await expect(page.locator(".command")).to_have_text(NOISY)
    await expect(live).to_be_in_viewport()
    await live.evaluate("block => { block.scrollTop = 100 }")
    ticks = (await live.text_content()).count("tick")
    await expect(live).to_contain_text("tick\n" * (ticks + 3))
    assert await live.evaluate("block => block.scrollTop") == 100

    await page.get_by_label("Message").fill("First line\nSecond line")
    await button(page, "Send").click()
    await button(page, "Pause").click()
    for _ in ("as sent", "after a reload"):
        await expect(page.locator(".unread")).to_contain_text("Second line")
        await expect(page.locator(".task-head")).to_contain_text("Pausing")
        await page.reload()

    await expect(live).to_contain_text("tick")
    await button(page, "Cancel").click()
    await button(page, "Cancel task").click()
    for _ in ("as sent", "after a reload"):
        await expect(page.get_by_text("Cancelled. It can be resumed")).to_be_visible()
        await expect(page.locator(".unread")).to_contain_text("ended before the agent read this")
        await expect(page.locator(".pending")).to_have_count(0)
        await expect(live).to_contain_text("tick")
        await page.reload()


async def test_with_no_worker_every_action_shows_that_it_waits(deployment, desk, page):
    deployment.script(say("Done."))
    agent, client = Agent("talker", sandbox_tools=False), deployment.client
    task = await client.start("Talk.")
    await page.goto(desk.task_page(task))
    await expect(page.locator("#trouble")).to_be_visible()
    await expect(page.get_by_text("It begins when a worker takes it up")).to_be_visible()

    await page.get_by_label("Message").fill("First line\nSecond line")
    await page.route("**/api/task/say?*", lambda route: route.abort(), times=1)
    await button(page, "Send").click()
    await expect(page.locator(".composer").get_by_role("alert")).to_contain_text("cannot be reached")
    await page.reload()
    await expect(page.get_by_label("Message")).to_have_value("First line\nSecond line")
    await button(page, "Send").click()
    await expect(page.locator(".unread")).to_be_visible()
    await button(page, "Pause").click()
    await expect(page.get_by_text("Pause accepted")).to_be_visible()
    await page.reload()
    await expect(page.locator(".unread")).to_contain_text("Second line")
    await expect(page.get_by_text("Pause accepted")).to_be_visible()

    async with deployment.serving(agent):
        await expect(page.get_by_text("Paused. Nothing runs")).to_be_visible()
        await button(page, "Resume").click()
        await expect(page.get_by_label("Result")).to_be_visible()
        await client.wait(task)
    await expect(page.locator(".step .said.person")).to_have_text("ownerFirst line\nSecond line")
    await expect(page.locator(".pending")).to_have_count(0)

    await page.get_by_label("Message").fill("More.")
    await button(page, "Resume").click()
    await button(page, "Cancel").click()
    await button(page, "Cancel task").click()
    await expect(page.get_by_text("Cancel accepted")).to_be_visible()
    await page.reload()
    await expect(page.get_by_text("Cancel accepted")).to_be_visible()


async def test_a_task_goes_on_past_its_limit_and_with_another_agent(deployment, desk, page):
    deployment.script([call("shell", command="seq 100")] * 3 + ["Done.", "Reviewed."])
    await deployment.serve(
        Agent("coder", model=Model("scripted", prices=Prices(input=1000, output=500))),
        Agent("reviewer", description="Reads changes"),
    )
    task = (await deployment.client.run("Count.", limits=Limits(turns=3))).id
    await page.set_viewport_size({"width": 390, "height": 700})
    await page.goto(desk.task_page(task))

    await expect(page.get_by_label("Failure")).to_be_in_viewport()
    spent = (await deployment.client.log(task))[1].usage
    await expect(page.locator(".cost").first).to_have_text(f"{spent.tokens:,} tokens · ${spent.cost:.2f}")
    await expect(page.get_by_label("Model replies")).to_have_value("6")
    await button(page, "Resume").click()
    await expect(page.get_by_label("Result")).to_contain_text("Done.")
    await expect(page.get_by_label("Result")).to_be_in_viewport()

    await page.get_by_text("Limits and agent").click()
    await page.get_by_role("combobox", name="Agent").select_option("reviewer")
    await button(page, "Resume").click()
    await expect(page.get_by_label("Result")).to_contain_text("Reviewed.")
    await expect(page.locator(".task-head")).to_contain_text("reviewer")
