"""Agents whose loop is a program in the sandbox. Each program has an adapter, a subclass of `Harness`."""

from outlast.harnesses.base import GATEWAY_URL, HOME_PATH, RESUME, Command, Harness, Launch, ProgramRequest
from outlast.harnesses.claude_code import ClaudeCode
from outlast.harnesses.codex import Codex

HARNESSES: dict[str, type[Harness]] = {each.name: each for each in (Codex, ClaudeCode)}
"""By the name that `--harness` takes."""

__all__ = [
    "GATEWAY_URL",
    "HARNESSES",
    "HOME_PATH",
    "RESUME",
    "ClaudeCode",
    "Codex",
    "Command",
    "Harness",
    "Launch",
    "ProgramRequest",
]
