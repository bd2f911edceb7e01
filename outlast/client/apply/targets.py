"""Which part of a workspace belongs in which local directory."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from outlast.client.changes import is_in_git
from outlast.core.errors import OutlastError
from outlast.manifests.paths import listed, parents, shown, within
from outlast.storage.snapshots.tree import Tree

SAMPLE_SIZE = 200


class Target(NamedTuple):
    at: str
    """A path of the workspace."""
    local: Path
    """The directory, or the file, that it stands for."""
    is_file: bool = False

    @property
    def root(self) -> Path:
        """The directory below which no symlink is followed."""
        return self.local.parent if self.is_file else self.local

    def holds(self, path: str) -> bool:
        return path == self.at if self.is_file else path != self.at and within(path, self.at)

    def place(self, path: str) -> Path:
        return self.local / path.removeprefix(self.at).lstrip("/")


def find_targets(
    start: Tree, changed: Sequence[str], sources: Mapping[str, Path], directory: Path | None, at: str | None
) -> list[Target]:
    """`sources` are the paths that were attached. The user may name a `directory`, and the part `at`."""
    attached = [Target(path, local, not start.is_directory(path)) for path, local in sources.items()]
    if directory is None:
        if chosen := [target for target in attached if at in (None, target.at)]:
            return chosen
        what = "The task's files were" if at is None else f"{shown(at)} was"
        raise OutlastError("no_directory", f"{what} not attached from here. Name the directory to apply to.")
    if at is not None:
        return [Target(at, directory)]
    if same := [target for target in attached if target.local == directory]:
        return same
    return [Target(_best_match(start, changed, attached, directory), directory)]


def share_out(targets: Sequence[Target], paths: Iterable[str]) -> dict[Target | None, list[str]]:
    """Each path goes to the innermost target that holds it, or to None."""
    shares: dict[Target | None, list[str]] = {}
    innermost_first = sorted(targets, key=lambda target: -len(target.at))
    for path in paths:
        shares.setdefault(next((each for each in innermost_first if each.holds(path)), None), []).append(path)
    return shares


def _best_match(start: Tree, changed: Sequence[str], attached: Sequence[Target], directory: Path) -> str:
    """The part of the workspace whose first files `directory` has most of."""
    known = {target.at for target in attached if not target.is_file}
    above = {parent for path in changed for parent in parents(path) if start.is_directory(parent)}
    known |= {parent for parent in above if start.is_directory(f"{parent}/.git")}
    candidates = {"", *known, *(parent for parent in above if "/" not in parent)}
    files = [path for path, entry in start.stack.flatten().items() if entry.kind != "dir"]
    likeness = {at: _likeness(Target(at, directory), files) for at in candidates}

    def rank(at: str) -> tuple[float, bool, bool, bool]:
        is_changed = any(within(path, at) for path in changed)
        return likeness[at], at.rpartition("/")[2] == directory.name, at in known, is_changed

    best = max(map(rank, candidates))
    winners = sorted(at for at in candidates if rank(at) == best)
    if len(winners) > 1:
        names = listed([at or "." for at in winners])
        message = (
            f"{shown(directory)} could stand for any of {names} in the workspace. Choose one with --from."
        )
        raise OutlastError("no_directory", message)
    return winners[0]


def _likeness(target: Target, files: Sequence[str]) -> float:
    own = [path for path in files if target.holds(path)]
    sample = [path for path in own[:: len(own) // SAMPLE_SIZE + 1] if not is_in_git(path)]
    return sum(os.path.lexists(target.place(path)) for path in sample) / max(len(sample), 1)
