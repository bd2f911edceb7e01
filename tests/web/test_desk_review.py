"""Reviewing a task's change and taking it home, in Chromium."""

import subprocess
import tarfile
import threading

import pytest
from playwright.async_api import expect

from outlast.testing import call, say
from tests.web.support import button, saved, write_tree

pytestmark = pytest.mark.acceptance

MODULES = {f"m{number:03}.py": "" for number in range(300)}
IMPORT_ALL = "cd app && python3 -m compileall -q ."
MANY = "mkdir app/many && cd app/many && for n in $(seq 100 349); do echo $n > $n.txt; done"


async def test_the_whole_change_is_shown_and_downloaded_as_diff_has_it(deployment, desk, page, tmp_path):
    app = write_tree(tmp_path / "home/app", {**MODULES, "zoo.py": "LIONS = 1\n"})
    edit = call("edit_file", path="app/zoo.py", old="= 1", new="= 2")
    deployment.script([edit, call("shell", command=IMPORT_ALL), call("shell", command=MANY), "Done."])
    await deployment.serve()
    task = (await deployment.client.run("More lions.", files=[app])).id

    await page.goto(desk.task_page(task))
    await page.get_by_role("link", name="Changes 251").click()
    listed = page.get_by_label("Changed files").get_by_role("link")
    await expect(listed).to_have_count(251)
    await listed.last.click()
    await expect(page.locator(".file-card").last.locator(".patch > .added")).to_have_text("+LIONS = 2")
    await expect(page.locator(".file-card").last.locator("mark").last).to_be_in_viewport()
    with tarfile.open(await saved(page, "Workspace")) as workspace:
        assert workspace.extractfile("app/zoo.py").read() == b"LIONS = 2\n"
        assert sum(name.endswith(".pyc") for name in workspace.getnames()) == 301

    await page.get_by_label("To step").fill("99")
    await button(page, "Show").click()
    await expect(page.get_by_role("alert")).to_contain_text("no step 99")
    await page.get_by_label("To step").fill("4")
    await button(page, "Show").click()
    await expect(listed).to_have_text(["Mapp/zoo.py+1\N{MINUS SIGN}1"])
    await page.get_by_text("Apply it to your own files").click()
    command = (await page.locator("code", has_text="git ").inner_text()).split()
    subprocess.run([*command[:-1], await saved(page, "Patch")], cwd=app, check=True)
    assert (app / "zoo.py").read_text() == "LIONS = 2\n"
    with tarfile.open(await saved(page, "Changed files")) as changed:
        assert changed.getnames() == ["app/zoo.py"]

    await page.get_by_role("link", name="Show 301 ignored files").click()
    await expect(listed).to_have_count(302)
    await page.get_by_label("Filter files").fill("zoo.py")
    await page.get_by_role("link", name="View app/zoo.py").click()
    await expect(page.locator(".source")).to_have_text("LIONS = 2")
    await page.get_by_label("Step", exact=True).fill("0")
    await button(page, "Show").click()
    await expect(page.locator(".source")).to_have_text("LIONS = 1")


async def test_the_files_of_a_running_task_name_their_step(deployment, desk, page):
    go_on = threading.Event()
    deployment.cleanup.callback(go_on.set)
    second = call("shell", command="echo two > two.txt").after(go_on)
    deployment.script([call("shell", command="echo one > one.txt"), second, say("Done.")])
    await deployment.serve()
    task = await deployment.client.start("Write.")
    await deployment.until(task, lambda status: status.step == 2)

    await page.goto(desk.page("files", id=task))
    await expect(page.get_by_text("Files as of step 2")).to_be_visible()
    await expect(page.get_by_label("Files").get_by_role("link")).to_have_text(["one.txt"])
    go_on.set()
    await page.get_by_role("link", name="Show the latest").click()
    await expect(page.get_by_text("Files as of step 4")).to_be_visible()
    await expect(page.get_by_label("Files").get_by_role("link")).to_have_text(["one.txt", "two.txt"])
