"""What a page says was done is what the server has recorded, whatever that browser sent. In Chromium."""

import threading

import pytest
from playwright.async_api import expect

from outlast import Agent, ask_user
from outlast.testing import call
from tests.web.support import LEAD, OWNER, button, by_prompt, held, refusal, shipper

pytestmark = pytest.mark.acceptance

TRANSLATE = """button => {
  const font = document.createElement("font");
  font.textContent = "Genehmigen";
  button.replaceChildren(font);
}"""


async def test_of_two_answers_one_counts_and_all_see_whose(deployment, desk, page):
    go_on = threading.Event()
    deployment.cleanup.callback(go_on.set)
    long, ask = (
        f"{'Start. ' * 400}The middle. {'End. ' * 600}",
        call("ask_user", question="Which?", choices=["Red"]),
    )
    model = deployment.script(
        by_prompt(
            {"Ask.": [ask], "Ask later.": [ask.after(go_on)], "Ask much.": [call("ask_user", question=long)]}
        )
    )
    client, agent = deployment.client, Agent("asker", sandbox_tools=False, tools=[ask_user])
    async with deployment.serving(agent):
        task = await client.start("Ask.")
        question = (await deployment.until(task, lambda status: status.question)).question

    # With no worker the question stays open, so both answers get there.
    async with held(page, "**/api/task/pending?*"):
        await page.goto(desk.task_page(task))
        await button(page, "Red").wait_for()
        assert (await desk.post("answer", task, token=LEAD, question=question.id, text="Blue")).is_success
        await button(page, "Red").click()
        outcome = page.locator(".question").get_by_role("status")
        await expect(outcome).to_have_text(
            "Your answer did not count. Answered by lead: BlueYou had written: Red"
        )
    late = await desk.post("answer", task, question=question.id, text="Green")
    assert refusal(late) == (409, "question_closed")
    await deployment.serve(agent)
    await expect(page.get_by_label("Result")).to_be_visible()
    await expect(outcome).to_contain_text("did not count. Answered by lead: Blue")
    await page.reload()
    await expect(page.locator(".step.tool")).to_contain_text("BlueAnswered by lead")
    assert model.requests[-1].last_result == "Blue" and model.requests[-1].user_texts == ["Ask."]

    task = await client.start("Ask later.")
    await page.goto(desk.task_page(task))
    await page.get_by_label("Message").fill("Also mind the logo.")
    go_on.set()
    await button(page, "Red").wait_for()
    await button(page, "Send").click()
    await expect(page.locator(".unread")).to_contain_text("Also mind the logo.")
    await button(page, "Red").click()
    await client.wait(task)
    assert (await deployment.results(task))[0].text == "Red"
    assert "Also mind the logo." in model.requests[-1].user_texts[-1]

    task = await client.start("Ask much.")
    assert (await deployment.until(task, lambda status: status.question)).question.text == long
    for url in (desk.task_page(task), desk.page("inbox")):
        await page.goto(url)
        # The inbox may still have the card of the question before.
        await expect(page.locator(".question .markdown", has_text="Start.")).to_have_text(long)


async def test_an_edit_is_kept_and_of_two_edits_the_one_that_ran_is_shown(deployment, desk, page):
    agent, shipped = shipper()
    deployment.script([call("deploy", target="prod"), "Done."])
    client = deployment.client
    async with deployment.serving(agent):
        tasks = [await client.start(f"Ship {name}.") for name in ("one", "two", "three", "four")]
        approvals = [(await deployment.approvals(task))[0] for task in tasks]
        await client.pause(tasks[3])
        await deployment.until(tasks[3], lambda status: status.state == "paused")
    await page.goto(desk.page("inbox"))
    one, two, three, four = (
        page.locator(".approval", has_text=f"Ship {n}.") for n in ("one", "two", "three", "four")
    )
    await expect(four.get_by_text("The task is paused")).to_be_visible()
    await expect(one.get_by_text("The task is paused")).to_be_hidden()

    for card, target in [(one, "mine"), (two, "mine"), (three, "staging")]:
        await button(card, "Edit").click()
        await card.get_by_label("Arguments").fill(f'{{"target": "{target}"}}')
    await three.get_by_role("link").click()
    await expect(page.locator("h1")).to_have_text("Ship three.")
    await expect(page.get_by_label("Arguments")).to_have_value('{"target": "staging"}')
    await page.go_back()
    await expect(three.get_by_label("Arguments")).to_have_value('{"target": "staging"}')

    async def lose(place, card):
        """Another person, who has the same token, is a moment faster."""
        theirs = {
            "approval": approvals[place].id,
            "approved": True,
            "arguments": {"target": f"theirs {place}"},
        }
        await desk.post("decide", tasks[place], token=OWNER, **theirs)
        await button(card, "Approve edit").click()

    await lose(0, one)
    await expect(one.get_by_role("status")).to_contain_text("when a worker runs")
    await deployment.serve(agent)
    async with held(page, "**/api/inbox?*"):
        await lose(1, two)
    for place, card in enumerate([one, two]):
        await expect(card.get_by_role("status")).to_contain_text(
            "did not count. Approved with an edit by owner"
        )
        await expect(card.locator("dd")).to_have_text(f"theirs {place}")

    await button(three, "Approve edit").click()
    await expect(three.locator("dd")).to_have_text("staging")
    await expect(three.get_by_role("status")).not_to_contain_text("did not count")

    await client.resume(tasks[3])
    await expect(four.get_by_text("The task is paused")).to_be_hidden()
    await button(four, "Approve").evaluate(TRANSLATE)
    await four.get_by_text("Genehmigen").click()
    for task in tasks:
        await client.wait(task)
    assert sorted(target for target, _ in shipped) == ["prod", "staging", "theirs 0", "theirs 1"]
