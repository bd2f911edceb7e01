"""`Client`, put together from its parts: reading, steering, starting, resuming and deciding."""

import asyncio
from os import PathLike
from pathlib import Path
from typing import Any

from outlast.client.apply import Applied, Applier, ApplyHistory
from outlast.client.decisions import Decider
from outlast.client.maintenance import GcReport, deleting
from outlast.client.resume import Resumer
from outlast.core.contracts import Status
from outlast.core.error_kinds import BAD_INPUT
from outlast.core.errors import OutlastError


class Client(Resumer, Decider):
    """Does all that the command line does. Raises `OutlastError`, or `Outage` for what may pass."""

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
    ) -> Applied:
        """Merge the task's changes into the directories that were attached, or into `directory`.

        It applies what is new since the last time, or since the step `since`. On a conflict it changes
        nothing and raises `ApplyConflict`. With `branch`, it makes that branch and leaves the files alone.
        `source` is the folder of the workspace that `directory` stands for, where that is not clear.
        """
        if directory == "":  # An unset shell variable must not stand for the current directory.
            raise OutlastError(BAD_INPUT, "The directory's name is empty")
        if branch is not None and since is not None:
            raise OutlastError(BAD_INPUT, "A branch has all of a task's changes, so it takes no `since`")
        local = None if directory is None else Path(directory).expanduser().resolve()

        def apply() -> Applied:
            applier = Applier(self._task_store(task), self.snapshots, self.settings.home, local, source, step)
            return applier.merge(since) if branch is None else applier.branch(branch)

        return await asyncio.to_thread(apply)

    async def delete(self, task: str) -> GcReport:
        """Remove an ended task and its children from the store and from Temporal. Its id stays taken.

        Raises `still_needed`, and removes nothing, while another task reads its steps or files.
        """
        return await deleting.delete(self, self._task_store(task).task)

    async def attached(self, task: str) -> dict[str, Path]:
        """Where `apply` puts the task's changes: local paths, by their path in the workspace."""
        return await asyncio.to_thread(ApplyHistory(self.settings.home).sources, self._task_store(task))
