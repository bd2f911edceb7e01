"""Anthropic's Claude Code."""

import json
import re

from outlast.harnesses.base import (
    GATEWAY_URL,
    MCP_SERVER,
    RESUME,
    Command,
    Harness,
    Launch,
    ProgramRequest,
    Purpose,
)
from outlast.models.wire import Json

COMPACTION_PROMPT = "CRITICAL: Respond with TEXT ONLY"

_LONGEST_WAIT_MS = str(2**31 - 1)
_VARIABLES = {
    "ANTHROPIC_BASE_URL": GATEWAY_URL,
    "ANTHROPIC_API_KEY": "unused",
    # Without this, a settings file could send the model's requests past the gateway.
    "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
    "API_TIMEOUT_MS": _LONGEST_WAIT_MS,
    "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS": _LONGEST_WAIT_MS,
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    # A resumed process starts in the workspace, so a `cd` that lasted would make a lost sandbox matter.
    "CLAUDE_BASH_MAINTAIN_PROJECT_WORKING_DIR": "1",
    # Claude Code would wait for these after its answer, which takes half an hour for a development server.
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",
    # A refused call is retold in a prompt, where the `@key` of `curl -d @key` would attach that file.
    "CLAUDE_CODE_DISABLE_FILE_MENTIONS": "1",
    "DISABLE_AUTOUPDATER": "1",
    "ENABLE_TOOL_SEARCH": "false",
    "IS_SANDBOX": "1",  # Some providers run commands as root, which Claude Code refuses otherwise.
}
# Sub-agents make overlapping requests, and the other tools leave the workspace or outlast the process.
_LEFT_OUT = (
    *("Agent", "ListAgents", "SendMessage", "Workflow", "EnterWorktree", "ExitWorktree"),
    *("CronCreate", "CronDelete", "CronList", "ScheduleWakeup", "Monitor"),
)
_RELATIVE_RULE = re.compile(r"(Read|Edit|Write)\((?!//|~/)(.+)\)")


class ClaudeCode(Harness):
    name = "claude"
    title = "Claude Code"
    tested_version = "2.1.358"
    api = "messages"
    headers = ("anthropic-beta", "anthropic-version", "x-app", "x-claude-code-")
    session_header = "x-claude-code-session-id"
    session_directory = ".claude/projects"
    session_mark = '"type":"api-request"'
    instruction_files = ("CLAUDE.md", ".claude/CLAUDE.md")
    settings_files = (".claude/settings.json", ".claude/settings.local.json")
    npm_program = "@anthropic-ai/claude-code-linux-*/claude"

    def command(self, launch: Launch) -> Command:
        left_out = _LEFT_OUT if launch.web_search else (*_LEFT_OUT, "WebSearch")
        options = {
            "input-format": "stream-json",
            "output-format": "stream-json",
            "permission-mode": "bypassPermissions",
            "mcp-config": json.dumps(
                {"mcpServers": {MCP_SERVER: {"type": "http", "url": f"{GATEWAY_URL}/mcp"}}}
            ),
            "settings": json.dumps({"skipWebFetchPreflight": True}),
            "disallowed-tools": ",".join([*left_out, *launch.denied]),
            "append-system-prompt": f"{launch.instructions}\n\nA `cd` lasts only for its own command.",
            "model": launch.model,
            "resume": launch.session,
        }
        given = (f"--{name}={value}" for name, value in options.items() if value)
        arguments, variables = ["--print", "--verbose", *given, *self.arguments], dict(_VARIABLES)
        if launch.context_window:
            variables["CLAUDE_CODE_AUTO_COMPACT_WINDOW"] = str(launch.context_window)
        if launch.prompt == RESUME:
            variables |= {"CLAUDE_CODE_RESUME_INTERRUPTED_TURN": "1", "CLAUDE_CODE_RESUME_PROMPT": RESUME}
            return Command(arguments, "", variables)
        # A prompt that begins with a slash would be taken for one of Claude Code's own commands.
        text = f"Message: {launch.prompt}" if launch.prompt.startswith("/") else launch.prompt
        line = json.dumps({"type": "user", "message": {"role": "user", "content": text}})
        return Command(arguments, f"{line}\n", variables)

    def purpose(self, request: ProgramRequest) -> Purpose:
        if self.session_header not in request.headers:
            return "other"
        last = next(message for message in reversed(request.conversation) if message["role"] == "user")
        if any(block.get("text", "").startswith(COMPACTION_PROMPT) for block in _blocks(last)):
            return "compaction"
        return "turn" if any("input_schema" in tool for tool in request.fields.get("tools", ())) else "other"

    def without_resumes(self, conversation: list[Json]) -> list[Json]:
        return [_without_resume(each) if each["role"] == "user" else each for each in conversation]

    def denied(self, settings: str, directory: str) -> list[str]:
        try:
            rules = json.loads(settings)["permissions"]["deny"]
        except (ValueError, LookupError, TypeError, RecursionError):
            return []  # Claude Code too passes over a file that it cannot use.
        rules = rules if isinstance(rules, list) else []
        return [_anchored(rule, directory) for rule in rules if isinstance(rule, str) and rule.isprintable()]


def _anchored(rule: str, directory: str) -> str:
    """The rule with an absolute path, so that it means the same wherever Claude Code starts."""
    if not (found := _RELATIVE_RULE.fullmatch(rule)):
        return rule
    tool, glob = found[1], found[2].removeprefix("./")
    at_any_depth = "" if "/" in glob.rstrip("/*") else "**/"
    literal = re.sub(r"[][()*\\]", "?", directory)
    return f"{tool}(/{literal}/{at_any_depth}{glob.lstrip('/')})"


def _blocks(message: Json) -> list[Json]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _without_resume(message: Json) -> Json:
    """The message without `RESUME`, which Claude Code joins to the text before it after adding a newline."""
    blocks = _blocks(message)
    kept = [block for block in blocks if block.get("text", "").rstrip() != RESUME]
    if len(kept) in (0, len(blocks)):
        return message
    if kept[-1] is not blocks[-1]:
        kept[-1] = kept[-1] | {name: value for name, value in blocks[-1].items() if name == "cache_control"}
        if "text" in kept[-1]:
            kept[-1]["text"] = kept[-1]["text"].removesuffix("\n")
    return message | {"content": kept}
