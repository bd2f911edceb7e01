"""Finding a task among many, in Chromium."""

import asyncio
import time
from datetime import timedelta

import pytest
from playwright.async_api import expect
from temporalio.client import WorkflowExecutionAsyncIterator

from outlast import Agent
from outlast.client.maintenance import gc
from outlast.storage.checkpoints.records import End, Request, now
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.testing import say
from tests.support.servers import Temporal
from tests.support.waiting import until_async
from tests.web.support import NAMED_TOKENS, Desk, button


def store_forgotten(store, task, prompt):
    """What is left of a task that ended before Temporal's retention began."""
    task_store, long_ago = TaskStore(store, task), now() - timedelta(days=30)
    task_store.add_request(Request(task=task, prompt=prompt, agent="elder", at=long_ago))
    task_store.put_end(None, End(state="cancelled", at=long_ago))


@pytest.mark.acceptance
async def test_counts_search_and_filters_cover_all_tasks_and_stay_in_the_address(deployment, desk, page):
    deployment.script(say("Done."))
    client = deployment.client
    store_forgotten(client.store, "ancient", "A job of last month")
    async with deployment.serving(Agent("talker", sandbox_tools=False)):
        oldest = (await client.run("Filler. " * 100 + "Find the needle.", labels={"team": "web"})).id
    await asyncio.gather(*(client.start(f"Job {number}") for number in range(148)))

    rows, search = page.locator(".task-row"), page.get_by_role("searchbox")
    for label in ("all 150", "running 148", "completed 1", "cancelled 1"):
        await expect(button(page, label)).to_be_visible()
    await expect(rows).to_have_count(50)
    await page.get_by_role("link", name="Older").click()
    await expect(page.get_by_text("51\N{EN DASH}100 of 150")).to_be_visible()

    await search.fill("NEEDLE")
    await expect(rows.locator("code")).to_have_text([oldest])
    await button(page, "completed 1").click()
    await page.get_by_label("Agent").select_option("talker")
    await page.get_by_label("Label").select_option("team=web")
    await rows.locator(".name").click()
    await expect(page.get_by_label("Result")).to_be_visible()
    await page.go_back()
    await expect(search).to_have_value("NEEDLE")
    await expect(button(page, "completed 1")).to_have_attribute("aria-pressed", "true")
    await expect(page.get_by_label("Label")).to_have_value("team=web")
    await expect(rows).to_have_count(1)

    await page.goto(desk.page("", search="last month"))
    await rows.locator(".name").click()
    await expect(page.locator(".task-head .badge")).to_have_text("cancelled")
    assert (await gc(client, timedelta(days=7), dry_run=False)).tasks == ["ancient"]
    assert await desk.get("tasks", search="last month") == []
    await asyncio.gather(
        *[
            (await deployment.handle(task.id)).terminate()
            for task in await client.list(state="running", limit=None)
        ]
    )


@pytest.mark.parametrize(
    "count",
    [
        pytest.param(3, marks=pytest.mark.acceptance),
        pytest.param(5000, marks=[pytest.mark.slow, pytest.mark.timeout(600)]),
    ],
)
async def test_many_tabs_make_few_visibility_calls(deployment, tmp_path, monkeypatch, count):
    # Its own, to spare the other tests' lists.
    temporal = deployment.cleanup.enter_context(Temporal(tmp_path))
    deployment.setenv(**temporal.env)
    deployment.configure(tokens=NAMED_TOKENS)
    for number in range(count):
        task = await deployment.client.start(f"{'Filler. ' * 100} number-{number}.")
        if number % 2:
            await (await deployment.handle(task)).terminate()
    desk = await deployment.cleanup.enter_async_context(Desk())
    calls, fetch = [], WorkflowExecutionAsyncIterator.fetch_next_page

    async def counted(self):
        calls.append(time.monotonic())
        await fetch(self)

    monkeypatch.setattr(WorkflowExecutionAsyncIterator, "fetch_next_page", counted)
    while len(calls) < 15:
        await asyncio.gather(*(desk.get(route) for route in ["board", "inbox", "attention", "tasks"] * 10))

    async def all_are_counted():
        return (await desk.get("board"))["counts"] == {"running": count - count // 2, "cancelled": count // 2}

    await until_async(all_are_counted)
    assert (await desk.get("board", search="number-1."))["total"] == 1
    assert all(later - earlier > 1 for earlier, later in zip(calls, calls[10:], strict=False))
