"""Starting a task from the form, in Chromium."""

import shutil
import subprocess

import pytest
from playwright.async_api import expect

from outlast import Agent
from outlast.testing import call, say
from tests.web.support import button, drop, write_tree

pytestmark = pytest.mark.acceptance

PROJECT = {
    ".gitignore": ".env\nbuild/\n",
    ".env": "KEY=hunter2",
    ".venv/pyvenv.cfg": "",
    "build/out.o": "",
    "run": "echo ran\n",
    "build/tracked.txt": "tracked, though ignored",
    'odd/100%22 "a\\b"\r': "odd",
    "one/é util.py": "one",
    "two/é util.py": "two",
    **{f"many/{number}.txt": str(number) for number in range(250)},
}
COMMIT = """git init -q && git add -A . :!.venv && git add -f build/tracked.txt &&
git -c user.name=A -c user.email=a@example.com commit -qm One"""


def checkout(root):
    write_tree(root, PROJECT)
    (root / "run").chmod(0o755)
    (root / "start").symlink_to("run")
    (root / "first").symlink_to("one")
    subprocess.run(COMMIT, shell=True, cwd=root, check=True)
    return root


async def test_a_folder_is_picked_or_dropped_and_attached_as_by_file(deployment, desk, page, tmp_path):
    project, notes = checkout(tmp_path / "shop"), write_tree(tmp_path / "notes", PROJECT)
    deployment.script(
        [call("shell", command="cd shop && ./run && git status --short && git log --format=%s"), "Done."]
    )
    await deployment.serve(
        Agent("talker", description="Only talks"), Agent("coder", description="Changes code")
    )

    await page.get_by_role("link", name="New task").click()
    await page.get_by_label("Prompt").fill("Look around.")
    await expect(page.get_by_label("Agent").locator("option")).to_contain_text(["Only talks", "Changes code"])
    await page.get_by_label("Agent").select_option("coder")
    await page.get_by_label("Choose a folder").set_input_files(project)
    await expect(page.locator(".attached")).to_contain_text("without .env, .venv/, build/out.o")
    await drop(page, notes, project / "one/é util.py")
    await expect(page.locator(".attached > li")).to_have_count(3)
    await page.get_by_label("Choose files").set_input_files(project / "two/é util.py")
    await expect(page.get_by_role("alert")).to_contain_text("Two attachments are named “é util.py”")
    await button(page, "Remove é util.py").first.click()

    await page.go_back()
    await page.go_forward()
    await expect(page.get_by_label("Prompt")).to_have_value("Look around.")
    await expect(page.locator(".attached code")).to_have_text(["shop", "notes", "é util.py"])
    await expect(page.get_by_label("Agent")).to_have_value("coder")

    async def once_progress_shows(route):
        await expect(page.get_by_role("progressbar")).to_be_visible()
        await route.continue_()

    await page.route("**/api/tasks?*", once_progress_shows)
    await button(page, "Start task").click()
    await expect(page.locator(".step .output")).to_have_text("ran\nOne")
    await expect(page.locator("[data-step='0'] .notice")).to_contain_text("Left out: notes/.env, shop/.env")

    [task] = await deployment.client.list()
    shutil.rmtree(notes / "build")  # `--file` reads a `.gitignore` only in a checkout.
    by_file = await deployment.client.run("Again.", files=[project, notes, project / "two/é util.py"])
    trees = [await deployment.client.entries(id, step=0) for id in (task.id, by_file.id)]
    got, wanted = (
        {
            path: (entry.kind, entry.size, entry.mode & 0o100)
            for path, entry in tree.items()
            if "/.git/" not in path
        }
        for tree in trees
    )
    assert (task.agent, got) == ("coder", wanted)
    assert "shop/.env" not in got and await deployment.text(task.id, "é util.py") == "two"

    await button(page.locator("[data-step='1']"), "Fork from here").click()
    await expect(page.get_by_role("dialog").locator("option")).to_contain_text(["at work", "talker", "coder"])


async def test_a_form_sent_again_after_a_lost_answer_starts_nothing_by_mistake(
    deployment, desk, page, tmp_path
):
    deployment.script(say("Done."))
    await deployment.serve(Agent("coder"))

    async def lose_the_answer(route):
        await route.fetch()
        await route.abort()

    async def send_and_lose(prompt):
        await page.get_by_role("link", name="New task").click()
        await expect(page.get_by_label("Prompt")).to_have_value("")
        await page.get_by_label("Prompt").fill(prompt)
        await page.route("**/api/tasks?*", lose_the_answer, times=1)
        await button(page, "Start task").click()
        await expect(page.get_by_role("alert")).to_contain_text("cannot be reached")

    await page.get_by_role("link", name="New task").click()
    await page.get_by_label("Prompt").fill("Read it.")
    await page.get_by_label("Choose files").set_input_files(write_tree(tmp_path, {"a.txt": "one"}) / "a.txt")
    await expect(page.locator(".attached")).to_contain_text("3 B")
    (tmp_path / "a.txt").unlink()
    await button(page, "Start task").click()
    await expect(page.get_by_role("alert")).to_contain_text("a.txt has changed since it was attached")
    await button(page, "Remove a.txt").click()
    await page.get_by_label("Prompt").clear()

    await send_and_lose("The same.")
    await button(page, "Start task").click()
    await expect(page.locator("h1")).to_have_text("The same.")

    await send_and_lose("The first.")
    await page.reload()
    await page.get_by_label("Prompt").fill("The second.")
    await button(page, "Start task").click()
    await expect(page.get_by_role("alert")).to_contain_text("Nothing new was started")
    await expect(page.get_by_label("Prompt")).to_have_value("The second.")
    await button(page, "Start this as a new task").click()
    await expect(page.get_by_label("Result")).to_be_visible()
    assert [task.title for task in await deployment.client.list()] == [
        "The second.",
        "The first.",
        "The same.",
    ]
