"""Which part of a workspace belongs in which local directory."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from outlast.core.errors import OutlastError
from outlast.manifests.paths import listed, shown, within
from outlast.storage.snapshots.draft import parent_of
from outlast.storage.snapshots.git import in_git
from outlast.storage.snapshots.tree import Tree

SAMPLE_SIZE = 200


class ApplyTarget(NamedTuple):
    at: str
    """A path of the workspace."""
    local: Path
    """The local directory or file that stands for `at`."""
    is_file: bool = False

    @property
    def root(self) -> Path:
        """The directory below which no symlink is followed."""
        return self.local.parent if self.is_file else self.local

    @property
    def key(self) -> str:
        return f"{self.at}\0{self.local}"

    def holds(self, path: str) -> bool:
        return path == self.at if self.is_file else path != self.at and within(path, self.at)

    def place(self, path: str) -> Path:
        return self.local / path.removeprefix(self.at).lstrip("/")


def attached_targets(start: Tree, sources: Mapping[str, Path]) -> list[ApplyTarget]:
    return [ApplyTarget(path, local, not start.is_directory(path)) for path, local in sources.items()]


def require_directory(path: Path, *, was_attached: bool = False) -> None:
    if not path.is_dir():
        advice = ". If it has moved, give its new place to `outlast apply` once." if was_attached else ""
        raise OutlastError("no_directory", f"There is no directory {shown(path)}{advice}")


def find_targets(
    start: Tree, changed: Sequence[str], sources: Mapping[str, Path], directory: Path | None, at: str | None
) -> list[ApplyTarget]:
    """Where to apply to.

    `sources` are the attached paths; the user may name a `directory` and a folder `at`.
    """
    attached = attached_targets(start, sources)
    if directory is None:
        if chosen := [target for target in attached if at in (None, target.at)]:
            return chosen
        what = "The task's files were" if at is None else f"{shown(at)} was"
        raise OutlastError("no_directory", f"{what} not attached from here. Name the directory to apply to.")
    if at is not None:
        return [ApplyTarget(at, directory)]
    if same := [target for target in attached if target.local == directory]:
        return same
    matches = _best_matches(start, changed, attached, directory)
    if len(matches) == 1:
        return [ApplyTarget(matches[0], directory)]
    if not matches and (inside := [target for target in attached if directory in target.local.parents]):
        return inside
    names = listed([at or "." for at in matches])
    problem = f"could be any of the task's {names}" if matches else "has few of the task's files"
    raise OutlastError("no_directory", f"{shown(directory)} {problem}. Name the folder to apply with --from.")


def owner(targets: Sequence[ApplyTarget], path: str) -> ApplyTarget | None:
    """The innermost target that holds the path."""
    return max((each for each in targets if each.holds(path)), key=lambda each: len(each.at), default=None)


def share_out(targets: Sequence[ApplyTarget], paths: Iterable[str]) -> dict[ApplyTarget | None, list[str]]:
    shares: dict[ApplyTarget | None, list[str]] = {}
    for path in paths:
        shares.setdefault(owner(targets, path), []).append(path)
    return shares


def _best_matches(
    start: Tree, changed: Sequence[str], attached: Sequence[ApplyTarget], directory: Path
) -> list[str]:
    """The largest parts of the workspace of which `directory` has most files."""
    entries = start.stack.flatten()
    projects = {target.at for target in attached if not target.is_file}
    projects |= {parent_of(path) for path in entries if path.endswith("/.git")}
    top_level = {path for path in entries if "/" not in path and start.is_directory(path)}

    ranks = {}
    for at in {"", *projects, *top_level}:
        inside = start.inside(at) if at else entries
        files = [path for path, entry in inside.items() if entry.kind != "dir" and not in_git(path)]
        is_changed = any(within(path, at) for path in changed)
        if _has_most(ApplyTarget(at, directory), files) if files else is_changed or not changed:
            ranks[at] = len(files), at.rpartition("/")[2] == directory.name, at in projects, is_changed
    return sorted(at for at, rank in ranks.items() if rank == max(ranks.values()))


def _has_most(target: ApplyTarget, files: Sequence[str]) -> bool:
    sample = files[:: len(files) // SAMPLE_SIZE + 1]
    return 2 * sum(os.path.lexists(target.place(path)) for path in sample) >= len(sample)
