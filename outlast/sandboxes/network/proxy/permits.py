"""A command may read once its step is confirmed, and write once its call is marked."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from outlast.sandboxes.network.policy import Policy

_CONFIRMATION_LAG_S = 1
"""How long a confirmation that a worker has sent may take to be read."""
_CATCH_UP_S = 2


@dataclass(eq=False)
class StepPermit:
    step: int
    command: str
    policy: Policy
    untold: list[Callable[[], None]] = field(default_factory=list)
    """Callbacks that tell a worker that a write is held. Each is called once."""
    may_write: bool = False


class Permits:
    """Decides when traffic may pass.

    The proxy cannot tell one command's connections from another's, so the newest permit governs them all.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._confirmed = StepPermit(-1, "", Policy())
        self._unconfirmed: StepPermit | None = None
        self._alarms: set[socket.socket] = set()

    def open(self, step: int, command: str, policy: Policy) -> StepPermit | None:
        """Open a permit, or join the one that this command already has.

        Returns None if a command that was never confirmed may be running, since its traffic must stay held.
        """
        with self._changed:
            for permit in (self._confirmed, self._unconfirmed):
                if permit and (permit.step, permit.command) == (step, command):
                    permit.policy = policy
                    return permit
            permit = StepPermit(step, command, policy)
            if step <= self._confirmed.step:
                return permit  # The worker is late, so its permit holds back no traffic.
            if not self._changed.wait_for(lambda: not self._unconfirmed, _CONFIRMATION_LAG_S):
                return None
            self._unconfirmed = permit
            return permit

    def on_held_write(self, permit: StepPermit, tell_worker: Callable[[], None]) -> None:
        with self._changed:
            permit.untold.append(tell_worker)
            self._wake()

    def confirm(self, permit: StepPermit, *, may_write: bool) -> None:
        with self._changed:
            permit.may_write |= may_write
            if permit.step >= self._confirmed.step:
                self._confirmed = permit
            self.withdraw(permit)

    def withdraw(self, permit: StepPermit) -> None:
        with self._changed:
            if self._unconfirmed is permit:
                self._unconfirmed = None
            self._wake()

    def admit(self, *, write: bool) -> Policy | None:
        """The policy that applies, or None if the traffic must wait. Workers are told of a held write."""
        with self._changed:
            if self._unconfirmed:
                return None
            if not write or self._confirmed.may_write:
                return self._confirmed.policy
            while self._confirmed.untold:
                self._confirmed.untold.pop()()
            return None

    @contextmanager
    def alarm(self) -> Iterator[socket.socket]:
        """A socket that becomes readable when `admit` may have another answer."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(False)
            with self._changed:
                self._alarms.add(ours)
            try:
                yield theirs
            finally:
                with self._changed:
                    self._alarms.remove(ours)
                    self._changed.notify_all()

    def catch_up(self) -> None:
        """Return once each held connection has checked its client again."""
        with self._changed:
            # A connection takes a new alarm for each check. Wait for two, since the first may have begun
            # before this call.
            for _ in range(2):
                earlier = set(self._alarms)
                self._wake()
                self._changed.wait_for(lambda: earlier.isdisjoint(self._alarms), _CATCH_UP_S)  # noqa: B023

    def _wake(self) -> None:
        self._changed.notify_all()
        for alarm in self._alarms:
            with suppress(BlockingIOError):
                alarm.send(b"!")
