"""The app and script of the recorded tasks. They touch every kind of step and record."""

from outlast import Agent, ToolContext, ask_user, sleep, tool, wait_for_event
from outlast.testing import call


@tool
def note(ctx: ToolContext, text: str) -> str:
    ctx.files.write_text(f"notes/{text}.txt", text)
    return text


@tool(needs_approval=True, approval_timeout_s=100 * 365 * 86400)
def deploy(target: str) -> str:
    return f"shipped to {target}"


AGENTS = (
    Agent("coder", tools=[note, deploy], handoffs=["reviewer"], verify="test -x run.sh"),
    Agent("reviewer", tools=[deploy]),
    Agent("lead", tools=[ask_user, deploy, sleep, wait_for_event], subagents=["lead"]),
)

FILES = (
    "echo 'echo hello' > run.sh; chmod 755 run.sh; ln -s run.sh link; mkdir empty;"
    "touch -d @1700000000 run.sh;"
    "head -c 5000000 /dev/zero > large; for n in 1 2 3; do yes $n | head -c 200000 > packed-$n; done"
)
SCRIPT = [
    call("shell", command=FILES).with_reasoning(),
    call("note", text="a") + call("note", text="b"),
    call("deploy", target="prod"),
    call("handoff", agent="reviewer", note="Check it."),
    call("deploy", target="prod"),
    call("shell", command="./link; cat notes/*; wc -c < large"),
    lambda request: request.last_result,
]
TEAM_SCRIPTS = {
    "team": [
        call("delegate", agent="lead", task="write") + call("delegate", agent="lead", task="ship"),
        call("ask_user", question="Go on?"),
        call("sleep", seconds=0.1),
        call("wait_for_event", name="ci", timeout_s=3600),
        "Done.",
    ],
    "write": [call("shell", command="echo written > file"), "Written."],
    "ship": [call("deploy", target="prod"), "Shipped."],
}


def script(request):
    line = TEAM_SCRIPTS.get(request.prompt, SCRIPT)[request.turn]
    return line(request) if callable(line) else line
