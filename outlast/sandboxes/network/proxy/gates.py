"""Holds a command's traffic until its step is confirmed, and its writes until its call is marked."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from outlast.sandboxes.network.policy import Policy


class CommandDropped(ConnectionError):
    """The command that sent this was never confirmed, and another has taken its place."""


@dataclass(eq=False)
class StepGate:
    step: int
    command: str
    policy: Policy
    untold: list[Callable[[], None]] = field(default_factory=list)
    """Each tells a worker that a write is held, and is called once."""
    may_write: bool = False
    dropped: bool = False


class Gates:
    """The proxy cannot tell one command's connections from another's, so the newest gate governs them all."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._confirmed = StepGate(-1, "", Policy())
        self._early: StepGate | None = None
        """The gate of a later step that has started, and may yet be dropped."""

    def open(self, step: int, command: str, policy: Policy) -> StepGate:
        with self._changed:
            known = [gate for gate in (self._confirmed, self._early) if gate]
            gate = next((gate for gate in known if (gate.step, gate.command) == (step, command)), None)
            if gate is None:
                gate = StepGate(step, command, policy)
                # A late worker's gate, for a step that has been passed, holds nothing.
                if step > self._confirmed.step:
                    self._replace_early(gate)
            gate.policy = policy
            self._changed.notify_all()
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
                if self._early and self._early.step <= gate.step:
                    self._replace_early(None)
            self._changed.notify_all()

    def wait_to_read(self) -> Policy:
        with self._changed:
            return self._governing().policy

    def wait_to_write(self) -> None:
        with self._changed:
            while not (gate := self._governing()).may_write:
                while gate.untold:
                    gate.untold.pop()()
                self._changed.wait()

    def _governing(self) -> StepGate:
        while early := self._early:
            self._changed.wait()
            if early.dropped:
                raise CommandDropped
        return self._confirmed

    def _replace_early(self, gate: StepGate | None) -> None:
        # The gate of an earlier step is not dropped when a later one opens, but only followed.
        if (early := self._early) and early is not self._confirmed and (not gate or gate.step <= early.step):
            early.dropped = True
        self._early = gate
