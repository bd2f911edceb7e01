"""Tells which versions of protected and reviewed files may be in a branch's commits. Blocking.

`protect` and `review` compare checkpoints. So they miss a commit whose change the agent takes out of its
files again within the step, by a revert or by switching branches.
"""

from functools import cached_property

from outlast.agents.protection import Protection
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.snapshots import Snapshot, Snapshots
from outlast.storage.snapshots.merge.versions import Version

UNSEEN = "A commit changed it in a way that `protect` or `review` never saw, so that commit lacks the change"


class GuardedFiles:
    def __init__(self, task_store: TaskStore, snapshots: Snapshots, last: Checkpoint) -> None:
        self._task_store, self._snapshots, self._last = task_store, snapshots, last
        self.globs = [*last.state.protected, *(last.state.reviewed or ())]
        self.covers = Protection(snapshots, self.globs).covers

    def versions(self, path: str) -> list[Version | None]:
        """Each version that a checkpoint has had of the file, the newest first."""
        trees = map(self._snapshots.tree, reversed(self._workspaces))
        return [*{tree.get(path): Version.at(tree, path) for tree in trees}.values()]

    @cached_property
    def _workspaces(self) -> list[Snapshot]:
        workspaces = {}
        for checkpoint in self._task_store.between(0, self._last.step):
            self._snapshots.load_embedded(checkpoint.workspace, checkpoint.layers)
            workspaces[checkpoint.workspace.id] = checkpoint.workspace
        return [*workspaces.values()]
