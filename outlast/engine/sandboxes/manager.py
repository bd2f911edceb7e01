"""Gets a step a sandbox that has proved which checkpoint it holds: the task's last one, or else a new one."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from datetime import datetime

from outlast.agents.agent import Agent
from outlast.core.contracts import SandboxStatus
from outlast.core.errors import Outage, OutlastError
from outlast.core.faults import fault_point
from outlast.core.settings import Settings
from outlast.core.text import preview
from outlast.engine.attempts import ensure_current
from outlast.engine.sandboxes.connections import Connections, SandboxHandle
from outlast.engine.sandboxes.lease import Lease
from outlast.engine.sandboxes.profile import environment_of, profile_of, provider_of, sandbox_name, setup_of
from outlast.manifests.resolve import bucket_mounts
from outlast.sandboxes.guest_client import Guest, Stale
from outlast.sandboxes.provider import SandboxLost, SandboxSpec
from outlast.sandboxes.registry import Providers
from outlast.storage.checkpoints.cache import LoadedCheckpoint
from outlast.storage.checkpoints.records import Checkpoint, SandboxRecord, now
from outlast.storage.snapshots import Change, Snapshot, Snapshots
from outlast.storage.stores.base import Store

logger = logging.getLogger(__name__)

USABLE_LIFETIME = 0.9
"""The share of a provider's lifetime that a command may reach into before it gets a new sandbox."""


class SandboxManager:
    def __init__(
        self, settings: Settings, deployment: str, providers: Providers, store: Store, snapshots: Snapshots
    ) -> None:
        self._settings, self._deployment = settings, deployment
        self._store, self._snapshots = store, snapshots
        self.providers = providers
        self._connections = Connections()

    async def start(self, head: LoadedCheckpoint, agent: Agent) -> tuple[SandboxStatus, bool]:
        """Wake the task's sandbox or make one. Also says whether its workspace has yet to be restored."""
        await self._wake(head.checkpoint, agent)
        resumed = await self._resume(head.checkpoint, agent, command_s=0)
        handle, guest = resumed or await self._make(head.checkpoint, agent)
        await self._connections.give_back(handle, guest)
        return SandboxStatus.model_validate(handle, from_attributes=True), not resumed

    @asynccontextmanager
    async def lease(
        self,
        head: LoadedCheckpoint,
        agent: Agent,
        *,
        command_s: float = 0,
        reuse: bool = True,
        confirm: bool = False,
    ) -> AsyncIterator[Lease]:
        """A guest that holds `head`'s workspace. With `confirm`, one that has answered just now.

        Raises `Stale` if the task's last sandbox turns out to hold something else; try again without `reuse`.
        """
        if confirm:
            await self._connections.disconnect(head.task_store.task)
        resumed = await self._resume(head.checkpoint, agent, command_s) if reuse else None
        handle, guest = resumed or await self._make(head.checkpoint, agent)
        handle.in_use += 1
        try:
            workspace_token = await self._fill(guest, head, agent, bool(resumed))
            lease = Lease(guest, workspace_token, handle, profile_of(agent, self._settings), head.checkpoint)
            yield lease
        except BaseException as error:
            await guest.close()
            if isinstance(error, Stale) and not resumed:
                await ensure_current()
                await self.providers.get(handle.provider).destroy(handle.name)
                raise SandboxLost(f"Sandbox {handle.name} held another workspace") from None
            raise
        finally:
            handle.in_use -= 1
        await (guest.close() if lease.spoiled else self._connections.give_back(handle, guest))

    def losses(self, head: LoadedCheckpoint) -> int:
        """How often a sandbox has died under the command of the step after `head`."""
        handle = self._connections.get(head.task_store.task)
        return handle.losses[1] if handle and handle.losses[0] == head.checkpoint.step else 0

    async def remove(self, checkpoint: Checkpoint, agent: Agent | None, *, for_good: bool) -> tuple[str, ...]:
        """Give up the task's sandbox, and any made for its next step. Returns what could not be removed."""
        await self._connections.forget(checkpoint.task)
        warnings: tuple[str, ...] = ()
        if last := checkpoint.sandbox:
            await ensure_current()
            may_pause = not for_good and bool(last.workspace_token)
            warnings += await self._try_to_remove(last.provider, last.name, may_pause)
            fault_point("sandbox.removed", checkpoint.step + 1)
        if agent and any(pending.in_sandbox for pending in checkpoint.state.pending[:1]):
            await ensure_current()
            name = self._name_after(checkpoint, agent)
            warnings += await self._try_to_remove(provider_of(agent, self._settings), name)
        return warnings

    async def destroy_known(self, task: str) -> None:
        if handle := await self._connections.forget(task):
            await self._try_to_remove(handle.provider, handle.name)

    async def discard_if_unused(self, ours: SandboxRecord, standing: Checkpoint) -> None:
        """After a commit: another worker's checkpoint may stand, or ours may have given the sandbox up."""
        kept = standing.sandbox
        if kept and kept.guest_id == ours.guest_id and kept.workspace_token:
            return
        await self._connections.disconnect(standing.task)
        # Another worker may have made the task's present sandbox under the same name.
        if kept and kept.workspace_token and kept.name == ours.name and not await self._still_answers(ours):
            return
        await self._try_to_remove(ours.provider, ours.name)

    def was_just_used(self, task: str, name: str, within_s: float) -> bool:
        handle = self._connections.get(task)
        return handle is not None and handle.name == name and handle.idle_s < within_s

    async def forget_idle(self, idle_s: float) -> None:
        await self._connections.forget_idle(idle_s)

    async def close(self) -> None:
        await self._connections.close()

    async def _wake(self, parent: Checkpoint, agent: Agent) -> None:
        """A paused sandbox begins a new lifetime, so that its processes outlast a wait of any length."""
        last = parent.sandbox
        if not (last and last.workspace_token and last.profile == profile_of(agent, self._settings)):
            return
        provider = self.providers.get(last.provider)
        # Asking takes a listing, which a young sandbox is not worth.
        if not provider.lifetime_s or (now() - last.started_at).total_seconds() < provider.lifetime_s / 10:
            return
        if any(sandbox.name == last.name and sandbox.paused for sandbox in await provider.list()):
            await self._connections.forget(parent.task)
            with suppress(SandboxLost):
                woken = await self._connect(parent.task, last.provider, last.name, now())
                await self._connections.give_back(*woken)

    async def _resume(
        self, parent: Checkpoint, agent: Agent, command_s: float
    ) -> tuple[SandboxHandle, Guest] | None:
        """The sandbox that `parent` names, if it is alive and will do."""
        if (last := parent.sandbox) and self._fits(last, parent, agent, command_s):
            with suppress(SandboxLost):
                handle, guest = await self._connect(parent.task, last.provider, last.name, last.started_at)
                if guest.guest_id == last.guest_id:
                    return handle, guest
                await guest.close()
        return None

    async def _make(self, parent: Checkpoint, agent: Agent) -> tuple[SandboxHandle, Guest]:
        """The sandbox for the step after `parent`, which an earlier attempt may have made."""
        provider, name = provider_of(agent, self._settings), self._name_after(parent, agent)
        warnings: tuple[str, ...] = ()
        made = self._connections.get(parent.task)
        if not (made and made.name == name and made.idle_guest):
            await ensure_current()
            if last := parent.sandbox:
                warnings = await self._try_to_remove(last.provider, last.name)
            stored = parent.state.mounts
            mounts = await asyncio.to_thread(bucket_mounts, stored, self._store) if stored else ()
            await self.providers.get(provider).create(
                SandboxSpec(name, parent.task, agent.sandbox_config, mounts)
            )
            fault_point("sandbox.created", parent.step + 1)
        handle, guest = await self._connect(parent.task, provider, name, now())
        handle.warnings = warnings or handle.warnings
        return handle, guest

    def _fits(self, last: SandboxRecord, parent: Checkpoint, agent: Agent, command_s: float) -> bool:
        if last.workspace_token is None or last.profile != profile_of(agent, self._settings):
            return False
        handle = self._connections.get(parent.task)
        started_at = handle.started_at if handle and handle.name == last.name else last.started_at
        # By the checkpoint's time, so that every attempt at the step decides alike.
        age_s = (parent.at - started_at).total_seconds()
        lifetime_s = self.providers.get(last.provider).lifetime_s
        return lifetime_s is None or age_s + min(command_s, lifetime_s / 2) < USABLE_LIFETIME * lifetime_s

    async def _fill(self, guest: Guest, head: LoadedCheckpoint, agent: Agent, resumed: bool) -> str:
        """Bring the guest's workspace to `head`'s, and return the workspace token that proves it."""
        parent, workspace = head.checkpoint, head.checkpoint.workspace
        over: str | None = None
        held: Snapshot | None = None
        if resumed:
            assert parent.sandbox and parent.sandbox.workspace_token
            over = parent.sandbox.workspace_token
            if parent.sandbox.workspace == workspace.id:
                return over
            # Function tools have written files since the sandbox's last step.
            held = (await asyncio.to_thread(head.task_store.at, parent.sandbox.step)).workspace
        workspace_token = f"{over or 'restored'}+{workspace.id}"

        def undo(by_setup: Iterable[Change]) -> Iterable[Change]:
            return self._snapshots.changes(
                workspace, since=self._snapshots.extend(parent.task, workspace, by_setup)
            )

        await ensure_current()  # Loading runs the setup commands.
        await guest.load(
            step=parent.step + 1,
            workspace_token=workspace_token,
            over=over,
            changes=lambda: self._snapshots.changes(workspace, since=held),
            environment=environment_of(agent, self._settings, [mount.path for mount in parent.state.mounts]),
            undo_setup=undo if parent.sandbox and setup_of(agent) in parent.sandbox.set_up else None,
        )
        fault_point("sandbox.restored", parent.step + 1)
        return workspace_token

    async def _connect(
        self, task: str, provider: str, name: str, started_at: datetime
    ) -> tuple[SandboxHandle, Guest]:
        return await self._connections.take(
            self.providers.get(provider), SandboxHandle(task, provider, name, started_at)
        )

    async def _still_answers(self, sandbox: SandboxRecord) -> bool:
        try:
            guest = await Guest.connect(await self.providers.get(sandbox.provider).connect(sandbox.name))
        except (Outage, OutlastError):
            return False
        await guest.close()
        return guest.guest_id == sandbox.guest_id

    async def _try_to_remove(self, provider: str, name: str, pause: bool = False) -> tuple[str, ...]:
        try:
            if name:
                owner = self.providers.get(provider)
                await (owner.release(name) if pause else owner.destroy(name))
        except (Outage, OutlastError) as error:
            warning = preview(f"Sandbox {name} on {provider} could not be removed: {error}", 200)
            logger.warning("%s. The sweep tries again.", warning)
            return (warning,)
        return ()

    def _name_after(self, checkpoint: Checkpoint, agent: Agent) -> str:
        profile = profile_of(agent, self._settings)
        return sandbox_name(self._deployment, checkpoint.task, profile, checkpoint.step + 1)
