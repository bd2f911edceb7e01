"""Writes the merge of all that lies outside `.git` into a snapshot.

Git merges the files that it would track. This adds what git does not know: ignored files, directories, pipes
and the other bits of a mode.
"""

from collections.abc import Iterator
from functools import cache, cached_property, partial

from outlast.storage.snapshots.contracts import TreeEntry
from outlast.storage.snapshots.draft import parent_of
from outlast.storage.snapshots.git import in_git
from outlast.storage.snapshots.ignore import Ignored
from outlast.storage.snapshots.merge.files import Sides, merge_files
from outlast.storage.snapshots.merge.result import MergeResult
from outlast.storage.snapshots.merge.versions import Version
from outlast.storage.snapshots.scratch import git_mode
from outlast.storage.snapshots.tree import Tree, is_directory, is_file


class TreeMerge:
    def __init__(
        self, result: MergeResult, base: Tree, ours: Tree, theirs: Tree, changed: list[str], in_use: bool
    ) -> None:
        """`changed` has the paths that they changed, sorted. `in_use` says processes may have ours open."""
        self._result, self._changed, self._in_use = result, changed, in_use
        self._trees = self._base, self._ours, self._theirs = base, ours, theirs
        self._ignored_by = Ignored(ours), Ignored(theirs)
        self._is_ignored = cache(self._ignored_by_either)
        self._group = cache(self._group_of)

    def run(self) -> None:
        result = self._result
        merged = merge_files(
            self._work(),
            ("ours", result.label),
            ours=partial(Version.at, self._ours),
            base_files=self._base_files,
        )
        result.conflicts += merged.conflicts
        others = self._other_files()

        for path in [path for path, new in (merged.files | others).items() if not new]:
            result.remove(path)
        self._remove_directories()
        for path, version in sorted(merged.files.items()):
            if version:
                self._write(path, version)
        for path, entry in others.items():
            if entry and not is_directory(result.get(path)):
                result.take(path, entry)
        for path in self._changed:
            self._merge_attributes(path)
        if self._in_use:
            result.note(
                "Background processes are running. One that has any of these files open now writes to a copy "
                "that is gone, so restart it and check what it wrote",
                [path for path in sorted(merged.files) if is_file(self._ours.get(path))],
            )

    def their_work(self) -> tuple[str, ...]:
        """The paths that they changed, except directories and ignored files."""
        return tuple(
            path
            for path in self._changed
            if any(_no_directory(side.get(path)) for side in (self._base, self._theirs))
            and not self._ignored_by[1](path)
        )

    @cached_property
    def _our_changes(self) -> list[str]:
        return [path for path in self._ours.stack.differences(self._base.stack) if not in_git(path)]

    def _work(self) -> dict[str, Sides]:
        came_or_went = (
            path
            for path in self._our_changes
            if not (Version.at(self._base, path) and Version.at(self._ours, path))
        )
        paths = (path for path in sorted({*self._changed, *came_or_went}) if not self._is_ignored(path))
        changed = set(self._changed)
        return {
            path: Sides(
                Version.at(self._base, path),
                Version.at(self._ours, path),
                Version.at(self._theirs if path in changed else self._base, path),
            )
            for path in paths
        }

    def _base_files(self, directory: str) -> Iterator[str]:
        paths = self._base.stack.inside(directory)
        return (path for path in paths if Version.at(self._base, path) and not self._is_ignored(path))

    def _other_files(self) -> dict[str, TreeEntry | None]:
        """The changes that we take from them to ignored files and pipes. These never conflict."""
        taken, kept = {}, []
        for path in self._changed:
            base, ours, theirs = (_no_directory(tree.get(path)) for tree in self._trees)
            is_pipe = any(entry and entry.kind == "fifo" for entry in (base, theirs))
            is_left_to_git = not self._is_ignored(path) and (not is_pipe or Version.at(self._theirs, path))
            if is_left_to_git or not (base or theirs) or self._base.same(ours, theirs):
                continue
            # A database and its journal must come from the same side. A journal is named after its database.
            is_new = not (base or ours or is_file(self._ours.get(path.rpartition("-")[0])))
            is_free = self._base.same(base, ours) and not self._in_use
            if is_new or (is_free and self._group(path) not in self._our_groups):
                taken[path] = theirs
            elif ours:
                kept.append(path)
        self._result.note(
            f"These ignored files stay as they are, though {self._result.label} changed them", kept
        )
        return taken

    @cached_property
    def _our_groups(self) -> set[str]:
        return {
            self._group(path)
            for path in self._our_changes
            if self._is_ignored(path)
            and not self._base.same(_no_directory(self._base.get(path)), _no_directory(self._ours.get(path)))
        }

    def _group_of(self, path: str) -> str:
        """The group of an ignored file: the topmost ignored directory above it, or else its parent."""
        parent = parent_of(path)
        return self._group(parent) if parent and self._is_ignored(parent_of(parent), True) else parent

    def _remove_directories(self) -> None:
        result, kept = self._result, []
        for path in reversed(self._changed):  # A directory is empty only once what was in it has gone.
            was_removed = is_directory(self._base.get(path)) and not is_directory(self._theirs.get(path))
            if not (was_removed and is_directory(result.get(path))):
                continue
            if result.is_empty(path):
                result.remove(path)
            elif any(result.get(each) and not self._is_ignored(each) for each in self._our_files(path)):
                kept.append(path)
        result.note(f"{result.label} removed these directories, which stay for our files in them", kept[::-1])

    def _our_files(self, directory: str) -> list[str]:
        return [path for path, entry in self._ours.inside(directory).items() if entry.kind != "dir"]

    def _write(self, path: str, version: Version) -> None:
        result, ours, theirs = self._result, self._result.get(path), self._theirs.get(path)
        entry = version.entry
        if theirs and entry and _content(entry) == _content(theirs):
            entry = theirs
        if is_directory(ours):
            path = result.set_aside(path, "It is a directory in ours, and a file in theirs")
        if entry and entry.kind == "symlink":
            result.take(path, entry)
            return
        mode = next((each.mode for each in (ours, entry, theirs) if each and each.kind == "file"), 0o644)
        mode = version.permissions(self._with_their_bits(path, "file", mode))
        if not entry:
            result.write(path, version.read(), mode)
        elif entry is theirs and entry.link_group and git_mode(entry) == version.mode:
            result.take(path, entry)  # A hard link has the time and the mode of its group.
        else:
            # A changed source must look newer than anything that we built from the old one.
            mtime_ns = result.now_ns if ours else entry.mtime_ns
            result.take(path, entry._replace(mode=mode, mtime_ns=mtime_ns, link_group=""))

    def _merge_attributes(self, path: str) -> None:
        """Brings their new directories, and the changes to a mode that git does not see."""
        result = self._result
        base, ours, theirs = (tree.get(path) for tree in self._trees)
        merged = result.get(path)
        if theirs and theirs.kind == "dir" and not is_directory(base) and not is_directory(ours):
            if is_directory(merged) or not any(map(self._theirs.get, self._theirs.stack.inside(path))):
                result.add_directory(path, theirs)
        elif merged and merged == ours:
            mode = self._with_their_bits(path, merged.kind, merged.mode)
            if mode != merged.mode and not (merged.kind == "file" and self._is_ignored(path)):
                result.take(path, merged._replace(mode=mode, link_group=""))

    def _with_their_bits(self, path: str, kind: str, mode: int) -> int:
        """Each bit of a mode is merged by itself, so modes never conflict."""
        base, theirs = self._base.get(path), self._theirs.get(path)
        if not (base and theirs and base.kind == theirs.kind == kind):
            return mode
        flipped = base.mode ^ theirs.mode
        return mode & ~flipped | theirs.mode & flipped

    def _ignored_by_either(self, path: str, is_directory: bool = False) -> bool:
        return bool(path) and any(ignored(path, is_directory) for ignored in self._ignored_by)


def _content(entry: TreeEntry) -> object:
    return entry.kind, entry.target, entry.pieces


def _no_directory(entry: TreeEntry | None) -> TreeEntry | None:
    return None if is_directory(entry) else entry
