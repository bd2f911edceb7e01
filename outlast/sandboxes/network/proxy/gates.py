"""Holds a command's traffic until its step is confirmed, and its writes until its call is marked."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from outlast.sandboxes.network.policy import Policy

_CONFIRMATION_LAG_S = 1
"""How long a confirmation that a worker has sent may take to be read."""


@dataclass(eq=False)
class StepGate:
    step: int
    command: str
    policy: Policy
    untold: list[Callable[[], None]] = field(default_factory=list)
    """Each tells a worker that a write is held, and is called once."""
    may_write: bool = False


class Gates:
    """The proxy cannot tell one command's connections from another's, so the newest gate governs them all."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._confirmed = StepGate(-1, "", Policy())
        self._unconfirmed: StepGate | None = None

    def open(self, step: int, command: str, policy: Policy) -> StepGate | None:
        """None if a command that was never confirmed may be running, whose traffic must stay held."""
        with self._changed:
            for gate in (self._confirmed, self._unconfirmed):
                if gate and (gate.step, gate.command) == (step, command):
                    gate.policy = policy
                    return gate
            gate = StepGate(step, command, policy)
            if step <= self._confirmed.step:
                return gate  # A late worker's, which holds nothing.
            if not self._changed.wait_for(lambda: not self._unconfirmed, _CONFIRMATION_LAG_S):
                return None
            self._unconfirmed = gate
            return gate

    def on_held_write(self, gate: StepGate, tell_worker: Callable[[], None]) -> None:
        with self._changed:
            gate.untold.append(tell_worker)
            self._changed.notify_all()

    def confirm(self, gate: StepGate, *, may_write: bool) -> None:
        with self._changed:
            gate.may_write |= may_write
            if gate.step >= self._confirmed.step:
                self._confirmed = gate
            self.withdraw(gate)

    def withdraw(self, gate: StepGate) -> None:
        with self._changed:
            if self._unconfirmed is gate:
                self._unconfirmed = None
            self._changed.notify_all()

    def wait_to_read(self) -> Policy:
        with self._changed:
            self._changed.wait_for(lambda: not self._unconfirmed)
            return self._confirmed.policy

    def wait_to_write(self) -> None:
        with self._changed:
            while self._unconfirmed or not self._confirmed.may_write:
                while self._confirmed.untold and not self._unconfirmed:
                    self._confirmed.untold.pop()()
                self._changed.wait()
