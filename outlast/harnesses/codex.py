"""OpenAI's Codex."""

import json
import re
from pathlib import Path

from outlast.core.conversation import ToolCall
from outlast.harnesses.base import (
    GATEWAY_URL,
    HOME_PATH,
    MCP_SERVER,
    RESUME,
    Command,
    Harness,
    Launch,
    ProgramRequest,
    Purpose,
)
from outlast.models.wire import Json, is_json_object

_SETTINGS: Json = {
    "model_provider": "outlast",
    "model_providers.outlast.name": "Outlast",
    "model_providers.outlast.base_url": f"{GATEWAY_URL}/v1",
    "model_providers.outlast.wire_api": "responses",
    "model_providers.outlast.stream_idle_timeout_ms": 2**31 - 1,
    f"mcp_servers.{MCP_SERVER}.url": f"{GATEWAY_URL}/mcp",
    f"mcp_servers.{MCP_SERVER}.required": True,
    # The worker has to see these calls in the reply, so they must not be made from JavaScript.
    "features.code_mode.direct_only_tool_namespaces": [f"mcp__{MCP_SERVER}"],
    "approval_policy": "never",
    "sandbox_mode": "danger-full-access",
    # The databases are only indexes of the session, and would be stored again at every step.
    "sqlite_home": f"{HOME_PATH}/.cache/codex",
    "allow_login_shell": False,  # An image's /etc/profile would replace the sandbox's PATH.
    "check_for_update_on_startup": False,
    "analytics.enabled": False,
    "feedback.enabled": False,
    "agents.enabled": False,
    **{f"features.{name}": False for name in ("apps", "goals", "image_generation", "multi_agent", "plugins")},
    "features.shell_snapshot": False,
}
_ACTION = re.compile(r"""\bcmd"?: ?(["'`])((?:\\.|(?!\1).){1,200})|\*\*\* \w+ File: ([^\\\n]+)""", re.DOTALL)


class Codex(Harness):
    name = "codex"
    title = "Codex"
    tested_version = "0.177.4"
    api = "responses"
    headers = ("x-codex-", "x-openai-internal-", "openai-beta", "originator", "session-id", "thread-id")
    session_header = "session-id"
    session_directory = ".codex/sessions"
    instruction_files = ("AGENTS.override.md", "AGENTS.md")
    npm_program = "@openai/codex-linux-*/vendor/*/bin/codex"

    def command(self, launch: Launch) -> Command:
        settings = _SETTINGS | {
            "model": launch.model,
            "model_context_window": launch.context_window,
            "developer_instructions": launch.instructions,
            "web_search": "live" if launch.web_search else "disabled",
        }
        # These values are the same in JSON and in TOML.
        options = [
            f"--config={name}={json.dumps(value, ensure_ascii=False)}"
            for name, value in settings.items()
            if value is not None
        ]
        resume = ["resume", launch.session] if launch.session else []
        return Command(
            ["exec", "--skip-git-repo-check", *options, *self.arguments, *resume, "-"],
            launch.prompt,
            {"CODEX_HOME": f"{HOME_PATH}/.codex"},
        )

    def purpose(self, request: ProgramRequest) -> Purpose:
        kind = json.loads(request.headers.get("x-codex-turn-metadata", "{}")).get("request_kind", "turn")
        return kind if kind in ("turn", "compaction") and self.session_header in request.headers else "other"

    def without_resumes(self, conversation: list[Json]) -> list[Json]:
        return [
            item for item in conversation if item.get("content") != [{"type": "input_text", "text": RESUME}]
        ]

    def summary(self, call: ToolCall) -> str | None:
        """The commands and the patched files in a script, or in a patch."""
        is_text = call.name in ("exec", "apply_patch") and is_json_object(call.arguments)
        text = str(json.loads(call.arguments).get("input", "")) if is_text else ""
        found = [re.sub(r"\\(\W)", r"\1", each[2] or f"edit {each[3]}") for each in _ACTION.finditer(text)]
        return f"{call.name}: {'; '.join(found)}" if found else None

    def files_of(self, program: Path) -> Path:
        package = program.parent.parent
        return package if (package / "codex-package.json").exists() else program
