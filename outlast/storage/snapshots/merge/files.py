"""Merges all that lies outside `.git`."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from outlast.storage.snapshots.contracts import Entry
from outlast.storage.snapshots.git import in_git
from outlast.storage.snapshots.ignore import Ignored
from outlast.storage.snapshots.merge.lines import MAX_TEXT_BYTES, MergedText, NotMergeable, merge_lines
from outlast.storage.snapshots.merge.renames import Renames
from outlast.storage.snapshots.merge.result import MergeResult
from outlast.storage.snapshots.tree import Tree, is_directory, is_file


class Versions(NamedTuple):
    """One path on each side, or one file under the name that it has there."""

    base: Entry | None
    ours: Entry | None
    theirs: Entry | None


class FileMerge:
    def __init__(self, result: MergeResult, base: Tree, ours: Tree, theirs: Tree, changed: list[str]) -> None:
        self._result, self._label = result, result.label
        self._base, self._ours, self._theirs = base, ours, theirs
        self._changed = changed
        self._same = base.same
        self._ignored_by = Ignored(ours), Ignored(theirs)
        self._kept_by_products: list[str] = []
        self._kept_directories: list[str] = []

    def run(self) -> None:
        versions = {path: self._versions(path) for path in self._changed}
        self._follow_renames(versions)
        paths = sorted(versions)
        for path in reversed(paths):  # A directory is empty only once what was in it has gone.
            self._remove(path, versions[path])
        for path in paths:
            base, _, theirs = versions[path]
            if theirs and theirs.kind == "dir":
                self._add_directory(path, base, theirs)
            elif theirs:
                self._add_file(path, _no_directory(base), _no_directory(versions[path].ours), theirs)
        self._result.note(
            "Both sides changed these ignored files, and ours were kept", self._kept_by_products
        )
        self._result.note(
            f"{self._label} removed or moved these directories, which stay for the files that ours has there",
            self._kept_directories[::-1],
        )

    def their_work(self) -> tuple[str, ...]:
        """The paths that they changed, less directories and ignored files."""
        ignored = self._ignored_by[1]
        return tuple(
            path
            for path in self._changed
            if any(_no_directory(side.get(path)) for side in (self._base, self._theirs)) and not ignored(path)
        )

    def _versions(self, path: str) -> Versions:
        return Versions(self._base.get(path), self._ours.get(path), self._theirs.get(path))

    def _follow_renames(self, versions: dict[str, Versions]) -> None:
        """Brings the three versions of each renamed file together, under its new name."""
        contested = [
            path
            for path, (base, ours, _) in versions.items()
            if is_file(base) and not self._same(base, ours) and not self._is_by_product(path)
        ]
        by_us = self._renames(self._ours, lambda: self._our_changes, contested)
        by_them = self._renames(self._theirs, lambda: self._changed, contested)
        for old in contested:
            base, ours, theirs = versions[old]
            our_path, their_path = by_us.get(old), by_them.get(old)
            if our_path and our_path == their_path:
                versions[our_path] = versions[our_path]._replace(base=base)
            elif our_path and their_path:
                reason = f"We renamed it to {our_path}, and {self._label} to {their_path}; both are there"
                self._result.conflict(old, reason, their_path)
            elif our_path and not is_file(theirs):
                self._result.conflict(our_path, f"{self._label} removed {old}, which we renamed to this")
            elif their_path and not is_file(ours):
                reason = f"We removed {old}, which {self._label} renamed to this"
                self._result.conflict(their_path, reason, their_path)
            elif our_path and not self._theirs.get(our_path):
                del versions[old]
                versions[our_path] = Versions(base, self._ours.get(our_path), theirs)
            elif their_path and not self._ours.get(their_path):
                versions[old] = Versions(ours, ours, theirs)  # Our edit moves away, so the old path can go.
                versions[their_path] = Versions(base, ours, self._theirs.get(their_path))

    def _renames(self, side: Tree, changed: Callable[[], list[str]], paths: list[str]) -> dict[str, str]:
        missing = [path for path in paths if not is_file(side.get(path))]
        if not missing:
            return {}
        removed, added = {}, {}
        for path in changed():
            before, after = self._base.get(path), side.get(path)
            if before and is_file(before) and not is_file(after):
                removed[path] = before
            elif after and is_file(after) and not is_file(before) and not self._is_by_product(path):
                added[path] = after
        return Renames(side.content, removed, added).find(missing)

    @cached_property
    def _our_changes(self) -> list[str]:
        return [path for path in sorted(self._ours.stack.differences(self._base.stack)) if not in_git(path)]

    def _remove(self, path: str, versions: Versions) -> None:
        """Takes away what they removed, or replaced by a directory, or a directory by something else."""
        base, ours, theirs = versions
        if not base or not ours or is_directory(ours) != is_directory(base):
            return
        if theirs and is_directory(theirs) == is_directory(base):
            return
        if base.kind == "dir":
            if self._result.is_empty(path):
                self._result.remove(path)
            elif not theirs and not all(map(self._is_by_product, self._added_by_us(path))):
                self._kept_directories.append(path)
        elif self._same(base, ours):
            self._result.remove(path)
        elif not theirs and not self._is_by_product(path):
            self._result.conflict(path, f"We changed it, and {self._label} removed it; ours is in place")

    def _added_by_us(self, directory: str) -> list[str]:
        return [path for path in self._ours.inside(directory) if not self._base.get(path)]

    def _add_directory(self, path: str, base: Entry | None, theirs: Entry) -> None:
        ours = self._result.get(path)
        if ours and ours.kind == "dir":
            if base and base.kind == "dir":
                self._result.take(path, ours._replace(mode=_merged_mode(base, ours, theirs)))
        elif not is_directory(base):
            self._result.add_directory(path, theirs)

    def _add_file(self, path: str, base: Entry | None, ours: Entry | None, theirs: Entry) -> None:
        """Also for symlinks and pipes."""
        result = self._result
        if is_directory(result.get(path)):
            if not self._keeps_ours(path):
                result.set_aside(path, theirs, f"It is a directory in ours, and a {theirs.kind} in theirs")
        elif ours and base and self._same(base, ours):
            self._replace(path, theirs)
        elif ours:
            self._merge_both(path, base, ours, theirs)
        elif not base:
            result.take(path, theirs)
        elif not self._is_by_product(path):
            at = result.take(path, theirs)
            result.conflict(path, f"We removed it, and {self._label} changed it; theirs is at {at}", at)

    def _merge_both(self, path: str, base: Entry | None, ours: Entry, theirs: Entry) -> None:
        same_content = self._base.same_content
        mode = _merged_mode(base, ours, theirs)
        if base and self._same(base, theirs):  # They only renamed it.
            self._replace(path, ours)
        elif ours.kind != theirs.kind:
            self._set_aside(path, ours, theirs, f"It is a {ours.kind} in ours, and a {theirs.kind} in theirs")
        elif same_content(ours, theirs) or (base and same_content(base, theirs)):
            self._replace(path, _with_mode(ours, mode))
        elif base and same_content(base, ours):
            self._replace(path, _with_mode(theirs, mode))
        elif base or not self._keeps_ours(path):
            cause = f"Both sides {'changed' if base else 'added'} it"
            try:
                merged = self._merge_text(base, ours, theirs)
            except NotMergeable as why:
                self._set_aside(path, ours, theirs, f"{cause}, and {why}")
                return
            if not merged.has_conflicts:
                self._result.write(path, merged.content, mode)
            elif not self._keeps_ours(path):
                at = self._result.write(path, merged.content, mode)
                self._result.conflict(at, f"{cause}; the lines that differ are between conflict markers")

    def _merge_text(self, base: Entry | None, ours: Entry, theirs: Entry) -> MergedText:
        if ours.kind != "file":
            raise NotMergeable(f"it is a {ours.kind}")
        if any(entry and entry.size > MAX_TEXT_BYTES for entry in (base, ours, theirs)):
            raise NotMergeable("it is too large to merge")
        content = self._base.content
        return merge_lines(content(base) if base else b"", content(ours), content(theirs), self._label)

    def _replace(self, path: str, entry: Entry) -> None:
        if self._same(self._result.get(path), entry):
            return
        # A source must be newer than what we built from it. The time of a hard link is that of its group.
        is_source = not entry.link_group and not self._is_by_product(path)
        self._result.take(path, entry._replace(mtime_ns=self._result.now_ns) if is_source else entry)

    def _set_aside(self, path: str, ours: Entry, theirs: Entry, cause: str) -> None:
        if not self._keeps_ours(path):
            at = self._result.take(path, ours)  # It is there already, unless they renamed it.
            self._result.set_aside(at, theirs, cause)

    def _keeps_ours(self, path: str) -> bool:
        """Build output that both sides made is no conflict."""
        if is_by_product := bool(self._result.get(path)) and self._is_by_product(path):
            self._kept_by_products.append(path)
        return is_by_product

    def _is_by_product(self, path: str) -> bool:
        """Whether either side ignores the path."""
        directory = is_directory(self._ours.get(path) or self._theirs.get(path))
        return any(ignored(path, directory) for ignored in self._ignored_by)


def _no_directory(entry: Entry | None) -> Entry | None:
    return None if is_directory(entry) else entry


def _merged_mode(base: Entry | None, ours: Entry, theirs: Entry) -> int:
    """Each bit is merged by itself, so modes never conflict."""
    if not base or base.kind != ours.kind:
        return ours.mode | theirs.mode & 0o111
    flipped = base.mode ^ theirs.mode
    return ours.mode & ~flipped | theirs.mode & flipped


def _with_mode(entry: Entry, mode: int) -> Entry:
    return entry if mode == entry.mode else entry._replace(mode=mode, link_group="")
