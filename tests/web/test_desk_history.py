"""How a task got where it is: its attempts, merges, forks, follow-ups and people. In Chromium."""

import subprocess
import threading

import pytest
from playwright.async_api import expect

from outlast import Agent, Limits, Model, Prices, ask_user
from outlast.storage.checkpoints.links import add_link
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.testing import call, say
from tests.web.support import button, by_prompt, held, saved, write_tree

pytestmark = pytest.mark.acceptance


def shell(command):
    return call("shell", command=command)


def delegate(*tasks, agent="coder"):
    first, *others = (call("delegate", agent=agent, task=task) for task in tasks)
    return sum(others, first)


async def test_the_winner_a_conflict_the_real_asker_and_each_fork_are_named(deployment, desk, page, tmp_path):
    never, first, resolve = threading.Event(), threading.Lock(), threading.Event()
    for event in (never, resolve):
        deployment.cleanup.callback(event.set)
    scripts = by_prompt(
        {
            "Try.": [say("First words.") + shell("touch ok"), say("Last words.")],
            "Merge.": [delegate("Write a.", "Write b."), shell("echo ab > x.txt").after(resolve)],
            "Write a.": [shell("echo a > x.txt")],
            "Write b.": [shell("echo b > x.txt"), say("Line.\n" * 30)],
            "Lead.": [delegate("Pass it on.", agent="middle")],
            "Pass it on.": [delegate("Pick a colour.")],
            "Pick a colour.": [call("ask_user", question="Which?")],
        }
    )

    def model(request):
        loses = request.prompt == "Try." and request.turn == 0 and not first.acquire(blocking=False)
        return say("Late.").after(never) if loses else scripts(request)

    deployment.script(model)
    await deployment.serve(
        Agent("coder", tools=[ask_user]),
        Agent("lead", subagents=["coder", "middle"]),
        Agent("middle", subagents=["coder"]),
    )
    client, family = deployment.client, page.get_by_label("Related tasks")
    best = await client.run("Try.", attempts=3, verify="test -e ok")
    await page.goto(desk.task_page(best.id))
    await expect(page.locator(".step.attempts .reply")).to_have_text(["First words.", "Last words."])
    await expect(page.get_by_label("Result")).to_contain_text("Last words.")
    await expect(page.locator(".step.attempts .reply").filter(visible=True)).to_have_text(["First words."])
    [winner] = [child.id for child in best.children if child.state == "completed"]
    await expect(
        family.locator(".relative", has=page.get_by_text("kept", exact=True)).get_by_role("link")
    ).to_have_attribute("title", winner)
    await expect(family.locator(".reason")).to_contain_text(["another attempt passed first"] * 2)
    await family.locator(".relative", has=page.locator(".reason")).first.get_by_role("link").click()
    await expect(page.locator(".at-rest")).to_contain_text("another attempt passed first")
    await page.get_by_role("link", name="Open the attempt that was kept").click()
    await expect(page.locator(".at-rest")).to_contain_text("its work was kept")

    forks = [await client.fork(best.id, best.step, say=text) for text in ("In red.", "In blue.", None)]
    await page.goto(desk.task_page(best.id))
    rows = family.locator(".relative", has_text="fork at step").get_by_role("link")
    await expect(rows).to_have_text(["In red.", "In blue.", forks[2]])

    task = await client.start(
        "Merge.", agent="lead", files=[write_tree(tmp_path, {"x.txt": "x\n"}) / "x.txt"]
    )
    await page.goto(desk.task_page(task))
    step, warning = (
        page.locator(".step", has=page.locator(".badge", has_text="merge conflict")),
        page.locator(".now .notice"),
    )
    await expect(step.locator(".notice")).to_contain_text("x.txt")
    await expect(warning.get_by_role("link")).to_have_text(f"Step {await step.get_attribute('data-step')}")
    resolve.set()
    await expect(page.get_by_label("Result")).to_be_visible()
    await expect(warning).to_have_count(0)
    await step.get_by_role("link", name="Show the conflict").click()
    await expect(page.locator(".patch")).to_contain_text("<<<<<<<")

    task = await client.start("Lead.", agent="lead")
    await page.goto(desk.task_page(task))
    await expect(page.locator(".question h2")).to_have_text("coder asks")
    await expect(page.locator(".question .of-task")).to_have_text("Pick a colour.")
    await expect(page.get_by_label("Message")).to_be_visible()
    await client.cancel(task)
    await client.wait(task)


async def test_follow_ups_keep_every_answer_and_suggest_limits_that_work(deployment, desk, page):
    scripts = by_prompt(
        {
            "Talk.": [say(f"Answer {number}.") for number in range(4)]
            + [say("Many:\n\n" + "1. item\n" * 1000)],
            "Count.": [call("missing"), say("Counted."), *[call("missing")] * 4],
            "Share.": [delegate(*"abcd", agent="first")],
        }
    )
    deployment.script(scripts)
    priced = Model("scripted", prices=Prices(input=0.01, output=0.01))
    await deployment.serve(
        *(Agent(name, model=priced, sandbox_tools=False) for name in ("first", "second")),
        Agent("lead", subagents=["first"]),
    )
    client, result = deployment.client, page.get_by_label("Result")
    task = (await client.run("Talk.", by="script", labels={"team": "web"})).id
    await page.goto(desk.task_page(task))
    await expect(page.locator(".cost").first).to_contain_text("$0.00000")

    await page.get_by_text("Limits and agent").click()
    await page.get_by_role("combobox", name="Agent").select_option("second")
    await button(page, "Resume").click()
    await expect(result).to_contain_text("Answer 1.")
    async with held(page, "**/api/task/events?*"):
        await client.resume(task, "Back to you.", agent="first", by="colleague")
        await client.wait(task)
    await expect(result).to_contain_text("Answer 2.")
    await expect(page.locator(".reply").filter(visible=True)).to_have_text(["Answer 0.", "Answer 1."])
    for answer in ("Answer 3.", "Many:"):
        await page.get_by_label("Message").fill("More.")
        await button(page, "Resume").click()
        await expect(result).to_contain_text(answer)
    assert (await client.status(task)).agent == "first"
    room = """list => {
      const pen = new OffscreenCanvas(1, 1).getContext("2d");
      pen.font = getComputedStyle(list).font;
      return parseFloat(getComputedStyle(list).paddingLeft) - pen.measureText("1000. ").width;
    }"""
    assert await result.locator("ol").evaluate(room) >= 0
    await expect(page.locator(".acted li")).to_contain_text(
        ["Started by script (claimed)", "Resumed by owner at", "Resumed by colleague (claimed)"]
    )

    add_link(TaskStore(client.store, task), "Pull request #7", "https://example.com/acme/shop/pull/7")
    link = page.locator(".task-head").get_by_role("link", name="Pull request #7")
    await expect(link).to_have_attribute("href", "https://example.com/acme/shop/pull/7")

    counted = (await client.run("Count.", limits=Limits(turns=3))).id
    await client.resume(counted, "Again.")
    shared = (await client.run("Share.", agent="lead", limits=Limits(turns=2))).id
    for limited, cause, turns in [(counted, "limit of 3 turns", "6"), (shared, "Too little is left", "12")]:
        await page.goto(desk.task_page(limited))
        await expect(page.get_by_label("Failure")).to_contain_text(cause)
        await expect(page.get_by_label("Failure")).to_contain_text(f"outlast resume {limited} --max-turns")
        await expect(page.get_by_label("Model replies")).to_have_value(turns)
        await button(page, "Resume").click()
        await expect(result).to_contain_text("Done.")

    await page.get_by_role("link", name="Spending").click()
    names = page.locator("tbody th")
    await expect(names).to_have_text([row.name for row in await client.usage("agent")])
    await page.get_by_label("Group by").select_option("label:team")
    used = (await client.status(task)).usage
    await expect(page.locator("tr", has_text="web").locator("td")).to_contain_text(
        ["$0.000", "1", "5", f"{used.input_tokens:,}"]
    )

    fork = await client.fork(task, 1)
    await client.wait(fork)
    for doomed in (task, fork):
        await page.goto(desk.task_page(doomed))
        await expect(page.locator(".task-head code")).to_have_text(doomed)
        await button(page, "Delete").click()
        await expect(button(page, "Back")).to_be_focused()
        await button(page, "Delete task").click()
        if doomed == task:
            await expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(fork)
    await expect(page.get_by_role("heading", name="Tasks", exact=True)).to_be_visible()
    await expect(page.locator(".task-row", has_text=task)).to_be_visible()
    await expect(page.locator(".task-row", has_text=fork)).to_have_count(0)


async def test_an_interrupt_and_a_review(deployment, desk, page):
    lines = "mkdir -p db && seq -f 'line %g' 3000 > db/1.sql && echo note > notes.txt"
    model = deployment.script(
        [shell("echo one; sleep 600"), shell("echo two; sleep 600"), shell(lines), "Done."]
    )
    await deployment.serve(Agent("coder", review=["db/**"]))
    task = await deployment.client.start("Work.")
    await page.goto(desk.task_page(task))

    await expect(page.get_by_label("Live output")).to_contain_text("one")
    await button(page, "Interrupt").click()
    await expect(page.locator(".step .output")).to_contain_text("one")
    await expect(page.locator(".step .badge")).to_have_text("interrupted")
    await expect(page.locator(".step", has_text="Interrupt sent by")).to_have_count(1)
    await expect(page.get_by_text("Message sent")).to_have_count(0)
    await button(page, "Let it go on").click()
    await expect(page.get_by_label("Live output")).to_contain_text("two")
    await page.get_by_label("Message").fill("Write the migration.")
    await button(page, "Interrupt").click()

    card = page.get_by_label("Review of a change")
    await expect(card.locator("h2")).to_have_text("coder asks to keep a change")
    assert "Write the migration." in model.requests[-1].user_texts[-1]
    await expect(card.locator(".caption code")).to_have_text(["db/1.sql", "db/1.sql", "notes.txt"])
    await expect(card.locator("footer").get_by_role("button")).to_have_text(["Approve", "Reject"])
    await page.get_by_role("link", name="Inbox").click()
    for _ in range(2):
        await card.get_by_role("button", name="Show more").click()
    await expect(card.locator(".patch > .added")).to_have_count(3001)
    await button(card, "Approve").click()
    await card.get_by_role("link").click()
    await expect(page.locator(".decision")).to_contain_text("Approved by owner")
    assert await deployment.text(task, "notes.txt") == "note\n"


async def test_a_page_opens_where_its_reader_was_and_every_patch_applies(deployment, desk, page, tmp_path):
    app = write_tree(
        tmp_path / "home/app", {".gitignore": "*.log\n", "run.log": "mine", "dos.txt": "a\r\nb\r\n"}
    )
    subprocess.run("git init -q && git add -A", shell=True, cwd=app, check=True)
    work = (
        r"echo note > NOTES.md; cd app; printf 'a\r\nc\r\n' > dos.txt; echo theirs > run.log; "
        "for n in $(seq 10 39); do seq 60 > $n.txt; done; git add -A"
    )
    deployment.script([shell(work), *[shell("seq 12")] * 4, shell("echo busy; sleep 600")])
    await deployment.serve()
    task = await deployment.client.start("Work.", files=[app])
    await deployment.until(task, lambda status: status.step == 11)

    await page.goto(desk.page("review", id=task))
    card = page.locator(".file-card", has_text="app/30.txt")
    await card.evaluate("card => card.scrollIntoView()")
    line = card.locator(".added", has_text="+50")
    await line.scroll_into_view_if_needed()
    await expect(line).to_be_in_viewport()
    await page.get_by_role("link", name="Activity").dispatch_event("click")  # `click` would scroll.
    await expect(page.get_by_label("Live output")).to_be_in_viewport()
    await page.go_back()
    await expect(line).to_be_in_viewport()

    await page.get_by_label("Changed files").get_by_role("link", name="dos.txt").click()
    await expect(page.locator(".file-card", has_text="dos.txt").locator(".cr")).to_have_count(3)
    await expect(page.locator(".unseen")).to_have_count(0)

    await page.get_by_role("link", name="ignored files").click()
    await expect(page.get_by_label("Changed files").get_by_role("link", name="run.log")).to_be_visible()
    for label, options, folder in [
        ("Patch of app/", ["-p2"], app),
        ("Patch of the other files", [], app.parent),
    ]:
        patch = await saved(page, label)
        subprocess.run(["git", "--work-tree=.", "apply", *options, patch], cwd=folder, check=True)
    assert [(app / name).read_bytes() for name in ("dos.txt", "run.log", "../NOTES.md")] == [
        b"a\r\nc\r\n",
        b"mine",
        b"note\n",
    ]

    await page.get_by_label("From step").fill("4")
    await page.get_by_label("To step").fill("3")
    await button(page, "Show").click()
    await expect(page.get_by_role("alert")).to_contain_text("Step 4 comes after step 3")
    await expect(page.get_by_role("group", name="Download")).to_have_count(0)
    await deployment.client.cancel(task)
    await deployment.client.wait(task)
