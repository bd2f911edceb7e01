"""One step's use of a sandbox."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from outlast.engine.sandboxes.connections import SandboxHandle
from outlast.sandboxes.guest_client import Guest
from outlast.sandboxes.provider import SandboxLost
from outlast.storage.checkpoints.records import Checkpoint, SandboxRecord
from outlast.storage.snapshots import Snapshot


@dataclass
class Lease:
    guest: Guest
    workspace_token: str
    """The guest's proof that it holds the workspace of the step before."""
    _handle: SandboxHandle
    _profile: str
    _parent: Checkpoint
    spoiled: bool = False
    """The guest is not to be spoken to again."""

    @property
    def replaces_another(self) -> bool:
        return self._parent.sandbox is not None and self._parent.sandbox.guest_id != self.guest.guest_id

    @property
    def warnings(self) -> tuple[str, ...]:
        return self._handle.warnings if self.replaces_another else ()

    def record(self, workspace_token: str | None, workspace: Snapshot, set_up: str = "") -> SandboxRecord:
        """For the checkpoint of this step, whose workspace the guest holds as `workspace_token`."""
        earlier = self._parent.sandbox.set_up if self._parent.sandbox else ()
        return SandboxRecord(
            set_up=(*earlier, set_up) if set_up and set_up not in earlier else earlier,
            provider=self._handle.provider,
            name=self._handle.name,
            started_at=self._handle.started_at,
            profile=self._profile,
            guest_id=self.guest.guest_id,
            workspace_token=workspace_token,
            step=self._parent.step + 1,
            workspace=workspace.id,
            is_new=self._parent.sandbox is None or self.replaces_another,
        )

    @contextmanager
    def counting_losses(self) -> Iterator[None]:
        try:
            yield
        except SandboxLost:
            step, losses = self._handle.losses
            self._handle.losses = (self._parent.step, losses + 1 if step == self._parent.step else 1)
            raise
