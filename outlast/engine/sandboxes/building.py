"""Runs an agent's `prepare` commands in a clean sandbox, and stores what they leave."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial

from outlast.agents.agent import Agent
from outlast.core.error_kinds import BAD_SNAPSHOT, WORKSPACE_LIMIT
from outlast.core.errors import OutlastError
from outlast.core.text import clip, preview
from outlast.engine.sandboxes.manager import SandboxManager
from outlast.engine.sandboxes.profile import environment_of, provider_of, sandbox_name
from outlast.guest.wire import PREPARED_CACHE, SETUP_TIMEOUT_S
from outlast.manifests.paths import within
from outlast.sandboxes.guest_client import HOME, Guest
from outlast.sandboxes.operations import NPM_CACHES, Shell
from outlast.sandboxes.provider import SandboxLost, SandboxSpec
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.environments import Build
from outlast.storage.checkpoints.live import LiveOutput
from outlast.storage.checkpoints.loaded import LoadedCheckpoint
from outlast.storage.snapshots import Snapshot, Snapshots
from outlast.storage.snapshots.draft import parent_of

MAX_LOSSES = 3
MAX_OUTPUT_CHARACTERS = 3000
LISTED_PATHS = 5
DOWNLOAD_CACHES = (
    *("pip", "pip-tools", "pipenv", "pdm", "pypoetry/artifacts", "pypoetry/cache", "uv"),
    *("yarn", "pnpm", "node-gyp", "composer", "go-build"),
)
"""What no install needs afterwards, in `~/.cache`. The rest is kept: Poetry and Playwright install there."""


async def run_build(
    manager: SandboxManager, head: LoadedCheckpoint, agent: Agent, files: Snapshot, build: Build
) -> Build:
    """Run the `prepare` commands on `files`. Returns the build, with its state "built" or "failed"."""
    # The build gets none of the agent's plain secrets, so no stored file can contain one, in any encoding. It
    # skips `setup`, which is only for a task's own sandboxes.
    config = agent.sandbox_config.model_copy(update={"setup": ()})
    builder = _Builder(manager, head.checkpoint, replace(agent, secrets=agent.host_secrets, sandbox=config))
    for _ in range(MAX_LOSSES):
        try:
            with suppress(SandboxLost), LiveOutput(head.task_store, head.checkpoint.step + 1) as output:
                return await builder.run(build, files, output)
        except OutlastError as error:
            if error.kind not in (WORKSPACE_LIMIT, BAD_SNAPSHOT):
                raise
            return build.but(state="failed", failure=error.message)
    return build.but(state="failed", failure="Its sandbox kept dying, perhaps for lack of memory or disk.")


class _Builder:
    def __init__(self, manager: SandboxManager, parent: Checkpoint, agent: Agent) -> None:
        self._manager, self._snapshots, self._parent, self._agent = manager, manager.snapshots, parent, agent
        self._provider = provider_of(agent, manager.settings)

    async def run(self, build: Build, files: Snapshot, output: LiveOutput) -> Build:
        manager, parent, agent = self._manager, self._parent, self._agent
        # The sandbox is the task's, so the sweep removes it if this worker dies.
        name = sandbox_name(manager.deployment, parent.task, build.folder, parent.sandbox_generation)
        policy = manager.networks.policy(agent, parent.state.granted_hosts)
        spec = SandboxSpec(name, parent.task, agent.sandbox_config, policy=policy, restored_bytes=files.bytes)
        try:
            await manager.providers.get(self._provider).create(spec)
            guest = await manager.connect(self._provider, name)
            try:
                return await self._run_commands(guest, name, build, files, output)
            finally:
                await guest.close()
        finally:
            await manager.try_to_remove(self._provider, name)

    async def _run_commands(
        self, guest: Guest, sandbox: str, build: Build, files: Snapshot, output: LiveOutput
    ) -> Build:
        agent, networks, snapshots = self._agent, self._manager.networks, self._snapshots
        await networks.open_without_marks(agent, self._parent.state.granted_hosts, sandbox)
        environment = networks.environment(agent, sandbox, environment_of(agent, self._manager.settings, ()))
        environment.home_caches = (*NPM_CACHES, *(f".cache/{name}" for name in DOWNLOAD_CACHES))
        token, workspace, home = "first files", files, Snapshot()
        await guest.load(
            step=0, workspace_token=token, changes=partial(snapshots.changes, files), environment=environment
        )
        for step, command in enumerate(agent.sandbox_config.prepare, 1):
            output.write(f"$ {command}\n")
            ran = await guest.run(
                step=step,
                holds=token,
                operation=Shell(script=command, timeout_s=SETUP_TIMEOUT_S),
                store=partial(snapshots.extend, self._parent.task, workspace),
                overlays={HOME: partial(snapshots.extend, self._parent.task, home)},
                on_output=output.write,
            )
            if not ran.outcome.ok:
                proxy = networks.proxy(agent, sandbox)
                refusals, _ = await proxy.report(step) if proxy else ([], [])
                refused = [f"The network refused {line}" for line in refusals]
                said = [clip(ran.outcome.text, MAX_OUTPUT_CHARACTERS), *refused[:LISTED_PATHS]]
                return build.but(state="failed", failure="\n".join([f"`{preview(command)}` failed:", *said]))
            token, workspace, home = ran.workspace_token, ran.stored, ran.overlays.get(HOME, home)
        return await asyncio.to_thread(_stored, snapshots, build, files, workspace, home)


def _stored(snapshots: Snapshots, build: Build, before: Snapshot, after: Snapshot, home: Snapshot) -> Build:
    """Copy the new ignored paths and the home directory into the build's own folder."""
    ignored, old, new = snapshots.ignored(after), snapshots.tree(before), snapshots.tree(after)
    kept, left_out = [], []
    for path in snapshots.changed_paths(before, after):
        entry = new.get(path)
        is_directory = entry is not None and entry.kind == "dir"
        repository, in_git, _ = f"/{path}/".partition("/.git/")
        if in_git and not (repository and ignored(repository[1:], True)):
            # In `.git`, only changed hooks and settings are reported. The rest changes whenever git runs.
            if parent_of(path).endswith(".git/hooks") or path.endswith(".git/config"):
                left_out.append(path)
        elif entry and not old.get(path) and ignored(path, is_directory):
            kept.append(path)
        elif not is_directory:
            left_out.append(path)
    in_home = {
        PREPARED_CACHE + path.removeprefix(".cache") if within(path, ".cache") else path: entry
        for path, entry in snapshots.entries(home).items()
    }
    more = f" and {len(left_out) - LISTED_PATHS:,} more" if len(left_out) > LISTED_PATHS else ""
    return build.but(
        state="built",
        workspace=snapshots.add_missing(build.folder, Snapshot(), new.with_parents(kept)),
        home=snapshots.add_missing(build.folder, Snapshot(), in_home),
        left_out=", ".join(map(preview, left_out[:LISTED_PATHS])) + more,
    )
