"""What lets one script serve Codex and Claude Code as well as Outlast's own loop."""

import json
import re
from dataclasses import replace

from outlast.agents.prompts import RETOLD_REPLY
from outlast.harnesses.base import MCP_SERVER
from outlast.harnesses.claude_code import COMPACTION_PROMPT
from outlast.testing.requests import ModelRequest
from outlast.testing.turns import Call, Turn

FILLER = "No response requested."
"""Claude Code puts this in the model's mouth when it is given a prompt in the middle of a turn."""

SUMMARY = re.compile(r"\[A scripted summary of (\d+) turns\.\]")
_WAIT_MS = 30_000
"""The longest that Codex waits for a command in one call."""
_RUN_TO_THE_END = """// @exec: {"yield_time_ms": 3600000}
let step = await tools.exec_command(%s), output = step.output;
while (step.session_id != null) {
  step = await tools.write_stdin({session_id: step.session_id, yield_time_ms: %d});
  output += step.output;
}
text(output)"""


def asks_for_a_summary(request: ModelRequest) -> bool:
    is_codex = '"request_kind":"compaction"' in request.headers.get("x-codex-turn-metadata", "")
    return is_codex or request.last_text.startswith(COMPACTION_PROMPT)


def as_summary(turn: Turn, request: ModelRequest) -> Turn:
    """The summary says how many turns it stands for, so that the script goes on at the right one."""
    text = f"[A scripted summary of {request.turn} turns.] {''.join(turn.chunks)}"
    return replace(turn, chunks=(f"<summary>{text}</summary>",))


def turn_after(text: str, turn: int) -> int:
    """The number of replies so far, given a user text that may sum up or retell earlier ones."""
    if summary := SUMMARY.search(text):
        return int(summary[1])
    return turn + text.split("\n").count(RETOLD_REPLY)


def translated(turn: Turn, request: ModelRequest) -> Turn:
    """The calls of `shell`, and of the agent's own tools, as the program that asks wants them."""
    return replace(turn, calls=tuple(_translated(call, request.tools) for call in turn.calls))


def _translated(call: Call, tools: list[str]) -> Call:
    if (own := f"mcp__{MCP_SERVER}__{call.name}") in tools:
        return replace(call, name=own)
    if call.name != "shell" or "shell" in tools:
        return call
    command = json.loads(call.arguments)["command"]
    if "Bash" in tools:
        return Call("Bash", json.dumps({"command": command}), call.id)
    arguments = json.dumps({"cmd": command, "login": False, "yield_time_ms": _WAIT_MS})
    if "exec_command" in tools:
        return Call("exec_command", arguments, call.id)
    return Call("exec", _RUN_TO_THE_END % (arguments, _WAIT_MS), call.id) if "exec" in tools else call
