"""Gets a step a sandbox that has proved which checkpoint it holds: the task's last one, or else a new one."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from datetime import datetime
from functools import partial

from outlast.agents.agent import Agent
from outlast.core.contracts import SandboxStatus
from outlast.core.errors import Error
from outlast.core.faults import fault_point
from outlast.engine.effects import Effects
from outlast.engine.sandboxes.kept_trees import Restore
from outlast.engine.sandboxes.lease import Lease, SandboxHandle
from outlast.engine.sandboxes.manager import SandboxManager
from outlast.engine.sandboxes.overlays import overlays_at, prepared_home
from outlast.engine.sandboxes.profile import environment_of, profile_of, provider_of, setup_of
from outlast.sandboxes.guest_client import Stale, Superseded
from outlast.sandboxes.provider import SandboxLost
from outlast.storage.checkpoints.checkpoint import Checkpoint, SandboxRecord
from outlast.storage.checkpoints.loaded import LoadedCheckpoint
from outlast.storage.checkpoints.records import now
from outlast.storage.snapshots import Change, Snapshot

USABLE_LIFETIME = 0.9
"""A command gets a new sandbox if it could run past this share of the provider's lifetime for the old one."""


class TaskSandbox:
    """A session's sandbox. The start, the restore and a step that began early may all ask for it at once."""

    def __init__(self, manager: SandboxManager, task: str) -> None:
        self.manager, self._task = manager, task
        self.handle: SandboxHandle | None = None
        self._opening = asyncio.Lock()
        self._losses: Counter[int] = Counter()

    def losses_in(self, step: int) -> int:
        """How often a sandbox has died under that step's command."""
        return self._losses[step]

    async def start(
        self, head: LoadedCheckpoint, agent: Agent, effects: Effects
    ) -> tuple[SandboxStatus, bool]:
        """Wake the task's sandbox or make one. Also says whether it is new."""
        async with self._opening:
            resumed = await self._resume(head.checkpoint, agent, command_s=0)
            handle = resumed or await self._make(head.checkpoint, agent, effects)
        status = SandboxStatus(provider=handle.provider, name=handle.name, started_at=handle.started_at)
        return status, not resumed

    async def restore(self, head: LoadedCheckpoint, agent: Agent, effects: Effects) -> None:
        async with self._opening:
            # If the sandbox holds something else, the tool step makes a new one.
            with suppress(Stale, Superseded):
                if not (self.handle and self.handle.restored):
                    await self._open(head, agent, effects, command_s=0, reuse=True)

    @asynccontextmanager
    async def lease(
        self,
        head: LoadedCheckpoint,
        agent: Agent,
        effects: Effects,
        *,
        command_s: float = 0,
        replace: bool = False,
        reconnect: bool = False,
    ) -> AsyncIterator[Lease]:
        """Lease a guest that holds `head`'s workspace.

        With `reconnect`, first make sure that it still answers.
        """

        async def open_sandbox(reuse: bool) -> Lease:
            # The lock is never held while waiting for the step's activity, since the activity that starts
            # the sandbox comes before that one, and needs the lock.
            async with self._opening:
                if reconnect:
                    await self.disconnect()
                return await self._open(head, agent, effects.unconfirmed(), command_s, reuse)

        try:
            lease = await open_sandbox(reuse=not replace)
        except Stale:
            lease = await effects.perform(open_sandbox, reuse=False)
        async with self._using(lease):
            yield lease

    async def is_too_old(self, parent: Checkpoint, agent: Agent, command_s: float) -> bool:
        """Whether the sandbox is alive, but its provider might end it before such a command is over."""
        last = parent.sandbox
        if not last or self._fits(last, parent, agent, command_s):
            return False
        async with self._opening:  # Waking a paused sandbox begins a new lifetime.
            is_alive = await self._resume(parent, agent, command_s=None) is not None
        return is_alive and not self._fits(last, parent, agent, command_s)

    @asynccontextmanager
    async def lease_if_alive(
        self, head: LoadedCheckpoint, agent: Agent, effects: Effects
    ) -> AsyncIterator[Lease | None]:
        lease = None
        async with self._opening:
            if handle := await self._resume(head.checkpoint, agent, command_s=None):
                with suppress(Stale):
                    lease = await self._fill(handle, head, agent, effects.unconfirmed(), resumed=True)
        if lease is None:
            yield None
            return
        async with self._using(lease):
            yield lease

    async def remove(
        self, checkpoint: Checkpoint, agent: Agent | None, effects: Effects, *, for_good: bool
    ) -> tuple[str, ...]:
        """Give up the task's sandbox, and any made for a later step. Returns what could not be removed."""
        manager, last, handle = self.manager, checkpoint.sandbox, self.handle
        await self.disconnect()
        self.handle = None
        unused = {(handle.provider, handle.name)} if handle else set()
        if agent and any(pending.in_sandbox for pending in checkpoint.state.pending[:1]):
            unused.add((provider_of(agent, manager.settings), manager.next_name(checkpoint, agent)))
        warnings: tuple[str, ...] = ()
        if last:
            may_pause = not (for_good or last.is_retired)
            warnings += await effects.perform(manager.try_to_remove, last.provider, last.name, may_pause)
            fault_point("sandbox.removed", checkpoint.step + 1)
            unused.discard((last.provider, last.name))
        for provider, name in unused:
            warnings += await effects.perform(manager.try_to_remove, provider, name)
        return warnings

    async def release(self, head: LoadedCheckpoint, agent: Agent | None, effects: Effects) -> None:
        """Give the sandbox up for a wait, after which the task is likely to need these files again."""
        restored = self.handle.restored_files if self.handle else None
        await self.remove(head.checkpoint, agent, effects, for_good=False)
        if not (agent and restored and (last := head.checkpoint.sandbox)):
            return
        restore = Restore(self.manager.snapshots, head.checkpoint.workspace, agent)
        if not await asyncio.to_thread(restore.is_far_from, restored):
            return
        # The provider's kept tree lacks all that commands wrote, such as installed packages. Restoring an
        # idle sandbox now adds those files while nobody waits. The extra variable changes that sandbox's
        # name, so that no step of the task uses it.
        config = agent.sandbox_config.model_copy(update={"setup": (), "env": {"OUTLAST_RUNS_NOTHING": "1"}})
        detached = last.retired(name="", guest_id="", home_key=None)
        only_workspace, idle = head.checkpoint.but(sandbox=detached), TaskSandbox(self.manager, self._task)
        try:
            with suppress(Error):
                await idle.restore(
                    replace(head, checkpoint=only_workspace), replace(agent, sandbox=config), effects
                )
        finally:
            await idle.destroy()

    async def destroy(self) -> None:
        """Remove the sandbox that this worker knows of. This needs no store, so it works during an outage."""
        await self.disconnect()
        handle, self.handle = self.handle, None
        if handle:
            await self.manager.try_to_remove(handle.provider, handle.name)

    async def discard_if_unused(self, ours: SandboxRecord, stored: Checkpoint) -> None:
        """After a commit, remove our sandbox if the stored checkpoint retires it or names another.

        A worker that has lost its step does this too, since nobody else knows of its sandbox.
        """
        kept = stored.sandbox
        if kept and kept.guest_id == ours.guest_id and not kept.is_retired:
            if self.handle:
                self.handle.close_permit(committed=True)
            return
        await self.disconnect()
        self.handle = None
        # Another worker may have made the task's present sandbox under the same name.
        if kept and not kept.is_retired and kept.name == ours.name and not await self._still_answers(ours):
            return
        await self.manager.try_to_remove(ours.provider, ours.name)

    async def disconnect(self) -> None:
        if self.handle:
            self.handle.close_permit()
        if self.handle and self.handle.guest:
            guest, self.handle.guest = self.handle.guest, None
            await guest.close()

    @asynccontextmanager
    async def _using(self, lease: Lease) -> AsyncIterator[None]:
        lease.handle.may_be_busy = True
        try:
            yield
        except BaseException as error:
            if isinstance(error, SandboxLost):
                self._losses[lease.step] += 1
            await self.disconnect()
            raise
        lease.handle.may_be_busy = lease.spoiled
        if lease.spoiled:
            await self.disconnect()

    async def _open(
        self, head: LoadedCheckpoint, agent: Agent, effects: Effects, command_s: float, reuse: bool
    ) -> Lease:
        parent = head.checkpoint
        if reuse and (resumed := await self._resume(parent, agent, command_s)):
            return await self._fill(resumed, head, agent, effects, resumed=True)
        early = (
            self.handle if self.handle and self.handle.name == self.manager.next_name(parent, agent) else None
        )
        # A sandbox that started early may hold an older workspace, or the work of a reply that was dropped.
        if early and not (reuse and early.restored in (None, _restored_token(parent, agent))):
            await effects.perform(self.destroy)
        return await self._fill(await self._make(parent, agent, effects), head, agent, effects, resumed=False)

    async def _wake(self, parent: Checkpoint, agent: Agent) -> None:
        """Wake the task's sandbox if it is paused.

        That begins a new lifetime, so its processes are not lost.
        """
        last = parent.sandbox
        if not last or last.is_retired or last.profile != profile_of(agent, self.manager.settings):
            return
        provider = self.manager.providers.get(last.provider)
        # Only a listing shows whether the sandbox is paused, and a young one has time left either way.
        if not provider.lifetime_s or (now() - last.started_at).total_seconds() < provider.lifetime_s / 10:
            return
        if any(sandbox.name == last.name and sandbox.paused for sandbox in await provider.list()):
            with suppress(SandboxLost):
                await self._connect(last.provider, last.name, now())

    async def _resume(
        self, parent: Checkpoint, agent: Agent, command_s: float | None
    ) -> SandboxHandle | None:
        """The sandbox that `parent` names, if it is alive, fits the agent, and is not too old."""
        last = parent.sandbox
        if self.handle and self.handle.name == self.manager.next_name(parent, agent):
            return None  # That sandbox has already been replaced.
        if not self.handle:
            await self._wake(parent, agent)
        if last and self._fits(last, parent, agent, command_s):
            with suppress(SandboxLost):
                handle = await self._connect(last.provider, last.name, last.started_at)
                if handle.guest_id == last.guest_id:
                    return handle
        return None

    async def _make(self, parent: Checkpoint, agent: Agent, effects: Effects) -> SandboxHandle:
        """The task's next sandbox, which an earlier try at the step may have made."""
        name = self.manager.next_name(parent, agent)
        is_connected = self.handle and self.handle.name == name and self.handle.guest
        warnings = () if is_connected else await effects.perform(self._replace_last, parent, agent, name)
        handle = await self._connect(provider_of(agent, self.manager.settings), name, now())
        handle.warnings = warnings or handle.warnings
        return handle

    async def _replace_last(self, parent: Checkpoint, agent: Agent, name: str) -> tuple[str, ...]:
        """Remove the last sandbox and create the next. Returns a warning if the removal fails."""
        last = parent.sandbox
        warnings = await self.manager.try_to_remove(last.provider, last.name) if last else ()
        if self.handle and self.handle.name not in (name, last and last.name):
            await self.destroy()  # This one was started early for another agent, so no checkpoint names it.
        await self.disconnect()
        # The handle is set first, so that the sandbox is removed even if this work is dropped half-way.
        if not (self.handle and self.handle.name == name):
            self.handle = SandboxHandle(provider_of(agent, self.manager.settings), name, now())
        await self.manager.create(parent, agent)
        return warnings

    def _fits(self, last: SandboxRecord, parent: Checkpoint, agent: Agent, command_s: float | None) -> bool:
        """Whether the last sandbox can be used again.

        If `command_s` is None nothing runs, so its age is ignored.
        """
        if last.is_retired or last.profile != profile_of(agent, self.manager.settings):
            return False
        lifetime_s = self.manager.providers.get(last.provider).lifetime_s
        if lifetime_s is None or command_s is None:
            return True
        started_at = (
            self.handle.started_at if self.handle and self.handle.name == last.name else last.started_at
        )
        # The age is taken at the checkpoint's time, so that every retry of the step decides alike.
        age_s = (parent.at - started_at).total_seconds()
        return age_s + min(command_s, lifetime_s / 2) < USABLE_LIFETIME * lifetime_s

    async def _fill(
        self, handle: SandboxHandle, head: LoadedCheckpoint, agent: Agent, effects: Effects, resumed: bool
    ) -> Lease:
        """Bring the guest's workspace to `head`'s."""
        assert handle.guest
        parent, last = head.checkpoint, head.checkpoint.sandbox
        over = last.workspace_token if resumed and last else None
        token = f"{over}+{parent.workspace.id}" if over else _restored_token(parent, agent)
        if over and last and last.workspace == parent.workspace.id:
            token = over
        elif handle.restored != token:
            load = partial(self._load, handle, head, agent, token, over)
            try:
                await (load() if over else effects.perform(load))  # A first load runs the setup commands.
            except BaseException:
                await self.disconnect()
                raise
            handle.restored = token
        return Lease(handle.guest, token, handle, self.manager, agent, parent)

    async def _load(
        self, handle: SandboxHandle, head: LoadedCheckpoint, agent: Agent, token: str, over: str | None
    ) -> None:
        assert handle.guest
        parent, workspace, snapshots = head.checkpoint, head.checkpoint.workspace, self.manager.snapshots
        networks = self.manager.networks
        held: Snapshot | None = None
        if over and parent.sandbox:
            # Function tools have written files since the sandbox's last step.
            held = (await asyncio.to_thread(head.task_store.at, parent.sandbox.step)).workspace
        elif agent.sandbox_config.setup:
            await networks.open_without_marks(agent, parent.state.granted_hosts, handle.name)

        def undo(by_setup: Iterable[Change]) -> Iterable[Change]:
            return snapshots.changes(workspace, since=snapshots.extend(parent.task, workspace, by_setup))

        mounts = [mount.path for mount in parent.state.mounts]
        tag = await self.manager.placeholder_tag() if agent.plain_secrets else ""
        overlays, prepared = overlays_at(parent, agent, in_new_sandbox=True), prepared_home(parent, agent)
        restore, label, from_kept = Restore(snapshots, workspace, agent), "", None
        provider = self.manager.providers.get(handle.provider)
        may_be_kept = provider.keeps_trees and not (over or mounts)
        if may_be_kept and restore.is_large:
            kept = provider.kept_tree(handle.name)
            label = await asyncio.to_thread(restore.label)
            from_kept = await asyncio.to_thread(restore.from_kept, kept) if kept else None
        await handle.guest.load(
            step=parent.step + 1,
            workspace_token=token,
            over=over,
            changes=lambda: snapshots.changes(workspace, since=held),
            environment=networks.environment(
                agent, handle.name, environment_of(agent, self.manager.settings, mounts, tag)
            ),
            overlays={name: partial(snapshots.changes, files) for name, files in overlays.items()},
            prepared_home=partial(snapshots.changes, prepared) if prepared.layer else None,
            undo_setup=undo if parent.sandbox and setup_of(agent) in parent.sandbox.set_up else None,
            label=label,
            from_kept=from_kept,
        )
        if not over:
            handle.restored_files = workspace if may_be_kept else None
        fault_point("sandbox.restored", parent.step + 1)

    async def _connect(self, provider: str, name: str, started_at: datetime) -> SandboxHandle:
        if self.handle and self.handle.name == name and self.handle.guest:
            return self.handle
        guest = await self.manager.connect(provider, name)
        await self.disconnect()
        if not (self.handle and self.handle.name == name):
            self.handle = SandboxHandle(provider, name, started_at)
        if self.handle.guest_id != guest.guest_id:
            self.handle.restored = None
        self.handle.guest, self.handle.guest_id = guest, guest.guest_id
        return self.handle

    async def _still_answers(self, sandbox: SandboxRecord) -> bool:
        try:
            guest = await self.manager.connect(sandbox.provider, sandbox.name)
        except Error:
            return False
        await guest.close()
        return guest.guest_id == sandbox.guest_id


def _restored_token(parent: Checkpoint, agent: Agent) -> str:
    overlays = overlays_at(parent, agent, in_new_sandbox=True)
    return "+".join(["restored", parent.workspace.id, *(f"{k}={v.id}" for k, v in sorted(overlays.items()))])
