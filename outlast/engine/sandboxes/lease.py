"""What a worker knows of a task's sandbox, and one step's use of it."""

from dataclasses import dataclass
from datetime import datetime

from outlast.engine.sandboxes.network import KeptGate
from outlast.sandboxes.guest_client import Guest
from outlast.sandboxes.network.policy import Policy
from outlast.sandboxes.operations import Outcome
from outlast.storage.checkpoints.records import Checkpoint, SandboxRecord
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
    interrupted: bool = False
    """An operation was started, and may still be running."""
    warnings: tuple[str, ...] = ()
    """From removing the sandbox that this one replaces."""
    gate: KeptGate | None = None
    """Of the last command, until its step is committed."""
    policy: tuple[str, Policy] | None = None
    """A guest, and the policy that this worker last gave the provider for it."""

    def close_gate(self, *, committed: bool = False) -> None:
        if self.gate:
            self.gate.close(committed=committed)
            self.gate = None


@dataclass
class Lease:
    guest: Guest
    workspace_token: str
    """The guest's proof that it holds the workspace of the step before."""
    handle: SandboxHandle
    _profile: str
    _parent: Checkpoint
    spoiled: bool = False
    """The guest is not to be spoken to again."""

    @property
    def step(self) -> int:
        return self._parent.step + 1

    @property
    def is_new(self) -> bool:
        return self._parent.sandbox is None or self._parent.sandbox.guest_id != self.guest.guest_id

    @property
    def replaces_another(self) -> bool:
        return self.is_new and self._parent.sandbox is not None and bool(self._parent.sandbox.guest_id)

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.handle.warnings if self.replaces_another else ()

    def record(
        self,
        workspace_token: str | None,
        workspace: Snapshot,
        set_up: str = "",
        outcome: Outcome | None = None,
    ) -> SandboxRecord:
        """For the checkpoint of this step, whose workspace the guest holds as `workspace_token`."""
        earlier = self._parent.sandbox.set_up if self._parent.sandbox else ()
        return SandboxRecord(
            set_up=(*earlier, set_up) if set_up and set_up not in earlier else earlier,
            provider=self.handle.provider,
            name=self.handle.name,
            started_at=self.handle.started_at,
            profile=self._profile,
            guest_id=self.guest.guest_id,
            workspace_token=workspace_token,
            step=self.step,
            workspace=workspace.id,
            is_new=self.is_new,
            processes_alive=outcome is not None and outcome.processes_alive,
            temporary_files=outcome is not None and outcome.temporary_files,
        )
