"""A task's first files, where they come from other tasks. Blocking."""

from collections.abc import Sequence

from outlast.core.contracts import WorkspaceRef
from outlast.core.error_kinds import BAD_INPUT
from outlast.core.errors import OutlastError
from outlast.core.text import preview
from outlast.storage.checkpoints.records import Origin
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.uses import Use
from outlast.storage.snapshots import Snapshot, Snapshots
from outlast.storage.stores.base import Store


def pin(store: Store, task: str, references: Sequence[WorkspaceRef]) -> tuple[Origin, ...]:
    """Each with its step, so that a task that goes on changes nothing here, and safe from `gc`."""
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
    store, conflicts = snapshots.store, []
    merged = snapshots.adopt(task, Snapshot(), _files(store, origins[0]))
    ours = _lineage(store, origins[0])
    for origin in origins[1:]:
        theirs = _lineage(store, origin)
        # With no ancestor in common, its changes are those since its own first files.
        common = next((name for name in theirs if name in ours), None)
        base = Origin(task=common, step=min(ours[common], theirs[common])) if common else None
        base = base or Origin(task=list(theirs)[-1], step=0)
        result = snapshots.merge(task, _files(store, base), merged, _files(store, origin), origin.task)
        merged = result.snapshot
        conflicts += [f"{conflict.path}: {conflict.reason}" for conflict in result.conflicts]
        ours |= {name: max(step, ours.get(name, 0)) for name, step in theirs.items()}
    return merged, conflicts


def _files(store: Store, origin: Origin) -> Snapshot:
    return TaskStore(store, origin.task).at(origin.step).workspace


def _lineage(store: Store, origin: Origin) -> dict[str, int]:
    """The tasks whose files led to these, nearest first, each with the last step that is a part of them."""
    lineage: dict[str, int] = {}
    queue = [origin]
    for each in queue:
        if each.task not in lineage and (request := TaskStore(store, each.task).request()):
            lineage[each.task] = each.step
            queue += [request.forked_from] if request.forked_from else request.workspaces
    return lineage
