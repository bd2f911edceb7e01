"""Named points at which a test can crash or freeze a real worker.

`OUTLAST_FAULT=point[@step][:freeze]` makes the process kill (or stop) itself the first time it gets there.
"""

import os
import signal
from typing import Literal

FaultPoint = Literal[
    "request.stored",
    "message.stored",
    "sandbox.created",
    "sandbox.restored",
    "sandbox.removed",
    "call.before_mark",
    "call.marked",
    "call.returned",
    "call.outcome_stored",
    "command.sent",
    "snapshot.before_write",
    "snapshot.pack_written",
    "snapshot.written",
    "model.replied",
    "step.started_early",
    "step.joined",
    "checkpoint.before_write",
    "checkpoint.written",
    "end.before_write",
    "end.written",
]
"""The points of a task's own steps."""
OutsideFaultPoint = Literal[
    "bot.task_started",
    "bot.task_told",
    "bot.pushed",
    "bot.pull_opened",
    "bot.commented",
    "apply.moved_away",
    "apply.written",
]


def fault_point(name: FaultPoint | OutsideFaultPoint, step: int | None = None) -> None:
    target, _, action = os.environ.get("OUTLAST_FAULT", "").partition(":")
    if target in (name, f"{name}@{step}"):
        os.environ["OUTLAST_FAULT"] = ""
        # `os.kill` could deliver the signal to another thread, and this one would run past the point.
        signal.raise_signal(signal.SIGSTOP if action == "freeze" else signal.SIGKILL)
