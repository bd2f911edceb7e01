"""Makes and removes a deployment's sandboxes. Each task's own is in `task_sandbox.py`."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from outlast.agents.agent import Agent
from outlast.core.errors import Error
from outlast.core.faults import fault_point
from outlast.core.settings import Settings
from outlast.core.text import digest, preview
from outlast.engine.sandboxes.kept_trees import Restore
from outlast.engine.sandboxes.network import Networks
from outlast.engine.sandboxes.overlays import overlays_at, prepared_home
from outlast.engine.sandboxes.profile import profile_of, provider_of, sandbox_name, shown_programs
from outlast.manifests.resolve import bucket_mounts
from outlast.sandboxes.guest_client import Guest
from outlast.sandboxes.provider import Provider, SandboxSpec
from outlast.sandboxes.registry import Providers
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.snapshots import Snapshots
from outlast.storage.stores import identify
from outlast.storage.stores.base import Store

logger = logging.getLogger(__name__)


@dataclass
class SandboxManager:
    settings: Settings
    deployment: str
    providers: Providers
    store: Store
    snapshots: Snapshots
    networks: Networks
    _placeholder_tag: str = ""

    async def placeholder_tag(self) -> str:
        """The tag in the placeholders that stand for secrets in stored files.

        It depends only on the store, so any task on any queue can put the secrets back in a restore.
        """
        if not self._placeholder_tag:
            store_id = await asyncio.to_thread(identify, self.store)
            self._placeholder_tag = digest(store_id, 8)
        return self._placeholder_tag

    def next_name(self, parent: Checkpoint, agent: Agent) -> str:
        """The name of the task's next sandbox.

        A retry gets the same name, and so finds the sandbox that its first try made.
        """
        profile = profile_of(agent, self.settings)
        return sandbox_name(self.deployment, parent.task, profile, parent.sandbox_generation)

    def known_programs(self, agent: Agent) -> Sequence[str] | None:
        """The programs in the agent's sandbox. None if only a running sandbox can tell."""
        if not agent.sandbox_tools:
            return ()
        return _programs_of(self.providers.get(provider_of(agent, self.settings)), agent)

    async def create(self, parent: Checkpoint, agent: Agent) -> None:
        stored = parent.state.mounts
        mounts = await asyncio.to_thread(bucket_mounts, stored) if stored else ()
        policy = self.networks.policy(agent, parent.state.granted_hosts)
        overlays = overlays_at(parent, agent, in_new_sandbox=True)
        files = [parent.workspace, prepared_home(parent, agent), *overlays.values()]
        restore = Restore(self.snapshots, parent.workspace, agent)
        spec = SandboxSpec(
            self.next_name(parent, agent),
            parent.task,
            agent.sandbox_config,
            mounts,
            policy,
            programs=shown_programs(agent),
            restored_bytes=sum(snapshot.bytes for snapshot in files),
            wanted_tree=restore if restore.is_large and not mounts else None,
        )
        await self.providers.get(provider_of(agent, self.settings)).create(spec)
        fault_point("sandbox.created", parent.step + 1)

    async def connect(self, provider: str, name: str) -> Guest:
        return await Guest.connect(await self.providers.get(provider).connect(name))

    async def try_to_remove(self, provider: str, name: str, pause: bool = False) -> tuple[str, ...]:
        """Remove the sandbox, or with `pause` release it. Returns a warning if that fails."""
        try:
            if name:
                owner = self.providers.get(provider)
                await (owner.release(name) if pause else owner.destroy(name))
        except Error as error:
            warning = preview(f"Sandbox {name} on {provider} could not be removed: {error}", 200)
            logger.warning("%s. The sweep tries again.", warning)
            return (warning,)
        return ()


@lru_cache(maxsize=256)
def _programs_of(provider: Provider, agent: Agent) -> Sequence[str] | None:
    """The answer is cached because it is part of the instructions, which must not change between steps."""
    return provider.programs(agent.sandbox_config)
