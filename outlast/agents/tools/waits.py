"""Tools that wait. Each only says what for: the workflow waits, with no worker or sandbox."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from outlast.agents.tools.definition import P, R, Tool, tool

MAX_WAIT_S = 10 * 365 * 86400

Seconds = Annotated[float, Field(gt=0, le=MAX_WAIT_S)]
Choices = Annotated[list[Annotated[str, Field(max_length=200)]], Field(max_length=20)]


@dataclass(frozen=True)
class AskUser:
    question: str
    choices: Sequence[str]


@dataclass(frozen=True)
class Sleep:
    seconds: float


@dataclass(frozen=True)
class WaitForEvent:
    name: str
    seconds: float | None


@dataclass(frozen=True)
class Delegate:
    agent: str
    task: str


def _waits(function: Callable[P, R]) -> Tool[P, R]:
    return replace(tool(function, parallel=False), waits=True)


@_waits
def ask_user(question: Annotated[str, Field(min_length=1)], choices: Choices | None = None) -> AskUser:
    """Ask the person who gave you the task, and wait for the answer. Ask only what you cannot find out.

    Args:
        choices: Answers to pick from. The person may still write another.
    """
    return AskUser(question, choices or ())


@_waits
def sleep(seconds: Seconds) -> Sleep:
    """Wait, for seconds or for weeks, at no cost. Background processes may be stopped during a long wait."""
    return Sleep(seconds)


@_waits
def wait_for_event(
    name: Annotated[str, Field(min_length=1, max_length=200)], timeout_s: Seconds | None = None
) -> WaitForEvent:
    """Wait until another service sends this task the named event, and get its data as JSON.

    An event that came before this call is returned at once.
    """
    return WaitForEvent(name, timeout_s)


@_waits
def delegate(agent: str, task: Annotated[str, Field(min_length=1)]) -> Delegate:
    """Give a part of the work to a sub-agent, and get its answer. Its changes are merged into your files.

    It works on its own copy of the workspace. Calls that follow each other in one reply run side by side.

    Args:
        task: All that the sub-agent needs to know. It does not see this conversation.
    """
    return Delegate(agent, task)
