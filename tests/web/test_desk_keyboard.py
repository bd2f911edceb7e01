"""A whole job with the keyboard alone, in Chromium."""

import pytest
from playwright.async_api import expect

from outlast import Agent
from outlast.testing import call
from tests.web.support import button, shipper

SHOWS_FOCUS = """(element) => [getComputedStyle(element), getComputedStyle(element, "::after")]
  .some((style) => style.outlineStyle !== "none") || element.matches(".composer textarea")"""


async def reach(page, target, key="Tab"):
    await expect(target).to_be_visible()
    for _ in range(60):
        if await target.evaluate("(element) => element === document.activeElement"):
            break
        await page.keyboard.press(key)
    await expect(target).to_be_focused()
    await expect(target).to_be_in_viewport()
    assert await target.evaluate(SHOWS_FOCUS)


async def press(page, target, key="Tab"):
    await reach(page, target, key)
    await page.keyboard.press("Enter")


@pytest.mark.acceptance
async def test_start_decide_fork_review_download_and_find(deployment, desk, page):
    deployment.script([call("shell", command="echo hi > a.txt"), call("deploy", target="prod"), "Done."])
    await deployment.serve(Agent("coder", tools=shipper()[0].tools))

    def link(name):
        return page.get_by_role("link", name=name).first

    await press(page, link("New task"), "Shift+Tab")
    await expect(page.get_by_label("Prompt")).to_be_focused()
    await page.keyboard.type("Greet and ship")
    await page.keyboard.press("Control+Enter")

    await expect(button(page, "Approve")).to_be_visible()
    await press(page, button(page, "Skip the steps"))
    await page.keyboard.press("Tab")
    await expect(page.get_by_label("Reason")).to_be_focused()
    await press(page, button(page, "Approve"))
    await expect(page.get_by_label("Result")).to_be_visible()
    fork = button(page, "Fork from here").last
    await press(page, fork, "Shift+Tab")
    await expect(page.get_by_role("dialog").get_by_label("Message")).to_be_focused()
    await page.keyboard.press("Escape")
    await expect(fork).to_be_focused()

    await press(page, link("Review and download"))
    async with page.expect_download() as download:
        await press(page, button(page, "Patch"))
    assert (await (await download.value).path()).read_text().endswith("+hi\n")
    await press(page, link("View a.txt"))
    await reach(page, button(page, "Download"))

    await press(page, link("Tasks"), "Shift+Tab")
    await reach(page, page.get_by_role("searchbox"))
    await page.keyboard.type("greet")
    await press(page, button(page, "completed 1"))
    await expect(button(page, "completed 1")).to_have_attribute("aria-pressed", "true")
    await expect(button(page, "completed 1")).to_be_focused()
    await press(page, link("Greet and ship"))
    await reach(page, page.get_by_label("Message"))
