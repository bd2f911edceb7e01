"""Signing in to the desk, and what each role sees, in Chromium."""

import pytest
from playwright.async_api import expect

from outlast.testing import call
from tests.web.support import JUDGE, LEAD, OPS, READER, Desk, button, shipper

pytestmark = pytest.mark.acceptance


async def test_signing_in_leaves_no_token_behind(desk, page):
    assert page.url == f"{desk.url}/"
    kept = await page.evaluate("JSON.stringify(localStorage)") + str(await page.context.cookies())
    assert desk.token not in kept

    await button(page, "Sign out").click()
    await page.get_by_label("Token").fill("wrong é")
    await button(page, "Sign in").click()
    await expect(page.get_by_role("alert")).to_contain_text("not known")
    await page.get_by_label("Token").fill(LEAD)
    await button(page, "Sign in").click()
    await expect(page.locator("#name")).to_have_text("lead")

    async with Desk() as other:  # Another port is another site.
        await page.goto(f"{other.url}/#token={OPS}")
        await expect(page.locator("#name")).to_have_text("ops")
        async with page.expect_response(f"{desk.url}/") as arrival:
            await page.evaluate("url => { location.href = url }", f"{desk.url}/#/inbox")
        assert (await arrival.value).status == 403
        await button(page, "Open the desk").click()
        await expect(page.get_by_role("heading", name="Inbox")).to_be_visible()
        await expect(page.locator("#name")).to_have_text("lead")


async def test_a_stale_link_is_harmless_and_a_failed_request_is_tried_again(desk, page):
    await page.goto(f"{desk.url}/#token=withdrawn-0123456789abcdefgh")
    await expect(page.get_by_text("still signed in")).to_be_visible()
    await expect(page.locator("#name")).to_have_text("owner")

    for lost in ("**/api/about?*", "**/static/board.js", "**/static/base.css", "**/api/board?*"):
        await page.route(lost, lambda route: route.abort(), times=1)
        async with page.expect_event("requestfailed", lambda sent, lost=lost: lost[2:-2] in sent.url):
            await page.reload()
        await expect(page.get_by_text("No tasks yet")).to_be_visible()
        await expect(page.locator(".top")).to_have_css("display", "flex")
        await expect(page.get_by_role("alert")).to_have_count(0)


async def test_every_tab_shows_the_name_and_the_role_that_it_acts_under(deployment, desk, page):
    agent, shipped = shipper()
    deployment.script([call("deploy", target="prod"), "Done."])
    await deployment.serve(agent)
    task = await deployment.client.start("Ship.")
    await page.goto(desk.task_page(task))
    await expect(button(page, "Pause")).to_be_visible()

    second = await page.context.new_page()
    await second.goto(f"{desk.url}/#token={READER}")
    for tab in (page, second):
        await expect(tab.locator("#name")).to_have_text("reader")
    await expect(page.locator(".approval")).to_contain_text("may not decide")
    await expect(page.locator("main").get_by_role("button")).to_have_text(["Skip the steps", "Go to step"])
    await expect(page.get_by_role("link", name="New task")).to_be_hidden()

    await second.goto(f"{desk.url}/#token={JUDGE}")  # With a `+` in it.
    await expect(page.locator("#name")).to_have_text("judge")
    await expect(button(page, "Approve")).to_be_visible()
    await expect(button(page, "Pause")).to_be_hidden()
    await button(page, "Approve").click()
    await expect(page.locator(".decision")).to_contain_text("Approved by judge")
    assert shipped == [("prod", 0)]
