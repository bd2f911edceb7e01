"""The tools that agents have without asking."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from outlast.agents.tools.definition import AnyTool, Handoff, P, R, Tool, tool
from outlast.sandboxes.operations import ApplyPatch, Edit, Read, Shell, ViewImage, Write

DEFAULT_COMMAND_S = 600
MAX_COMMAND_S = 23 * 3600


def _in_sandbox(function: Callable[P, R]) -> Tool[P, R]:
    return replace(tool(function, parallel=False, timeout_s=MAX_COMMAND_S), in_sandbox=True)


@_in_sandbox
def shell(
    command: str,
    timeout_s: Annotated[float, Field(gt=0, le=MAX_COMMAND_S)] | None = None,
    workdir: str | None = None,
) -> Shell:
    """Run a bash command, and get its output and exit code.

    Each call is a new shell with no input. A job started with `&` goes on running: the result names a file
    for its further output, and `wait PID` in a later call waits for it and gives its exit code.

    Args:
        timeout_s: When to end the command. Set it for anything that may take over ten minutes.
        workdir: The directory to run it in. By default, /workspace.
    """
    return Shell(script=command, timeout_s=timeout_s or DEFAULT_COMMAND_S, workdir=workdir)


@_in_sandbox
def read_file(
    path: str, offset: PositiveInt = 1, limit: PositiveInt | None = None, column: PositiveInt = 1
) -> Read:
    """Read a text file.

    Args:
        offset: The first line to read, counted from 1.
        limit: How many lines to read.
        column: Where to begin in each line, to read on in one that was cut.
    """
    return Read(path=path, offset=offset, limit=limit, column=column)


@_in_sandbox
def write_file(path: str, content: str) -> Write:
    """Create or replace a file, and any directories above it."""
    return Write(path=path, content=content)


@_in_sandbox
def edit_file(path: str, old: str, new: str, replace_all: bool = False) -> Edit:
    """Replace exact text in a file.

    Args:
        old: The text to replace. It must occur exactly once, unless `replace_all` is set.
    """
    return Edit(path=path, old=old, new=new, replace_all=replace_all)


@_in_sandbox
def apply_patch(patch: str) -> ApplyPatch:
    """Add, change, move and delete files with one patch. It is applied whole or not at all.

    *** Begin Patch
    *** Add File: new.py
    +each line of the file
    *** Update File: old.py
    *** Move to: optional_new_name.py
    @@ an optional line above the change, such as its def
     about three lines of context
    -a line to remove
    +a line to add
    *** Delete File: unused.py
    *** End Patch
    """
    return ApplyPatch(patch=patch)


@_in_sandbox
def view_image(path: str) -> ViewImage:
    """Look at a PNG, JPEG, GIF or WebP file."""
    return ViewImage(path=path)


SANDBOX_TOOLS: tuple[AnyTool, ...] = (shell, read_file, write_file, edit_file, apply_patch, view_image)


@tool(idempotent=True, parallel=False)
def handoff(agent: str, note: str = "") -> Handoff:
    """Pass the task to another agent, which gets the workspace and this conversation, and finishes it.

    Args:
        note: What the agent should do next.
    """
    return Handoff(agent, note)


def offering(original: AnyTool, agents: Mapping[str, str]) -> AnyTool:
    """`handoff` or `delegate`, showing the agents that it can reach and their descriptions."""
    listed = "; ".join(f"{name}: {about}" if about else name for name, about in agents.items())
    agent: dict[str, Any] = {"type": "string", "enum": list(agents), "description": listed}
    properties = {**original.parameters["properties"], "agent": agent}
    return replace(original, parameters={**original.parameters, "properties": properties})


def run_by_harness() -> None:
    """Stands for the function of a tool that a harness brings."""


def of_harness(name: str, needs_approval: bool | Callable[..., Any]) -> AnyTool:
    """Lets a harness's built-in calls be screened like any other. The harness checks their arguments."""
    return Tool(run_by_harness, name, "", {}, dict, needs_approval=needs_approval, parallel=False)
