"""What a worker knows of a task's sandbox, and one step's use of it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import NamedTuple

from outlast.agents.agent import Agent
from outlast.core.errors import Error
from outlast.engine.sandboxes.manager import SandboxManager
from outlast.engine.sandboxes.network import CommandPermit
from outlast.engine.sandboxes.overlays import home_key, homes_at, overlays_at
from outlast.engine.sandboxes.profile import profile_of, secrets_of, setup_of
from outlast.sandboxes.errors import Superseded
from outlast.sandboxes.guest_client import HOME, Guest, Stale
from outlast.sandboxes.network.policy import Policy
from outlast.sandboxes.operations import Operation, Outcome
from outlast.storage.checkpoints.checkpoint import Checkpoint, SandboxRecord
from outlast.storage.snapshots import Snapshot


@dataclass
class SandboxHandle:
    provider: str
    name: str
    started_at: datetime
    guest: Guest | None = None
    """The connection, while it is open."""
    guest_id: str | None = None
    restored: str | None = None
    """The workspace token that this worker last loaded into the guest."""
    restored_files: Snapshot | None = None
    """The workspace that this worker gave the guest first, if the provider may keep it."""
    may_be_busy: bool = False
    """Whether an operation was started and not seen to finish, so that it may still be running."""
    warnings: tuple[str, ...] = ()
    """Any warnings from removing the sandbox that this one replaces."""
    permit: CommandPermit | None = None
    """The last command's network permit, which stays open until that command's step is committed."""
    policy: tuple[str, Policy] | None = None
    """A guest's id, and the network policy that this worker last gave the provider for that guest."""

    def close_permit(self, *, committed: bool = False) -> None:
        if self.permit:
            self.permit.close(committed=committed)
            self.permit = None


class SandboxState(NamedTuple):
    """The fields of a checkpoint that a step in a sandbox sets."""

    workspace: Snapshot
    home: Snapshot
    sandbox: SandboxRecord


class Executed(NamedTuple):
    outcome: Outcome
    after: SandboxState


@dataclass(frozen=True)
class WrongCheckpoint:
    """The guest ran nothing, because it does not hold the step's parent. A dropped step may have used it."""


@dataclass
class Lease:
    """One step's use of a guest that holds the files of the step before."""

    guest: Guest
    workspace_token: str
    """The guest's proof that it holds the workspace of the step before."""
    handle: SandboxHandle
    _manager: SandboxManager
    _agent: Agent
    _parent: Checkpoint
    spoiled: bool = False
    """The guest's files are not those of any checkpoint, so the sandbox is retired after this step."""

    @property
    def step(self) -> int:
        return self._parent.step + 1

    @property
    def is_new(self) -> bool:
        return self._parent.sandbox is None or self._parent.sandbox.guest_id != self.guest.guest_id

    @property
    def replaces_another(self) -> bool:
        return self.is_new and self._parent.sandbox is not None and bool(self._parent.sandbox.guest_id)

    async def run(
        self,
        operation: Operation,
        on_output: Callable[[str], None] = lambda _: None,
        overlays: Sequence[str] = (HOME,),
    ) -> Executed | WrongCheckpoint:
        """Run the operation, or join it, and store the workspace and those overlays."""
        extend, held = partial(self._manager.snapshots.extend, self._parent.task), self._held_overlays()
        try:
            ran = await self.guest.run(
                step=self.step,
                holds=self.workspace_token,
                operation=operation,
                store=partial(extend, self._parent.workspace),
                overlays={name: partial(extend, held.get(name, Snapshot())) for name in overlays},
                secrets=secrets_of(self._agent),
                on_output=on_output,
            )
        except Stale:
            self.spoiled = True
            return WrongCheckpoint()
        workspace, home, sandbox = self._state(ran.stored, held | ran.overlays)
        sandbox = sandbox.but(
            workspace_token=ran.workspace_token,
            set_up=tuple(dict.fromkeys(filter(None, (*sandbox.set_up, setup_of(self._agent))))),
            processes_alive=ran.outcome.processes_alive,
            temporary_files=ran.outcome.temporary_files,
        )
        return Executed(ran.outcome, SandboxState(workspace, home, sandbox))

    async def interrupt(self) -> None:
        """Stop the step's operation. This takes a second connection, since `run` is waiting on the first."""
        with suppress(Error, Superseded):  # If the guest is gone or has moved on, `run` reports that.
            guest = await self._manager.connect(self.handle.provider, self.handle.name)
            try:
                await guest.interrupt(self.step)
            finally:
                await guest.close()

    def unchanged(self) -> SandboxState:
        """The sandbox's state after a step that ran nothing, or whose changes are refused."""
        return self._state(self._parent.workspace, self._held_overlays())

    def _held_overlays(self) -> dict[str, Snapshot]:
        return overlays_at(self._parent, self._agent, in_new_sandbox=self.is_new)

    def _state(self, workspace: Snapshot, overlays: dict[str, Snapshot]) -> SandboxState:
        last, key = self._parent.sandbox, home_key(self._agent)
        same = None if self.is_new else last
        record = SandboxRecord(
            provider=self.handle.provider,
            name=self.handle.name,
            started_at=self.handle.started_at,
            profile=profile_of(self._agent, self._manager.settings),
            guest_id=self.guest.guest_id,
            workspace_token=None if self.spoiled else self.workspace_token,
            step=self.step,
            workspace=workspace.id,
            is_new=self.is_new,
            set_up=last.set_up if last else (),
            processes_alive=bool(same and same.processes_alive),
            temporary_files=bool(same and same.temporary_files),
            temporary={name: files for name, files in overlays.items() if name != HOME and files.layer},
            home_key=key,
            prepared_homes=last and last.prepared_homes,
            other_homes={k: home for k, home in homes_at(self._parent).items() if k != key and home.layer},
        )
        return SandboxState(workspace, overlays.get(HOME, Snapshot()), record)
