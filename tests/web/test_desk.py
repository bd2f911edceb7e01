"""The desk, in Chromium."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
from playwright.async_api import expect

from outlast import Agent, Image, OutcomeUnknown, tool
from outlast.client.maintenance import gc
from outlast.core.conversation import Reply
from outlast.storage.checkpoints.records import Checkpoint, Request, TaskState
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.testing import call, say
from tests.web.support import LEAD, OPS, Desk, refusal, shipper

MARKUP = "<img src=x onerror=alert(1)><b id=injected>bold"


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


async def test_signing_in_leaves_no_token_behind(desk, page):
    assert page.url == f"{desk.url}/"
    kept = await page.evaluate("JSON.stringify(localStorage)") + str(await page.context.cookies())
    assert desk.token not in kept

    await button(page, "Sign out").click()
    await page.get_by_label("Token").fill("wrong")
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


async def test_start_follow_download_resume_and_fork(deployment, desk, page):
    go_on, name = threading.Event(), f"{MARKUP} é.html"
    deployment.cleanup.callback(go_on.set)
    broken = say("A draft ", "that ", "is ", "lost ", "here").paced(go_on).dropped(after=4)
    edit = say(MARKUP) + call("shell", command=f"echo '{MARKUP}' | tee -a *.html")
    deployment.script([broken.times(1, then=edit), "Done.", "Done again."])
    await deployment.serve()

    await page.get_by_role("link", name="New task").click()
    await page.get_by_label("Prompt").fill(MARKUP)
    await page.get_by_label("Attachments").set_input_files(
        {"name": name, "mimeType": "text/html", "buffer": b"one\n"}
    )
    await button(page, "Start task").click()

    await expect(page.get_by_label("Live output")).to_have_text("A draft ")
    await desk.stop()
    await expect(page.locator("main > .problem").first).to_be_visible()
    await desk.start(desk.port)
    go_on.set()
    await expect(page.get_by_label("Result")).to_contain_text("Done.")
    await expect(page.locator(".step.model .prose")).to_have_text([MARKUP, "Done."])
    await expect(page.get_by_label("Live output")).to_be_hidden()
    await expect(page.locator("h1")).to_have_text(MARKUP)

    step = page.locator("[data-step='2']")
    await step.get_by_text("Changes").click()
    await expect(step.locator(".patch .added")).to_have_text(f"+{MARKUP}")
    async with page.expect_download() as download:
        await button(page.get_by_label("Files"), name).click()
    saved = await download.value
    assert saved.suggested_filename.endswith(" é.html")
    assert Path(await saved.path()).read_text() == f"one\n{MARKUP}\n"
    assert await page.locator("#injected, main img").count() == 0

    await page.get_by_label("Message").fill("Once more.")
    await button(page, "Resume").click()
    await expect(page.get_by_label("Result")).to_contain_text("Done again.")

    await button(step, "Fork from here").click()
    await page.get_by_role("dialog").get_by_label("Message").fill("Try another way.")
    await button(page, "Fork").click()
    await expect(page.get_by_label("Handoffs")).to_contain_text("at step 2")
    await expect(page.locator(".said.person")).to_have_text("ownerTry another way.")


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
    await expect(second).to_contain_text("no longer open")
    await expect(editor).to_have_value(edited)
    await expect(editor).to_be_focused()
    await button(second, "Approve").click()
    await expect(second.get_by_role("status")).to_contain_text("already rejected by lead: not today")

    await button(first, "Approve edit").click()
    await expect(first.get_by_role("status")).to_have_text("Approved with your edit.")
    await first.get_by_role("link").click()
    await expect(page.locator(".approval dd")).to_have_text(["third"])
    await page.get_by_label("Reason").fill("wrong folder")
    await button(page, "Reject").click()

    await expect(page.get_by_label("Result")).to_contain_text("Done.")
    assert shipped == [(target.replace("safe", "sound"), build)]
    await expect(page.locator(".approval")).to_have_count(0)
    await expect(page.locator(".decision").first).to_contain_text(str(build))
    await expect(page.locator(".decision").last).to_contain_text("Rejected by owner")


async def test_a_task_that_waits_for_input_is_answered_paused_and_cancelled(deployment, desk, page):
    deployment.script([say("x").dropped().times(3, then=say("Which one?")), "Anything else?"])
    await deployment.serve(Agent("helper", sandbox_tools=False, human_input="always"))
    await page.goto(desk.task_page(await deployment.client.start("Help.", id="..")))

    await expect(page.locator(".now")).to_contain_text("Retrying")
    await expect(page.locator(".now")).to_contain_text("waits for your answer")
    await page.get_by_label("Message").fill("The first.")
    await button(page, "Send").click()
    await expect(page.locator(".step").last).to_contain_text("Anything else?")
    await button(page, "Pause").click()
    await expect(page.locator(".title .badge")).to_have_text("paused")
    await button(page, "Cancel").click()
    await button(page, "Cancel task").click()
    await expect(page.locator(".title .badge")).to_have_text("cancelled")


async def test_images_warnings_a_decision_with_no_worker_and_a_collected_task(deployment, desk, page):
    @tool
    def plot() -> Image:
        """Draw a dot."""
        return Image(
            media_type="image/gif", base64="R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"
        )

    @tool
    def mail() -> str:
        """Send it."""
        raise OutcomeUnknown(MARKUP)

    agent, shipped = shipper()
    agent, client = Agent("shipper", tools=[plot, mail, *agent.tools]), deployment.client
    deployment.script([call("plot") + call("mail"), call("deploy", target="prod"), "Done."])
    async with deployment.serving(agent):
        task = await client.start("Ship.")
        await deployment.approvals(task)
    await page.goto(desk.task_page(task))

    await expect(page.locator(".now .notice")).to_contain_text("unknown")
    await button(page.locator("[data-step='2']"), "Show the whole step").click()
    await expect(page.locator(".step img")).to_have_js_property("naturalWidth", 1)
    assert await page.locator("#injected").count() == 0

    async with page.expect_response("**/api/task/decide?*") as answer:
        await button(page, "Approve").click()
    assert (await answer.value).status == 202
    await expect(page.locator(".approval")).to_contain_text("when a worker runs")
    async with deployment.serving(agent):
        await expect(page.get_by_label("Result")).to_contain_text("Done.")
        await client.wait(task)
    assert shipped == [("prod", 0)]

    assert (await gc(client, timedelta(0), dry_run=False)).tasks == [task]
    for route in ("", "/log", "/events", "/outline", "/diff", "/files"):
        assert refusal(await desk.http.get(f"/api/task{route}", params={"id": task})) == (410, "collected")
    await page.reload()
    await expect(page.locator("main > .problem").first).to_contain_text("outlast gc")


@pytest.mark.parametrize("last", [400, pytest.param(10_000, marks=pytest.mark.slow)])
async def test_a_long_task_with_a_large_result_is_shown_in_parts(deployment, desk, page, last):
    task_store, answer = TaskStore(deployment.client.store, "long"), "word " * 1_000_000
    task_store.add_request(Request(task="long", prompt="Go on and on."))

    def write(step):
        agent, ends = "first" if step <= 7 else "second", step == last
        state = TaskState(
            agent="first" if step < 7 else "second",
            next="done" if ends else "model",
            nonce="n",
            handoffs=int(step >= 7),
            answer=(answer,) if ends else None,
        )
        reply = Reply(text=answer if ends else f"Reply {step}")
        task_store.add_checkpoint(
            Checkpoint(
                task="long", step=step, kind="model", agent=agent, summary="", messages=[reply], state=state
            )
        )

    with ThreadPoolExecutor(8) as pool:
        await asyncio.to_thread(list, pool.map(write, range(last + 1)))

    await page.goto(desk.task_page("long"))
    await expect(page.get_by_label("Result")).to_contain_text("4,980,000 characters not shown")
    await expect(page.locator(".step")).to_have_count(40)
    assert await page.evaluate("document.body.textContent.length") < 50_000
    for pages in range(2, 7):
        await page.get_by_role("button", name="Show earlier").click()
        await expect(page.locator(".step").first).to_have_attribute("data-step", str(last + 1 - 40 * pages))
    await expect(page.locator(".step")).to_have_count(200)

    await page.get_by_label("Handoffs").get_by_role("link", name="step 7").click()
    await expect(page.locator(".handoff")).to_have_text("second takes over from first")
    await page.get_by_role("button", name=f"Show later ({last - 46:,} steps)").click()
    await expect(page.locator(".step").last).to_contain_text("Reply 86")
