"""The agents of the crash tests. Their tools' effects are lines in a file that no checkpoint holds."""

import json
import os
import shutil
import time
from pathlib import Path

from outlast import Agent, Mount, Sandbox, ToolContext, shell, tool


def _act(ctx, label):
    """Have the effect, and return unless the test holds this label back."""
    outside = Path(os.environ["OUTSIDE"])
    effect = {"task": ctx.task_id, "label": label, "key": ctx.idempotency_key}
    with (outside / "effects").open("a") as effects:
        effects.write(json.dumps(effect) + "\n")
    while (outside / f"hold-{label}").exists():
        time.sleep(0.02)


@tool
def charge(ctx: ToolContext, label: str, seconds: float = 0) -> str:
    """Must not happen twice."""
    _act(ctx, label)
    time.sleep(seconds)
    return f"charged {label}"


@tool(needs_approval=True)
def deploy(ctx: ToolContext, label: str) -> str:
    """Must not happen twice, nor without leave."""
    _act(ctx, label)
    return f"deployed {label}"


@tool(idempotent=True)
def upsert(ctx: ToolContext, label: str, seconds: float = 0) -> str:
    """May happen again under the same key."""
    _act(ctx, label)
    time.sleep(seconds)
    return f"upserted {label}"


publish = upsert.with_options(name="publish", needs_approval=True)


@tool(idempotent=True)
def note(ctx: ToolContext, text: str) -> str:
    """Append to the workspace's log from the worker."""
    ctx.files.write_text("log", ctx.files.read_text("log") + f"{text}\n")
    return "noted"


TOOLS = [charge, deploy, upsert, publish, note]

coder = Agent("coder", tools=TOOLS, handoffs=["reviewer"])
reviewer = Agent("reviewer", tools=TOOLS, handoffs=["coder"])
careful = Agent("careful", tools=[shell.with_options(needs_approval=lambda command: "wc" in command)])
if shutil.which("slirp4netns"):  # A worker refuses an app whose sandbox it cannot make.
    online = Agent("online", sandbox=Sandbox(network=True))
if mountable := os.environ.get("MOUNTABLE"):
    analyst = Agent("analyst", tools=TOOLS, mountable=[Mount(mountable, read_only=False)])
