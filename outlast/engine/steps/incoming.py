"""Merges the changes to files that come with messages, such as those of `resume --sync`. Blocking."""

from collections.abc import Sequence

from outlast.agents import prompts
from outlast.core.error_kinds import WORKSPACE_LIMIT
from outlast.core.errors import OutlastError
from outlast.core.text import warning_line
from outlast.engine.transitions import with_warnings
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.records import Incoming
from outlast.storage.checkpoints.state import TaskState
from outlast.storage.snapshots import Snapshot, Snapshots


def merge_incoming(
    snapshots: Snapshots, task: str, parent: Checkpoint, state: TaskState, incoming: Sequence[Incoming]
) -> tuple[Snapshot, TaskState, list[str]]:
    """The workspace and the state of the step after `parent`, and what the model is to be told."""
    workspace, notices, warnings = parent.workspace, [], []
    for changes in incoming:
        synced = state.synced or {}
        if changes.source and changes.number <= synced.get(changes.source, 0):
            continue
        try:
            merged = snapshots.merge(
                task,
                changes.base,
                workspace,
                changes.files,
                "person",
                only=changes.at,
                in_use=parent.has_processes,
            )
        except OutlastError as error:
            if error.kind != WORKSPACE_LIMIT:
                raise
            notices.append(f"The changed files that came with a message were not merged. {error}")
            warnings.append(notices[-1])
            break
        if merged.snapshot != workspace or merged.conflicts or merged.notes:
            paths = merged.changed or snapshots.changed_paths(workspace, merged.snapshot)
            notices.append(prompts.files_synced(paths, [*map(str, merged.conflicts)], merged.notes))
        if merged.conflicts:
            warnings.append(f"merge conflict in {', '.join(each.path for each in merged.conflicts[:20])}")
        workspace = merged.snapshot
        if changes.source:
            state = state.but(synced=synced | {changes.source: changes.number})
    state = with_warnings(state, [warning_line(f"Step {parent.step + 1}: {text}") for text in warnings])
    return workspace, state, notices
