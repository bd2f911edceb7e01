"""What an adapter says about its program: how to start it, and how to read its requests."""

import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from outlast.core.conversation import ProgramRequest as ProgramRequest
from outlast.core.conversation import ToolCall
from outlast.guest.wire import GATEWAY_URL as GATEWAY_URL
from outlast.guest.wire import HOME_PATH as HOME_PATH
from outlast.models.wire import Json

RESUME = "[Outlast resumed this session.]"
"""The prompt that makes a program repeat its last request. `Harness.without_resumes` takes it out again."""
MCP_SERVER = "outlast"
"""The name under which a program knows the agent's own tools."""

Purpose = Literal["turn", "compaction", "other"]
"""A request is for the conversation's next reply, for its summary, or for anything else."""


@dataclass(frozen=True)
class Launch:
    """One start of a program."""

    prompt: str
    """What to add to the conversation, or `RESUME`."""
    session: str | None
    """The session to go on with. None for a new one."""
    instructions: str
    """The agent's instructions, which are added to the program's own."""
    model: str | None
    context_window: int | None
    web_search: bool
    denied: Sequence[str] = ()
    """What `Harness.denied` found in the settings of the workspace's projects."""


@dataclass(frozen=True)
class Command:
    """How to start the program. The sandbox fills in `GATEWAY_URL` and `HOME_PATH` in every field."""

    arguments: Sequence[str]
    input: str = ""
    variables: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Harness(ABC):
    """A program that is run once for each prompt, and exits with 0 when it has answered."""

    program: str | os.PathLike[str] | None = None
    """Its path, on the worker or else in the sandbox. By default, it is looked for on the PATH of both."""
    _: KW_ONLY
    needs_approval: bool | Callable[..., Any] = False
    """For calls of the program's built-in tools. A function may take `tool`, `arguments` and `ctx`."""
    arguments: Sequence[str] = ()
    """More options for the program."""

    name: ClassVar[str]
    """The program's command."""
    title: ClassVar[str]
    tested_version: ClassVar[str]
    api: ClassVar[Literal["responses", "messages"]]
    headers: ClassVar[tuple[str, ...]] = ()
    """The prefixes of the request headers that are passed on to the model's server."""
    session_header: ClassVar[str]
    session_directory: ClassVar[str]
    """Where in the home the program keeps its sessions."""
    session_mark: ClassVar[str] = ""
    """For a program that saves a request only after sending it: the text that shows that it has done so."""
    instruction_files: ClassVar[tuple[str, ...]] = ()
    """The project's instructions that the program prefers. It reads those in /workspace by itself."""
    settings_files: ClassVar[tuple[str, ...]] = ()
    """A project's settings for the program. It loads only those in /workspace by itself."""
    npm_program: ClassVar[str] = ""
    """A glob for the native program in `node_modules`, for when the one on PATH is only npm's launcher."""

    @abstractmethod
    def command(self, launch: Launch) -> Command:
        """The model's API is at `GATEWAY_URL`, and the MCP server at its path `/mcp`."""

    @abstractmethod
    def purpose(self, request: ProgramRequest) -> Purpose: ...

    @abstractmethod
    def without_resumes(self, conversation: list[Json]) -> list[Json]:
        """The conversation as it would be if the program had never been given `RESUME`."""

    def summary(self, call: ToolCall) -> str | None:
        """One line for a built-in call, if its name and first argument would say too little."""
        return None

    def denied(self, settings: str, directory: str) -> list[str]:
        """The rules by which a settings file of the project in `directory` forbids calls, each in one line.

        Nothing else is taken from the file, since a hook or a server would run with nobody's approval.
        """
        return []

    def files_of(self, program: Path) -> Path:
        """The file or the directory that the program needs in order to run."""
        return program

    def version(self, request: ProgramRequest) -> str | None:
        found = re.search(r"/(\d[\w.-]{0,30})", request.headers.get("user-agent", ""))
        return found[1] if found else None

    def on_worker(self) -> Path | None:
        """The worker's own program, if it has one that a Linux sandbox can run."""
        if not (found := shutil.which(self.program or self.name)):
            return None
        path = Path(found).resolve()
        if _is_native(path):
            return path
        pattern = f"node_modules/{self.npm_program}"
        packaged = (each for above in path.parents for each in above.glob(pattern) if self.npm_program)
        return next(filter(_is_native, packaged), path if self.program else None)


def _is_native(program: Path) -> bool:
    with open(program, "rb") as file:
        return file.read(4) == b"\x7fELF"
