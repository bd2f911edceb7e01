"""A task's first files, where they come from other tasks. Blocking."""

from collections.abc import Iterable, Sequence
from functools import cache

from outlast.core.contracts import WorkspaceRef
from outlast.core.error_kinds import BAD_INPUT
from outlast.core.errors import OutlastError
from outlast.core.text import preview
from outlast.storage.checkpoints.records import Origin
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.uses import Use
from outlast.storage.snapshots import Snapshot, Snapshots
from outlast.storage.snapshots.draft import parent_of
from outlast.storage.snapshots.git import in_git
from outlast.storage.stores.base import Store


def pin(store: Store, task: str, references: Sequence[WorkspaceRef]) -> tuple[Origin, ...]:
    """Fix each reference to a step, so that later steps change nothing, and protect its task from `gc`."""
    origins = []
    for reference in references:
        source = TaskStore(store, reference.task)
        latest = source.latest()
        if latest is None or (reference.step or 0) > latest.step:
            step = "" if reference.step is None else f" with a step {reference.step}"
            raise OutlastError(BAD_INPUT, f"workspace: there is no task {preview(reference.task)!r}{step}")
        source.uses.add(Use(kind="copy", of=task))
        origins.append(
            Origin(task=reference.task, step=latest.step if reference.step is None else reference.step)
        )
    return tuple(origins)


def merge(snapshots: Snapshots, task: str, origins: Sequence[Origin]) -> tuple[Snapshot, list[str]]:
    """The first workspace with the changes of the others, owned by `task`. Also returns the conflicts."""
    history = _History(snapshots, task)
    return history.merge(snapshots.adopt(task, Snapshot(), history.files(origins[0])), origins)


class _History:
    """Which task began from which, as far as `gc` has left them."""

    def __init__(self, snapshots: Snapshots, task: str) -> None:
        self._snapshots, self._store, self._task = snapshots, snapshots.store, task
        self._request = cache(lambda task: TaskStore(self._store, task).request())

    def files(self, origin: Origin) -> Snapshot:
        return TaskStore(self._store, origin.task).at(origin.step).workspace

    def merge(self, first: Snapshot, origins: Sequence[Origin]) -> tuple[Snapshot, list[str]]:
        """Merge the later origins into `first`, which has the files of the first origin."""
        merged, conflicts = first, list[str]()
        for index, origin in enumerate(origins[1:], 1):
            base = self._merge_base(origins[:index], origin)
            result = self._snapshots.merge(self._task, base, merged, self.files(origin), origin.task)
            merged = result.snapshot
            conflicts += map(str, result.conflicts)
        return merged, conflicts

    def _merge_base(self, ours: Sequence[Origin], theirs: Origin) -> Snapshot:
        our_steps, their_steps = self._ancestors(ours), self._ancestors([theirs])
        common = [
            Origin(task=name, step=min(step, our_steps[name]))
            for name, step in their_steps.items()
            if name in our_steps
        ]
        if common:  # As in git, several latest ancestors are merged into one.
            latest = [one for one in common if not any(self._precedes(one, other) for other in common)]
            return self.merge(self.files(latest[0]), latest)[0]
        # There is no common ancestor. The base is their side's first files, without the paths that our side
        # never had, so that those paths count as added.
        first = self.files(self._starts(their_steps)[-1])
        had = {""}.union(*(self._snapshots.entries(self.files(start)) for start in self._starts(our_steps)))
        new = (path for path in self._snapshots.entries(first) if path not in had and parent_of(path) in had)
        return self._snapshots.write_files(
            self._task, first, {p: None for p in new if not in_git(parent_of(p))}
        )

    def _precedes(self, one: Origin, other: Origin) -> bool:
        return one != other and self._ancestors([other]).get(one.task, -1) >= one.step

    def _ancestors(self, origins: Sequence[Origin]) -> dict[str, int]:
        """The tasks whose files led to these, nearest first, each with the last step that counts."""
        steps: dict[str, int] = {}
        queue = list(origins)
        for each in queue:
            queue += [] if each.task in steps else self._sources(each.task)
            steps[each.task] = max(each.step, steps.get(each.task, 0))
        return steps

    def _starts(self, tasks: Iterable[str]) -> list[Origin]:
        return [Origin(task=task, step=0) for task in tasks if not self._sources(task)]

    def _sources(self, task: str) -> list[Origin]:
        request = self._request(task)
        sources = ([request.forked_from] if request.forked_from else request.workspaces) if request else ()
        return [source for source in sources if self._request(source.task)]
