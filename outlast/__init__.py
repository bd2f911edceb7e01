"""Durable AI agent tasks: the conversation and the files are committed together at every step."""

import os
import sys
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":  # Or the first sign would be a missing `fcntl`.
    sys.exit("Outlast needs Linux or macOS. On Windows, run it in WSL 2: `wsl --install`.")

# In a clone, `workflows`, `activities`, `starter.py` and `worker.py` are links to the top level. Where git
# could make no links, as on Windows, those modules are looked for at the top level itself.
if not os.path.isdir(os.path.join(__path__[0], "workflows")):
    __path__.insert(0, os.path.dirname(__path__[0]))

if TYPE_CHECKING:
    from outlast.agents.agent import Agent as Agent
    from outlast.agents.agent import CodeConversation as CodeConversation
    from outlast.agents.protection import ProposedChange as ProposedChange
    from outlast.agents.pull_requests import PullRequests as PullRequests
    from outlast.agents.tools.builtin import apply_patch as apply_patch
    from outlast.agents.tools.builtin import edit_file as edit_file
    from outlast.agents.tools.builtin import read_file as read_file
    from outlast.agents.tools.builtin import shell as shell
    from outlast.agents.tools.builtin import view_image as view_image
    from outlast.agents.tools.builtin import write_file as write_file
    from outlast.agents.tools.context import ToolContext as ToolContext
    from outlast.agents.tools.definition import Handoff as Handoff
    from outlast.agents.tools.definition import OutcomeUnknown as OutcomeUnknown
    from outlast.agents.tools.definition import Tool as Tool
    from outlast.agents.tools.definition import ToolError as ToolError
    from outlast.agents.tools.definition import tool as tool
    from outlast.agents.tools.mcp.server import MCPServer as MCPServer
    from outlast.agents.tools.network import request_network as request_network
    from outlast.agents.tools.waits import ask_user as ask_user
    from outlast.agents.tools.waits import delegate as delegate
    from outlast.agents.tools.waits import sleep as sleep
    from outlast.agents.tools.waits import wait_for_event as wait_for_event
    from outlast.agents.tools.web_search import WebSearch as WebSearch
    from outlast.client import Client as Client
    from outlast.core.contracts import Limits as Limits
    from outlast.core.contracts import Status as Status
    from outlast.core.conversation import Image as Image
    from outlast.core.errors import Error as Error
    from outlast.core.errors import Outage as Outage
    from outlast.core.errors import OutlastError as OutlastError
    from outlast.core.media import Media as Media
    from outlast.harnesses import ClaudeCode as ClaudeCode
    from outlast.harnesses import Codex as Codex
    from outlast.manifests import S3 as S3
    from outlast.manifests import AzureBlob as AzureBlob
    from outlast.manifests import Dir as Dir
    from outlast.manifests import File as File
    from outlast.manifests import Git as Git
    from outlast.manifests import Local as Local
    from outlast.manifests import Manifest as Manifest
    from outlast.manifests import Mount as Mount
    from outlast.models.config import Model as Model
    from outlast.models.config import Prices as Prices
    from outlast.sandboxes.config import Sandbox as Sandbox
    from outlast.sandboxes.network.secrets import Secret as Secret
    from outlast.service.plugin import OutlastPlugin as OutlastPlugin
    from outlast.testing.running import running as running
    from outlast.workflows.push_branch import push_branch as push_branch
    from outlast.workflows.run_task import TaskFailed as TaskFailed
    from outlast.workflows.run_task import TaskResult as TaskResult
    from outlast.workflows.run_task import merge_workspaces as merge_workspaces
    from outlast.workflows.run_task import run_task as run_task

# Imported on first use, so that `outlast --help` and the workflow sandbox load none of them.
_EXPORTS = {
    "agents.agent": ["Agent", "CodeConversation"],
    "agents.protection": ["ProposedChange"],
    "agents.pull_requests": ["PullRequests"],
    "workflows.push_branch": ["push_branch"],
    "client": ["Client"],
    "core.contracts": ["Limits", "Status"],
    "core.conversation": ["Image"],
    "core.errors": ["Error", "Outage", "OutlastError"],
    "core.media": ["Media"],
    "harnesses": ["ClaudeCode", "Codex"],
    "manifests": ["S3", "AzureBlob", "Dir", "File", "Git", "Local", "Manifest", "Mount"],
    "models.config": ["Model", "Prices"],
    "sandboxes.config": ["Sandbox"],
    "sandboxes.network.secrets": ["Secret"],
    "service.plugin": ["OutlastPlugin"],
    "testing.running": ["running"],
    "agents.tools.builtin": ["apply_patch", "edit_file", "read_file", "shell", "view_image", "write_file"],
    "agents.tools.network": ["request_network"],
    "agents.tools.waits": ["ask_user", "delegate", "sleep", "wait_for_event"],
    "workflows.run_task": ["TaskFailed", "TaskResult", "merge_workspaces", "run_task"],
    "agents.tools.context": ["ToolContext"],
    "agents.tools.definition": ["Handoff", "OutcomeUnknown", "Tool", "ToolError", "tool"],
    "agents.tools.mcp.server": ["MCPServer"],
    "agents.tools.web_search": ["WebSearch"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'outlast' has no attribute {name!r}")
        # Not `import_module`, which Temporal's workflow sandbox does not see.
        return getattr(__import__(f"outlast.{_MODULES[name]}", fromlist=[name]), name)
