"""A sandbox for a person to look around in. It holds a checkpoint, and nothing in it is ever stored."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from temporalio.envconfig import ClientConfig

from outlast.agents.agent import Agent
from outlast.core.settings import Settings
from outlast.engine.effects import Effects
from outlast.engine.sandboxes.manager import SandboxManager
from outlast.engine.sandboxes.network import Networks
from outlast.engine.sandboxes.task_sandbox import TaskSandbox
from outlast.sandboxes.guest_client import Guest
from outlast.sandboxes.registry import Providers
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.loaded import LoadedCheckpoint
from outlast.storage.snapshots import Snapshots
from outlast.temporal.identity import claim_identity


@asynccontextmanager
async def throwaway_sandbox(
    settings: Settings, snapshots: Snapshots, head: LoadedCheckpoint, agent: Agent
) -> AsyncIterator[Guest]:
    """A sandbox that is set up like the agent's own, but has no secrets, and has every mount read-only."""
    agent, head = replace(agent, secrets=()), replace(head, checkpoint=_detached(head.checkpoint))
    # The shell has a deployment id of its own, so that the workers' sweep leaves its sandbox alone. A later
    # shell takes the same id, and removes what a crash has left.
    with claim_identity(settings, server="none", store="", process="outlast shell") as identity:
        deployment = identity.worker
        providers = Providers(settings, deployment, [agent.sandbox_config])
        provider = providers.validated(agent.sandbox_config)
        for left_by_a_crash in await provider.list():
            await provider.destroy(left_by_a_crash.name)
        temporal_address = ClientConfig.load_client_connect_config().get("target_host") or ""
        networks = Networks(settings, providers, temporal_address)
        networks.validate(agent)
        manager = SandboxManager(settings, deployment, providers, snapshots.store, snapshots, networks)
        sandbox = TaskSandbox(manager, head.checkpoint.task)
        try:
            async with sandbox.lease(head, agent, Effects()) as lease:
                granted = head.checkpoint.state.granted_hosts
                await networks.open_without_marks(agent, granted, lease.handle.name)
                yield lease.guest
        finally:
            await sandbox.destroy()


def _detached(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with read-only mounts, and without its sandbox, which the task may still be using."""
    mounts = tuple(mount.model_copy(update={"read_only": True}) for mount in checkpoint.state.mounts)
    sandbox = checkpoint.sandbox and checkpoint.sandbox.retired(name="", guest_id="")
    return checkpoint.but(sandbox=sandbox, state=checkpoint.state.but(mounts=mounts))
