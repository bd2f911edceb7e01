"""How a step can end: with a checkpoint to commit, or with the reason why it has none."""

from dataclasses import dataclass

from outlast.core.contracts import Approval, Failure
from outlast.core.protocol import Wait
from outlast.storage.checkpoints.checkpoint import Checkpoint


@dataclass(frozen=True)
class NeedsApproval:
    """The step runs again when the first of these approvals is decided."""

    approvals: list[Approval]


@dataclass(frozen=True)
class NeedsCompaction:
    overflowed: bool = False
    """The model's server has refused the conversation as too long."""


@dataclass(frozen=True)
class Failed:
    failure: Failure


@dataclass(frozen=True)
class Interrupted:
    """A person stopped the step, and nothing of it is worth keeping."""


@dataclass(frozen=True)
class NothingToRead:
    """No message has come that changes the conversation."""


@dataclass(frozen=True)
class NothingToSave:
    """The sandbox holds no file that the last checkpoint lacks."""

    processes_alive: bool = False


NoCheckpoint = NeedsApproval | Wait | NeedsCompaction | Failed | Interrupted | NothingToRead | NothingToSave
StepOutcome = Checkpoint | NoCheckpoint
