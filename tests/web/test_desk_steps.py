"""A step reads the same on its page as in `outlast log`, whatever its kind. In Chromium."""

import io
import re
from typing import get_args

import pytest
from playwright.async_api import expect
from rich.console import Console

from outlast import Agent, ClaudeCode, Codex
from outlast.cli.conversation import Conversation
from outlast.client.log import Part
from outlast.core.contracts import Decided
from outlast.core.conversation import Reply, ToolCall, ToolResult, UserMessage
from outlast.storage.checkpoints.checkpoint import CallRecord, Checkpoint, StepKind
from outlast.storage.checkpoints.records import Request, now
from outlast.storage.checkpoints.state import TaskState
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.testing import call
from tests.support.harnesses import path_with

pytestmark = pytest.mark.acceptance

MARK = re.compile(r"(?i)\bmark\d+")
marks = (f"mark{number}" for number in range(10_000))


def every_message():
    """Each text is a mark of its own, so one that is missing, repeated or out of place shows."""
    sources = get_args(UserMessage.model_fields["source"].annotation)
    said = [UserMessage(text=next(marks), source=source) for source in sources]
    for tool, argument in [("shell", "command"), ("deploy", "target")]:
        made = ToolCall(id="same", name=tool, arguments=f'{{"{argument}": "{next(marks)}"}}')
        said += [
            Reply(text=next(marks), calls=[made], rejection=next(marks)),
            ToolResult(call_id="same", text=next(marks), notices=[next(marks)], is_error=tool == "shell"),
        ]
    return [*said, UserMessage(text=next(marks), source="person", by=next(marks))]


async def test_every_kind_of_step_has_the_text_that_the_log_has(deployment, desk, page):
    task_store = TaskStore(deployment.client.store, "all")
    task_store.add_request(Request(task="all", prompt="Show all."))
    state = TaskState(agent="coder", next="model", nonce="n")
    for step, kind in enumerate(get_args(StepKind)):
        edit = {"arguments": {"target": next(marks)}, "by": next(marks), "reason": next(marks)}
        decision = Decided(approval="a", approved=True, at=now(), **edit)
        record = CallRecord(key="99.0", tool="deploy", outcome="ran", decision=decision)
        fields = {"summary": next(marks), "messages": every_message(), "call": record}
        task_store.add_checkpoint(
            Checkpoint(task="all", step=step, kind=kind, agent="coder", state=state, **fields)
        )
    log = await deployment.client.log("all")
    drawn = {part.kind for entry in log for part in entry.describe().parts}
    assert drawn == set(get_args(Part.model_fields["kind"].annotation))

    await page.goto(desk.task_page("all"))
    await expect(page.locator(".step")).to_have_count(len(log))
    for summary in await page.locator(".step summary").all():
        await summary.click()
    await expect(page.locator(".step details > div:empty")).to_have_count(0)
    terminal = Conversation(Console(file=io.StringIO(), width=200), brief=False)
    for entry in log:
        step = page.locator(f"[data-step='{entry.step}']")
        printed = "\n".join(line.plain for line in terminal.step(entry))
        assert MARK.findall((await step.inner_text()).lower()) == MARK.findall(printed), entry.kind
        assert await step.locator("h3").text_content() in printed.split("\n")[0]


@pytest.mark.needs("npm")
@pytest.mark.parametrize("harness", [Codex, ClaudeCode])
async def test_each_of_a_harnesses_commands_stands_above_its_output(deployment, desk, page, harness):
    deployment.setenv(PATH=path_with(harness.name))
    deployment.script(
        [
            call("shell", command="echo $((1 + 1)) | tee a.txt")
            + call("shell", command="seq 30; expr 20 + 20"),
            "Done.",
        ]
    )
    await deployment.serve(Agent("coder", harness=harness()))
    await page.goto(desk.task_page(await deployment.client.start("Add.")))
    await expect(page.get_by_label("Result")).to_contain_text("Done.")

    step = page.locator(".step.tool")
    await expect(step.locator(".command, .output")).to_contain_text(["1 + 1", "2", "20 + 20", "30\n40"])
    await expect(step.get_by_text("Changes")).to_be_visible()
    await expect(page.get_by_role("heading", name=f"{harness.title} has answered")).to_be_visible()
    await expect(page.get_by_text("Done.").filter(visible=True)).to_have_count(1)
