"""The ids of a task's sub-agents and attempts, which follow from the checkpoint that starts them."""

import re

from outlast.core.text import digest
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.state import TaskState
from outlast.storage.checkpoints.views import call_key


def child_id(parent: Checkpoint, agent: str, key: str) -> str:
    """The id stays the same when the step is retried, and when the parent is resumed."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', agent)[:24]}-{_suffix(parent, key)}"


def attempt_key(state: TaskState, number: int) -> str:
    return f"attempt {state.attempt_round}.{number}"


def unmerged_key(parent: Checkpoint, child: str) -> str | None:
    """The key of the call or attempt that started `child`, unless `parent` has already merged it."""
    state = parent.state
    keys = [call_key(state, pending) for pending in state.pending]
    keys += [attempt_key(state, number) for number in range(1, state.attempts + 1)]
    return next((key for key in keys if child.endswith(f"-{_suffix(parent, key)}")), None)


def is_unmerged(parent: Checkpoint, child: str) -> bool:
    return unmerged_key(parent, child) is not None


def _suffix(parent: Checkpoint, key: str) -> str:
    return digest(f"{parent.state.nonce}/{parent.task}/{key}")[:12]
