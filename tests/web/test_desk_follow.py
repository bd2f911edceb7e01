"""Following a task on its page, in Chromium."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
from playwright.async_api import expect

from outlast import Agent, Image, Limits, OutcomeUnknown, ask_user, tool
from outlast.client.maintenance import gc
from outlast.core.conversation import Reply
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.records import Request
from outlast.storage.checkpoints.state import TaskState
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.testing import call, say
from tests.web.support import MARKUP, button, refusal, shipper

REPLY = f"""# Plan
- **Fix** `a < b`
- {MARKUP} ![chart](https://example.com/c.png?secret) [run](javascript:alert(1)) [out](#token=x)
"""


@pytest.mark.acceptance
async def test_start_follow_download_resume_and_fork(deployment, desk, page):
    go_on, name = threading.Event(), f"{MARKUP} é.html"
    deployment.cleanup.callback(go_on.set)
    broken = say("A draft ", "that ", "is ", "lost ", "here").paced(go_on).dropped(after=4)
    edit = say(REPLY) + call("shell", command=f"echo '{MARKUP}' | tee -a *.html")
    deployment.script([broken.times(1, then=edit), "Done.", "Done again."])
    await deployment.serve()

    await page.get_by_role("link", name="New task").click()
    await page.get_by_label("Prompt").fill(MARKUP)
    await page.get_by_label("Choose files").set_input_files(
        {"name": name, "mimeType": "text/html", "buffer": b"one\n"}
    )
    await button(page, "Start task").click()

    await expect(page.get_by_label("Live output")).to_have_text("A draft ")
    await desk.stop()
    await expect(page.locator("main > .problem").first).to_be_visible()
    await desk.start(desk.port)
    go_on.set()
    await expect(page.get_by_label("Result")).to_contain_text("Done.")
    reply = page.locator("[data-step='1'] .markdown")
    await expect(reply.get_by_role("heading")).to_have_text("Plan")
    await expect(reply.locator("li").first.locator("> *")).to_have_text(["Fix", "a < b"])
    await expect(reply.locator("li").last).to_contain_text(MARKUP)
    await expect(reply.get_by_role("link")).to_have_text(["[image: chart]"])
    await expect(page.get_by_label("Live output")).to_be_hidden()
    await expect(page.locator("h1")).to_have_text(MARKUP)

    step = page.locator("[data-step='2']")
    await step.get_by_text("Changes").click()
    await expect(step.locator(".patch .added")).to_have_text(f"+{MARKUP}")
    await step.get_by_role("link", name="Browse the files").click()
    await page.get_by_label("Files").get_by_role("link", name=name).click()
    await expect(page.locator(".source > div")).to_have_text(["one", MARKUP])
    async with page.expect_download() as download:
        await button(page, "Download").click()
    saved = await download.value
    assert saved.suggested_filename.endswith(" é.html")
    assert Path(await saved.path()).read_text() == f"one\n{MARKUP}\n"
    await page.get_by_role("link", name="Activity").click()
    await expect(step.locator(".patch .added")).to_be_visible()
    assert await page.locator("#injected, main img").count() == 0

    await page.get_by_label("Message").fill("Once more.")
    await button(page, "Resume").click()
    await expect(page.get_by_label("Result")).to_contain_text("Done again.")

    await button(step, "Fork from here").click()
    await page.get_by_role("dialog").get_by_label("Message").fill("Try another way.")
    await button(page, "Fork").click()
    await expect(page.locator(".step .said.person")).to_have_text("ownerTry another way.")
    family = page.get_by_label("Related tasks")
    await expect(family).to_contain_text("fork at step 2")
    await family.get_by_role("link").click()
    await expect(page.get_by_label("Result")).to_contain_text("Done again.")
    await family.get_by_role("link").click()
    await expect(page.locator(".step .said.person")).to_have_text("ownerTry another way.")


@pytest.mark.acceptance
async def test_the_page_keeps_what_needs_a_person_in_view(deployment, desk, page):
    filler = [call("shell", command="seq 12")] * 3
    ask = call("ask_user", question="Which colour?", choices=["Red", "Green"])
    deployment.script([*filler, ask, *filler, call("deploy", target="prod"), *filler, "Done."])
    await deployment.serve(Agent("coder", tools=[ask_user, *shipper()[0].tools]))
    task = await deployment.client.start("Paint.", limits=Limits(turns=8))
    await page.goto(desk.task_page(task))

    await expect(button(page, "Answer")).to_be_in_viewport()
    await expect(page.get_by_text("Which colour?").filter(visible=True)).to_have_count(1)
    for label, following in [("Green", "Approve"), ("Approve", "Resume")]:
        await button(page, label).click()
        await expect(button(page, following)).to_be_in_viewport()
    await expect(page.get_by_label("Model replies")).to_have_value("16")
    await button(page, "Resume").click()
    await expect(page.get_by_label("Result")).to_be_in_viewport()

    await expect(page.locator(".pending, .asks")).to_have_count(0)  # The page has stopped changing.
    await page.keyboard.press("Home")
    await expect(page.locator(".said.prompt")).to_be_in_viewport()
    await deployment.client.resume(task, "More.")
    await expect(page.get_by_label("Failure")).to_be_visible()  # The script has run out.
    await expect(page.locator(".said.prompt")).to_be_in_viewport()


@pytest.mark.acceptance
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


@pytest.mark.parametrize(
    "last", [pytest.param(400, marks=pytest.mark.acceptance), pytest.param(10_000, marks=pytest.mark.slow)]
)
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
    await expect(page.get_by_label("Result")).to_contain_text("4,992,800 characters not shown")
    await expect(page.locator(".step")).to_have_count(40)
    assert await page.evaluate("document.body.textContent.length") < 50_000
    for pages in range(2, 7):
        await page.get_by_role("button", name="Show earlier").click()
        await expect(page.locator(".step").first).to_have_attribute("data-step", str(last + 1 - 40 * pages))
    await expect(page.locator(".step")).to_have_count(200)

    await page.get_by_label("Handoffs").get_by_role("link", name="step 7").click()
    await expect(page.locator(".handoff")).to_have_text("second takes over from first")
    await page.get_by_role("button", name=f"Show later ({last - 44:,} steps)").click()
    await expect(page.locator(".step").last).to_contain_text("Reply 84")
