"""The app that release 0.2.0 and this one both serve."""

import os
from pathlib import Path

from outlast import Agent, Sandbox, ToolContext, ask_user, tool, wait_for_event


@tool(needs_approval=True, approval_timeout_s=3600)
def deploy(target: str) -> str:
    with Path(os.environ["DEPLOYS"]).open("a") as deploys:
        print(target, file=deploys)
    return f"shipped to {target}"


@tool
def note(ctx: ToolContext, text: str) -> str:
    ctx.files.write_text(f"{text}.txt", text)
    return text


coder = Agent(
    "coder",
    tools=[deploy, note, ask_user, wait_for_event],
    handoffs=["reviewer"],
    subagents=["coder"],
    protect=["keep/**"],
    verify="true",
)
reviewer = Agent("reviewer", tools=[deploy, note])
online = Agent("online", tools=[deploy, note], sandbox=Sandbox(network=[os.environ["WEB_HOST"]]))
# A test lets only the worker that it kills wait in a command.
slow = Agent("slow", secrets=["SLEEP_S"])
