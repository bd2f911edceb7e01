"""What a task did to a repository's submodules, as git's index in the sandbox has it."""

import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

from outlast.client.apply.commits import GITLINK, Blob, BlobChange
from outlast.manifests.paths import join
from outlast.storage.snapshots.git import Repository


class Submodules(NamedTuple):
    """Each name is a path from the top of the user's repository."""

    present: set[str]
    removed: set[str]
    staged: dict[str, Blob]
    """The entries that the agent's last commit may lack, or have in an earlier state."""


def submodules_of(
    had: Mapping[str, Blob],
    has: Mapping[str, Blob],
    committed: Mapping[str, BlobChange],
    counts: Callable[[str], bool],
) -> Submodules:
    """`had` and `has` are the `gitlinks` at the task's start and end.

    `counts` says whether a name that only one of them has is a submodule now.
    """
    present = {name for name in {*had, *has} if (name in had and name in has) or counts(name)}
    # After `git reset --soft`, the index has an unchanged submodule that the agent's commits have taken out.
    staged = {
        name: has[name] for name in present & has.keys() if has[name] != had.get(name) or name in committed
    }
    present |= {name for name, (_, new) in committed.items() if new.mode == GITLINK}
    return Submodules(present, had.keys() - present, staged)


def gitlinks(repository: Repository | None, folder: str) -> dict[str, Blob]:
    """The submodules in the index of a repository that lies at `folder` in the user's."""
    entries = (entry.staged for entry in (repository and repository.index) or ())
    return {
        join(folder, os.fsdecode(path)): Blob(GITLINK, commit.hex())
        for path, mode, commit, _ in entries
        if int.from_bytes(mode) == int(GITLINK, 8)
    }
