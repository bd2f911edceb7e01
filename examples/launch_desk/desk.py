"""The two agents, and their tools over the board."""

from pathlib import Path

from board import Board, Status

from outlast import Agent, Dir, Handoff, Manifest, ToolContext, ToolError, tool
from outlast.tools.builtin import handoff

OUT = Path("launch-desk").absolute()
board = Board(OUT / "board.db")


@tool(idempotent=True)
def search_assignees(ctx: ToolContext, query: str = "") -> list[dict[str, str]]:
    """Find people and agents by a part of their name or role. With no query, list them all."""
    return ctx.deps.search(query.strip())


@tool(idempotent=True, parallel=False)
def change_assignee(ctx: ToolContext, name: str, note: str = "") -> str | Handoff:
    """Assign this task. An agent takes the work over at once.

    Args:
        name: The assignee's whole name, as `search_assignees` gives it.
        note: For an agent: what it should do.
    """
    assignee = ctx.deps.assignee(name.strip())
    if assignee is None:
        raise ToolError(f"Nobody is named {name!r}. Use search_assignees.")
    ctx.deps.assign(ctx.task_id, assignee["name"])
    if assignee["kind"] == "agent" and assignee["name"] != ctx.agent:
        return Handoff(assignee["name"], note)
    return f"Assigned to {assignee['name']}."


@tool(idempotent=True, parallel=False, needs_approval=lambda status: status == "done")
def change_status(ctx: ToolContext, status: Status) -> str:
    """Change this task's status on the board."""
    ctx.deps.set_status(ctx.task_id, status)
    return f"The status is now {status}."


# Work changes hands only through the board, so the board always says who has it.
TOOLS = [search_assignees, change_assignee, change_status, handoff.with_options(enabled=False)]
BOARD_RULES = " Keep the board up to date. When asked for several changes to it, make them all."

editor = Agent(
    "program editor",
    "Polish the event program in input/: fix spelling, order and layout, and invent nothing. Draft in "
    "working/ and put the result in output/. Write a brief for the assets in handoffs/, then assign the task "
    "to the asset producer." + BOARD_RULES,
    tools=TOOLS,
    handoffs=["asset producer"],
    deps=board,
    manifest=Manifest(
        {
            "working": Dir(description="Drafts"),
            "output": Dir(description="Finished work"),
            "handoffs": Dir(description="Briefs from one agent to the next"),
        }
    ),
)

producer = Agent(
    "asset producer",
    "Read the brief in handoffs/ and the program in output/. Add a banner as SVG and a short post to "
    "output/. For changes to the program's text, assign the task to the program editor." + BOARD_RULES,
    tools=TOOLS,
    handoffs=["program editor"],
    deps=board,
)
