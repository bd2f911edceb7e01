"""Gives a task the files that its agent's `prepare` commands make. They are built once, and then shared."""

import asyncio
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from outlast.agents.agent import Agent
from outlast.agents.app import App
from outlast.core.error_kinds import CORRUPT_OBJECT
from outlast.core.errors import Error, OutlastError
from outlast.core.text import digest
from outlast.engine.effects import Effects
from outlast.engine.sandboxes.building import run_build
from outlast.engine.sandboxes.lease import SandboxState
from outlast.engine.sandboxes.manager import SandboxManager
from outlast.engine.sandboxes.overlays import home_key, homes_at, keeps_home, prepared_home
from outlast.engine.sandboxes.profile import profile_of, provider_of
from outlast.engine.sandboxes.recipe import Recipe, recipe_for
from outlast.storage.checkpoints.checkpoint import Checkpoint, SandboxRecord
from outlast.storage.checkpoints.environments import Build, Builds
from outlast.storage.checkpoints.loaded import LoadedCheckpoint
from outlast.storage.checkpoints.records import now
from outlast.storage.snapshots import Snapshot
from outlast.storage.snapshots.contracts import TreeEntry
from outlast.storage.snapshots.draft import parent_of

FIRST_POLL_S, LONGEST_POLL_S = 0.05, 1.0


@dataclass(frozen=True)
class Prepared:
    build: Build
    """The build, whose state is "built" or "failed"."""
    after: SandboxState
    warnings: tuple[str, ...]
    already_there: tuple[str, ...]
    """The build's directories that were not added, since the task has made its own."""


def needs_environment(checkpoint: Checkpoint, agent: Agent) -> bool:
    done = checkpoint.sandbox.set_up if checkpoint.sandbox else ()
    names = _name(agent), _name(agent, failed_in=checkpoint.task)
    return bool(agent.sandbox_config.prepare) and not any(name in done for name in names)


def _name(agent: Agent, failed_in: str = "") -> str:
    """The entry in `SandboxRecord.set_up` that says that the environment is done.

    A failure's entry includes the task's id, so that a fork tries again.
    """
    return _prefix(agent) + digest(repr([home_key(agent), failed_in]), 8)


def _prefix(agent: Agent) -> str:
    return f"prepare:{digest(repr(agent.sandbox_config.prepare), 8)}:"


class TaskEnvironment:
    """One agent's environment, for the step after `head`."""

    def __init__(
        self, manager: SandboxManager, effects: Effects, app: App, head: LoadedCheckpoint, agent: Agent
    ) -> None:
        self._manager, self._effects, self._app, self._head, self._agent = manager, effects, app, head, agent

    async def if_built(self) -> Prepared | None:
        recipe, builds = await self._look_up()
        newest = await asyncio.to_thread(builds.newest)
        return await self._take(recipe, builds, newest) if newest and newest.state == "built" else None

    async def get(self) -> Prepared:
        """Take the environment, or wait for whoever builds it, or else build it."""
        recipe, builds = await self._look_up()
        newest = await asyncio.to_thread(builds.newest)
        while True:
            if newest and newest.state == "building":
                newest = await self._wait_for(builds, newest)
                if newest and newest.state == "failed":  # Only a failure that we waited for is final.
                    return self._prepared(recipe, newest)
            if newest and newest.state == "built" and (prepared := await self._take(recipe, builds, newest)):
                return prepared
            build = Build(number=newest.number + 1 if newest else 0, folder=f"environment-{uuid.uuid4().hex}")
            if ended := await self._effects.perform(self._build, recipe, builds, build):
                return await asyncio.to_thread(self._prepared, recipe, ended)
            newest = build  # Another task has taken that number, so this one waits for it.

    async def _look_up(self) -> tuple[Recipe, Builds]:
        manager, agent = self._manager, self._agent
        provider = manager.providers.get(provider_of(agent, manager.settings))
        sandbox = [agent.sandbox_config.model_dump_json(exclude_defaults=True)]
        sandbox += [profile_of(agent, manager.settings), await provider.platform(agent.sandbox_config)]
        recipe = await asyncio.to_thread(
            recipe_for, agent, self._head, self._app, manager.snapshots, sandbox=sandbox
        )
        return recipe, Builds(manager.store, recipe.key)

    async def _wait_for(self, builds: Builds, building: Build) -> Build | None:
        """The newest build once it has ended, or its worker has been silent for too long."""
        patience_s, pause_s = 2 * self._manager.settings.heartbeat_timeout_s, FIRST_POLL_S
        heard_at = time.monotonic()
        while (newest := await asyncio.to_thread(builds.newest)) and newest.state == "building":
            if newest != building:
                building, heard_at = newest, time.monotonic()
            elif time.monotonic() - heard_at > patience_s:
                break
            await asyncio.sleep(pause_s)
            pause_s = min(1.2 * pause_s, LONGEST_POLL_S)
        return newest

    async def _build(self, recipe: Recipe, builds: Builds, build: Build) -> Build | None:
        """Run the build, and rewrite its record while it runs. None if another build has taken its number."""
        if not await asyncio.to_thread(builds.begin, build):
            return None
        running = asyncio.create_task(run_build(self._manager, self._head, self._agent, recipe.files, build))
        interval_s = self._manager.settings.heartbeat_timeout_s / 3
        try:
            while not (await asyncio.wait([running], timeout=interval_s))[0]:
                with suppress(Error):
                    await asyncio.to_thread(builds.update, build)
            ended = running.result()
        except BaseException:
            running.cancel()
            with suppress(Error):  # Waiting tasks would otherwise learn of this only by a timeout.
                await asyncio.to_thread(builds.update, build.but(state="abandoned"))
            await asyncio.gather(running, return_exceptions=True)
            raise
        await asyncio.to_thread(builds.update, ended)
        return ended

    async def _take(self, recipe: Recipe, builds: Builds, build: Build) -> Prepared | None:
        """Add a finished build's files to the task's. None if `gc` has removed them."""
        try:
            prepared, _ = await asyncio.gather(
                asyncio.to_thread(self._prepared, recipe, build), asyncio.to_thread(builds.update, build)
            )
        except OutlastError as error:
            if error.kind != CORRUPT_OBJECT:
                raise
            return None
        return prepared

    def _prepared(self, recipe: Recipe, build: Build) -> Prepared:
        entries = self._manager.snapshots.entries(build.workspace)
        if there := self._already_there(recipe, entries):
            below = tuple(f"{directory}/" for directory in there)
            entries = {path: entry for path, entry in entries.items() if not path.startswith(below)}
        return Prepared(build, self._after(build, entries), recipe.warnings, there)

    def _already_there(self, recipe: Recipe, entries: Mapping[str, TreeEntry]) -> tuple[str, ...]:
        """The directories that the build made and that the task now has too, such as `node_modules`.

        An earlier agent may have upgraded or removed packages there, and the build would bring the old files
        back. An agent whose commands differ from an earlier one's needs other packages, so it does add them.
        """
        parent, snapshots = self._head.checkpoint, self._manager.snapshots
        done = parent.sandbox.set_up if parent.sandbox else ()
        earlier = [name for name in done if name.startswith("prepare:")]
        commands_differ = any(not name.startswith(_prefix(self._agent)) for name in earlier)
        if commands_differ or parent.workspace.id == recipe.files.id:
            return ()
        first, current = snapshots.tree(recipe.files), snapshots.tree(parent.workspace)
        made = {path for path, entry in entries.items() if entry.kind == "dir" and not first.get(path)}
        return tuple(sorted(path for path in made if parent_of(path) not in made and current.get(path)))

    def _after(self, build: Build, entries: Mapping[str, TreeEntry]) -> SandboxState:
        """The task's files with the build's, and a record that makes the next command get a new sandbox."""
        parent, agent, snapshots = self._head.checkpoint, self._agent, self._manager.snapshots
        homes = homes_at(parent)
        workspace = snapshots.add_missing(parent.task, parent.workspace, entries)
        home = homes.pop(home_key(agent), Snapshot())
        prepared = snapshots.add_missing(
            parent.task, prepared_home(parent, agent), snapshots.entries(build.home)
        )
        last = parent.sandbox or SandboxRecord(
            provider=provider_of(agent, self._manager.settings),
            name="",
            profile=profile_of(agent, self._manager.settings),
            started_at=now(),
            guest_id="",
            step=0,
            workspace=parent.workspace.id,
        )
        sandbox = last.retired(
            set_up=(*last.set_up, _name(agent, failed_in=parent.task if build.state == "failed" else "")),
            home_key=home_key(agent),
            other_homes={key: other for key, other in homes.items() if other.layer},
            prepared_homes={**(last.prepared_homes or {}), home_key(agent): prepared},
            temporary=last.temporary if keeps_home(parent, agent) else {},
        )
        return SandboxState(workspace, home, sandbox)
