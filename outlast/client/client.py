"""`Client`, put together from its parts: reading, steering, starting, resuming and deciding."""

import asyncio
from os import PathLike
from pathlib import Path
from typing import Any

from outlast.client.apply import Applied, Applier, ApplyHistory
from outlast.client.apply.sync import unsynced
from outlast.client.apply.undo import undo_last
from outlast.client.decisions import Decider
from outlast.client.maintenance import GcReport, deleting
from outlast.client.resume import Resumer
from outlast.core.contracts import Status
from outlast.core.error_kinds import BAD_INPUT
from outlast.core.errors import OutlastError
from outlast.storage.snapshots import FileDiff


class Client(Resumer, Decider):
    """Does all that the command line does. Raises `OutlastError`, or `Outage` if a retry may help."""

    async def run(self, prompt: str, **options: Any) -> Status:
        """`start`, then `wait`."""
        return await self.wait(await self.start(prompt, **options))

    async def apply(
        self,
        task: str,
        directory: str | PathLike[str] | None = None,
        *,
        branch: str | None = None,
        source: str | None = None,
        step: int | None = None,
        since: int | None = None,
        markers: bool = False,
        force: bool = False,
        undo: bool = False,
    ) -> Applied:
        """Merge the task's changes into the directories that were attached, or into `directory`.

        Changes count from the files that a directory last had in common with the task, or from the step
        `since`. On a conflict nothing is changed and `ApplyConflict` is raised; `markers` writes conflict
        markers instead. `force` also discards uncommitted work that the task dropped. `undo` takes the last
        apply back.
        """
        if directory == "":  # An unset shell variable must not stand for the current directory.
            raise OutlastError(BAD_INPUT, "The directory's name is empty")
        if branch is not None and (since is not None or markers or force):
            raise OutlastError(
                BAD_INPUT, "A branch merges nothing, so it takes no `since`, `markers` or `force`"
            )
        if undo and any(option is not None for option in (branch, source, step, since)):
            raise OutlastError(
                BAD_INPUT,
                "`undo` takes back the whole of the last apply, so it takes no step, folder or branch",
            )
        local = None if directory is None else Path(directory).expanduser().resolve()

        def apply() -> Applied:
            task_store, home = self._task_store(task), self.settings.home
            if undo:
                return undo_last(task_store, home, local, markers=markers, force=force)
            applier = Applier(task_store, home, local, source, step)
            return (
                applier.merge(since, markers=markers, force=force)
                if branch is None
                else applier.branch(branch)
            )

        return await asyncio.to_thread(apply)

    async def delete(self, task: str) -> GcReport:
        """Remove an ended task and its children from the store and from Temporal. Its id stays taken.

        Raises `still_needed`, and removes nothing, while another task reads its steps or files.
        """
        return await deleting.delete(self, self._task_store(task).task)

    async def unapplied(self, task: str, *, step: int | None = None) -> list[FileDiff]:
        """The changes that `apply` would bring.

        Unlike `diff`, this leaves out changes that were already applied.
        """
        task_store, home = self._task_store(task), self.settings.home
        return await asyncio.to_thread(lambda: Applier(task_store, home, step=step).unapplied())

    async def unsynced(self, task: str) -> list[Path]:
        """The files in the attached directories whose changes the task lacks. `sync` sends them."""
        return await asyncio.to_thread(unsynced, self._task_store(task), self.settings.home)

    async def attached(self, task: str) -> dict[str, Path]:
        """Where `apply` puts the task's changes: local paths, by their path in the workspace."""
        return await asyncio.to_thread(ApplyHistory(self.settings.home).sources, self._task_store(task))
