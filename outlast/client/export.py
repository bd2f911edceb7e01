"""Writes a task's files into a directory of the user's. Blocking."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from outlast.core.errors import OutlastError
from outlast.manifests.git import config
from outlast.manifests.git.repository import OBJECT_FILE
from outlast.manifests.paths import parents, shown, within
from outlast.sandboxes.provider import WORKSPACE
from outlast.storage.snapshots import Snapshot, Snapshots
from outlast.storage.snapshots.git import may_be_in_git
from outlast.storage.snapshots.tree import Tree

_GIT_DATA = re.compile(
    rf"""HEAD|index|sharedindex\.\w+|packed-refs|shallow|(logs|lfs)(/.*)?|refs(/(?!replace).*)?
    | info(/exclude|/sparse-checkout)?
    | objects(/({OBJECT_FILE.pattern}))?""",
    re.VERBOSE,
)
"""The parts of a `.git` that are exported.

The rest could make git run a command or read another directory.
"""


def export(
    snapshots: Snapshots, snapshot: Snapshot, dest: Path, paths: Sequence[str], overwrite: bool
) -> None:
    tree = snapshots.tree(snapshot)
    wanted = [in_workspace(path) for path in paths]
    for path in wanted:
        if path and not tree.get(path):
            raise OutlastError("unknown_file", f"The workspace has no {shown(path)}")
    above = {parent for path in wanted for parent in parents(path)}
    new_repositories: set[str] = set()

    def is_written(path: str) -> bool:
        if wanted and path not in above and not any(within(path, chosen) for chosen in wanted):
            return False
        if not may_be_in_git(path):
            return True
        git_dir = git_dir_of(tree, path)
        if git_dir == path and not os.path.lexists(dest / path):  # An existing `.git` is the user's.
            new_repositories.add(path)
        return git_dir in new_repositories

    snapshots.export(snapshot, dest, overwrite=overwrite, only=is_written)
    for git_dir in new_repositories:
        (dest / git_dir / "config").write_bytes(portable_config(tree, git_dir))


def git_dir_of(tree: Tree, path: str) -> str | None:
    """The `.git` directory to which the path belongs. None if the path is not a part that may be exported."""
    work_tree, found, inside = f"/{path}/".partition("/.git/")
    entry = tree.get(path)
    if not found or may_be_in_git(work_tree) or entry is None or entry.kind == "symlink":
        return None
    is_data = _GIT_DATA.fullmatch(inside.removesuffix("/")) if inside else entry.kind == "dir"
    return f"{work_tree}/.git"[1:] if is_data else None


def portable_config(tree: Tree, git_dir: str) -> bytes:
    try:
        return os.fsencode(config.render(config.portable(config.parse(tree.read(f"{git_dir}/config")))))
    except OutlastError:  # The configuration cannot be read, and git works without one.
        return b""


def in_workspace(path: str) -> str:
    normal = os.path.normpath(os.path.join(WORKSPACE, path))
    if not path or not within(normal, WORKSPACE):
        raise OutlastError("bad_input", f"{shown(path)} is not a path in the workspace")
    return normal.removeprefix(WORKSPACE).lstrip("/")
