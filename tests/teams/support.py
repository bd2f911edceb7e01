"""A scripted team, in which each prompt has its own replies."""

from functools import reduce
from operator import add

from outlast import Agent, ToolContext, ask_user, sleep, tool, wait_for_event
from outlast.testing import call

ship = tool(lambda: "shipped", name="ship", needs_approval=True)


@tool
def put(ctx: ToolContext, path: str, text: str) -> str:
    """Write a file, with no sandbox."""
    ctx.files.write_text(path, text)
    return "written"


def member(name="coder", **options):
    """It starts no sandbox unless it is asked to, which keeps these tests quick."""
    tools = [put, ship, ask_user, sleep, wait_for_event, *options.pop("tools", ())]
    return Agent(name, **{"tools": tools, "subagents": ["coder"], "sandbox_tools": False, **options})


def by_prompt(**scripts):
    """A prompt's first word picks the replies. After those, the model repeats the last text."""

    def reply(request):
        turns = scripts.get(request.prompt.split()[0], [])
        turn = turns[request.turn] if request.turn < len(turns) else request.last_text
        return turn(request) if callable(turn) else turn

    return reply


def delegating(*prompts, agent="coder"):
    return reduce(add, (call("delegate", agent=agent, task=prompt) for prompt in prompts))


def write(path, text):
    return call("put", path=path, text=text)


def states(status):
    return [child.state for child in status.children]


async def files_of(client, task):
    entries = await client.entries(task)
    return {
        path: (await client.read_file(task, path)).decode()
        for path, entry in entries.items()
        if entry.kind == "file"
    }
