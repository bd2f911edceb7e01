"""A task starts with what its form shows, or the form says why not. In Chromium."""

import subprocess

import pytest
from playwright.async_api import expect

from outlast import Agent
from outlast.testing import say
from tests.web.support import LEAD, button, drop, held, write_tree

pytestmark = pytest.mark.acceptance


async def started(deployment, page):
    """The task whose page the form has led to."""
    await expect(page.get_by_label("Result")).to_be_visible()
    return await deployment.client.status(await page.locator(".task-head .facts code").inner_text())


async def files_of(deployment, task):
    entries = await deployment.client.entries(task.id, step=0)
    return {path for path, entry in entries.items() if entry.kind == "file" and "/.git/" not in path}


async def test_a_folder_comes_whole_or_the_person_and_the_model_are_told(deployment, desk, page, tmp_path):
    model = deployment.script(say("Done."))
    await deployment.serve(Agent("coder"))
    tracked = {"package.json": '{"workspaces": ["packages/*"]}', ".gitignore": "node_modules/\n"}
    tracked |= {f"packages/{name}/index.js": name for name in ("api", "ui")}
    for name in ("shop", "no-git"):
        write_tree(tmp_path / name, tracked | {"node_modules/left-pad/index.js": ""})
        (tmp_path / name / "node_modules/ui").symlink_to("../packages/ui")
    subprocess.run("git init -q && git add -A", shell=True, cwd=tmp_path / "shop", check=True)
    ignored = [f"secret-{number}.json" for number in range(6)]
    notes = write_tree(
        tmp_path / "notes",
        {".gitignore": "secret-*\ndata/\n", "a.md": "", ".env": "", "data/x.csv": "1"}
        | dict.fromkeys(ignored, ""),
    )

    await page.goto(desk.page("new"))
    await page.get_by_label("Prompt").fill("Look.")
    for name in ("no-git", "shop"):
        await page.get_by_label("Choose a folder").set_input_files(tmp_path / name)
        await button(page, "Start task").click()
        await expect(page.locator("form > .problem")).to_contain_text(f"Remove “{name}”, and drop the folder")
        await button(page, f"Remove {name}").click()
    await drop(page, tmp_path / "shop")
    await expect(page.locator(".attached")).to_contain_text("without node_modules/")

    await page.get_by_label("Choose a folder").set_input_files(notes)
    await page.get_by_text("8 paths left out").click()
    await expect(page.locator(".attached details code")).to_have_text([".env", "data/", *ignored])
    await button(page, "Include data/").click()
    await button(page, "Include secret-5.json").click()
    await button(page, "Start task").click()

    task = await started(deployment, page)
    wanted = {f"notes/{path}" for path in (".gitignore", "a.md", "data/x.csv", "secret-5.json")}
    assert await files_of(deployment, task) == wanted | {f"shop/{path}" for path in tracked}
    for told in (
        await page.locator("[data-step='0'] .notice").inner_text(),
        str(model.requests[0].user_texts),
    ):
        assert all(
            name in told for name in ("Left out", "notes/.env", "notes/**/*.json", "shop/node_modules/")
        )

    # The server leaves the same out by itself, for a script that sends everything.
    tree = [
        ("tree", (f"notes/{name}", (notes / name).read_bytes())) for name in (".gitignore", "secret-1.json")
    ]
    sent = (await desk.http.post("/api/tasks", data={"prompt": "Go."}, files=tree)).json()["id"]
    assert await files_of(deployment, await deployment.client.wait(sent)) == {"notes/.gitignore"}


async def test_the_form_sends_what_it_shows_and_refuses_what_cannot_work(deployment, desk, page, tmp_path):
    deployment.script(say("Done."))
    await deployment.serve(Agent("first"), Agent("second"), Agent("checked", verify="true"))
    client, problem = deployment.client, page.locator("form > .problem")
    await page.goto(desk.page("new"))
    await page.get_by_label("Prompt").fill("Read the blue notes.")
    await page.get_by_label("Agent").select_option("second")

    await page.get_by_text("More options").click()
    for label, value, refusal in [
        ("Attempts", "3", "need a verify command"),
        ("Attempts", "0", "Attempts: Value must be greater"),
        ("Labels", "team=web, team=data", "“team” is given twice"),
    ]:
        await page.get_by_label(label).fill(value)
        await page.get_by_text("More options").click()
        await button(page, "Start task").click()
        await expect(problem).to_contain_text(refusal)
        if value != "0":
            await page.get_by_text("More options").click()
        await page.get_by_label(label).clear()

    async with held(page, "**/api/agents?*"), held(page, "**/api/tasks?*"):
        await page.reload()
        await expect(page.get_by_label("Agent")).to_have_value("second")
        await page.get_by_label("Choose files").set_input_files(
            write_tree(tmp_path, {"a.txt": "1"}) / "a.txt"
        )
        await button(page, "Start task").click()
        await expect(page.get_by_role("progressbar")).to_be_visible()
        await page.get_by_role("link", name="Inbox").click()
        await page.get_by_role("link", name="New task").click()
        await expect(page.get_by_role("progressbar")).to_be_visible()
    task = await started(deployment, page)
    assert (task.agent, await files_of(deployment, task)) == ("second", {"a.txt"})

    await button(page.locator("[data-step='0']"), "Fork from here").click()
    dialog = page.get_by_role("dialog")
    await dialog.get_by_text("More options").click()
    await dialog.get_by_label("Attempts").fill("2")
    await button(dialog, "Fork").click()
    await expect(dialog.get_by_role("alert")).to_contain_text("need a verify command")
    assert [each.id for each in await client.list()] == [task.id]
    await dialog.get_by_label("Agent").select_option("checked")
    await button(dialog, "Fork").click()
    await expect(page.get_by_role("link", name="Open the attempt that was kept")).to_be_visible()

    await page.goto(desk.page("", agent="second"))
    for search, found in [
        ('"blue notes"', 1),
        ('"notes blue"', 0),
        ("“the blue” read", 1),
        ('"none', 0),
        ('"blu', 1),
    ]:
        await page.get_by_label("Search").fill(search)
        await expect(page.locator(".task-row")).to_have_count(found)

    await page.get_by_role("link", name="New task").click()
    await page.get_by_label("Prompt").fill("Private words")
    await button(page, "Sign out").click()
    await page.get_by_label("Token").wait_for()
    assert "Private" not in await page.evaluate("JSON.stringify(sessionStorage)")
    await page.get_by_label("Token").fill(LEAD)
    await button(page, "Sign in").click()
    await expect(page.get_by_label("Prompt")).to_have_value("")
