"""What a tool may know of the task that calls it."""

from dataclasses import dataclass, field
from typing import Any

from outlast.agents.tools.files import Files


@dataclass(frozen=True)
class ToolContext:
    """Every field has a default, so that a test can call a tool as a plain function."""

    task_id: str = "test"
    agent: str = "test"
    idempotency_key: str = "test"
    """A key that is the same on every retry of one call, and different for every other call."""
    deps: Any = None
    """The agent's `deps`."""
    files: Files = field(default_factory=Files)
    context: Any = None
    """The JSON that the task was started with."""
