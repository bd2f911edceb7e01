"""The agents of a chaos run. Each has a sandbox of another kind, so a handoff needs a new one."""

import os

from outlast import Agent, Sandbox, ToolContext, tool
from outlast.engine import in_flight
from outlast.harnesses import HARNESSES
from tests.recovery.app import TOOLS
from tests.recovery.outcome import BACKGROUND

# A call under which several workers die is given up as the likely cause. Here the faults are the cause.
in_flight.MAX_STARTS = 1000


@tool(idempotent=True)
def sign(ctx: ToolContext) -> str:
    """Let commands know which task they are of."""
    ctx.files.write_text(f"{BACKGROUND}/task", ctx.task_id)
    return "signed"


online = Sandbox(network=[os.environ["SHOP"]])
harness = HARNESSES[name]() if (name := os.environ.get("HARNESS")) else None
coder = Agent(
    "coder",
    harness=harness,
    tools=[*TOOLS, sign],
    sandbox=online,
    handoffs=["reviewer"],
    subagents=["helper"],
)
reviewer = Agent("reviewer", harness=harness, tools=TOOLS, handoffs=["coder"], subagents=["helper"])
helper = Agent("helper", harness=harness, tools=TOOLS)
flooder = Agent("flooder", sandbox=Sandbox(disk_mb=20))
