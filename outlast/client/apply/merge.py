"""Plans a three-way merge of a task's changes into a directory. It writes nothing."""

import os
import stat
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from outlast.client.apply.edits import FileEdit
from outlast.client.apply.moves import find_moves
from outlast.client.apply.targets import ApplyTarget
from outlast.client.changes import is_executable, is_in_git
from outlast.manifests.git.repository import is_git_dir
from outlast.storage.snapshots import Entry
from outlast.storage.snapshots.changes import CHUNK_BYTES
from outlast.storage.snapshots.merge.lines import MAX_TEXT_BYTES, NotMergeable, merge_lines
from outlast.storage.snapshots.merge.renames import Renames
from outlast.storage.snapshots.tree import Tree


class TaskChange(NamedTuple):
    base: Entry | None
    theirs: Entry | None


class _Conflict(Exception):
    """The message gives the reason."""


class DirectoryMerge:
    """The user's files are "ours", and the task's are "theirs"."""

    def __init__(
        self,
        start: Tree,
        end: Tree,
        target: ApplyTarget,
        changes: Mapping[str, TaskChange],
        private: Collection[Path],
    ) -> None:
        self._tree, self._target, self._changes, self._private = end, target, changes, private
        self._names = cache(_names_in)
        self._removed: set[Path] = set()
        self.edits: list[FileEdit] = []
        self.conflicts: dict[Path, str] = {}

        renamed = self._contested_renames()
        moved_from = {new: old for old, new in renamed.items()}
        moved_by_user = self._moved_by_user(start, but=renamed)
        # Removals first, since they may make way for something else.
        for path, (base, theirs) in sorted(changes.items(), key=lambda item: item[1].theirs is not None):
            local = target.place(path)
            try:
                self._refuse_private(local)
                if theirs and (old := moved_from.get(path)):
                    self._write(
                        local, changes[old].base, local if self._stat(local) else target.place(old), theirs
                    )
                elif theirs:
                    now_at = moved_by_user.get(path, local)
                    self._write(now_at, base, now_at, theirs)
                elif path in moved_by_user:
                    place = moved_by_user[path].relative_to(target.root)
                    raise _Conflict(f"you moved it to {place}, and the task removed it or moved it elsewhere")
                elif base and (ours := self._stat(local)):
                    self._remove(local, ours, base, is_renamed=path in renamed)
            except _Conflict as conflict:
                self.conflicts[local] = str(conflict)

    def _contested_renames(self) -> dict[str, str]:
        """Where the task moved the files that the user has edited, or has moved to the same place."""
        removed = {path: base for path, (base, theirs) in self._changes.items() if base and not theirs}
        added = {path: theirs for path, (base, theirs) in self._changes.items() if theirs and not base}
        place = self._target.place
        touched = [
            old for old in removed if not (self._stat(place(old)) and self._matches(place(old), removed[old]))
        ]
        found = Renames(self._tree.content, removed, added).find(touched)
        return {
            old: new
            for old, new in found.items()
            if bool(self._stat(place(old))) != bool(self._stat(place(new)))
        }

    def _moved_by_user(self, start: Tree, but: Collection[str]) -> dict[str, Path]:
        """Where the user has moved files that the task changed."""
        target = self._target
        bases = {path: base for path, (base, _) in self._changes.items() if base and base.kind == "file"}
        missing = [path for path in bases if path not in but and not self._stat(target.place(path))]
        if target.is_file or not missing:
            return {}
        attached = {
            path: entry
            for path, entry in start.stack.flatten().items()
            if entry.kind == "file" and target.holds(path) and not is_in_git(path)
        }
        return find_moves(missing, attached | bases, self._tree, target, self._private)

    def _remove(self, local: Path, ours: os.stat_result, base: Entry, is_renamed: bool) -> None:
        if not (is_renamed or self._matches(local, base)):
            raise _Conflict("you changed it, and the task removed it")
        self._removed.add(local)
        self.edits.append(FileEdit(self._target.root, local, "removed", ours))

    def _write(self, local: Path, base: Entry | None, source: Path, theirs: Entry) -> None:
        """`source` is our version: `local` itself, unless the task renamed the file."""
        self._require_room(local)
        root, replaced, ours = self._target.root, self._stat(local), self._stat(source)
        if ours is None:
            if base:
                raise _Conflict("you removed it, and the task changed it")
            mode = 0o777 if is_executable(theirs) else 0o666
            self.edits.append(FileEdit(root, local, "added", None, self._content(theirs), mode))
            return

        mode = _merged_mode(base, ours, theirs)
        if self._matches(source, theirs) or (base and self._tree.same_content(base, theirs)):
            if replaced and mode == stat.S_IMODE(ours.st_mode):
                return
            content = os.readlink(source) if stat.S_ISLNK(ours.st_mode) else _chunks(source)
            self.edits.append(FileEdit(root, local, "modified", replaced, content, mode))
        elif base and self._matches(source, base):
            self.edits.append(FileEdit(root, local, "modified", replaced, self._content(theirs), mode))
        elif base is None:
            raise _Conflict("you and the task both made it")
        else:
            merged = self._merge_text(base, source, ours, theirs)
            if not replaced or (merged, mode) != (source.read_bytes(), stat.S_IMODE(ours.st_mode)):
                self.edits.append(FileEdit(root, local, "merged", replaced, [merged], mode))

    def _merge_text(self, base: Entry, source: Path, ours: os.stat_result, theirs: Entry) -> bytes:
        try:
            if not (stat.S_ISREG(ours.st_mode) and base.kind == theirs.kind == "file"):
                raise NotMergeable("it is not a plain file")
            if max(base.size, ours.st_size, theirs.size) > MAX_TEXT_BYTES:
                raise NotMergeable("it is too large to merge")
            return merge_text(self._tree.content(base), source.read_bytes(), self._tree.content(theirs))
        except NotMergeable as why:
            raise _Conflict(f"you and the task both changed it, and {why}") from None

    def _refuse_private(self, local: Path) -> None:
        for directory in self._directories_above(local):
            if directory in self._private or is_git_dir(directory):
                raise _Conflict(f"it lies in {directory}, where git or Outlast keeps its own data")

    def _require_room(self, local: Path) -> None:
        for directory in self._directories_above(local):
            if self._stat(directory) and directory not in self._removed:
                raise _Conflict(f"{directory.name} is a file or a symlink here, and a directory in the task")
        if self._is_directory(local) and not self._removed.issuperset(_files_below(local)):
            raise _Conflict("it is a directory here, and a file in the task")

    def _directories_above(self, local: Path) -> list[Path]:
        return list(local.parents[: len(local.parts) - len(self._target.root.parts) - 1])

    def _stat(self, local: Path) -> os.stat_result | None:
        """Our file or symlink of exactly that name, reached through no symlink."""
        if self._exists(local) and not stat.S_ISDIR((found := local.lstat()).st_mode):
            return found
        return None

    def _is_directory(self, local: Path) -> bool:
        return local == self._target.root or (self._exists(local) and stat.S_ISDIR(local.lstat().st_mode))

    def _exists(self, local: Path) -> bool:
        # By the listing, since some file systems take `Readme` for `README`.
        return self._is_directory(local.parent) and local.name in self._names(local.parent)

    def _matches(self, local: Path, entry: Entry) -> bool:
        found = local.lstat()
        if entry.kind == "symlink":
            return stat.S_ISLNK(found.st_mode) and os.readlink(local) == entry.target
        if not stat.S_ISREG(found.st_mode) or found.st_size != entry.size:
            return False
        with local.open("rb") as file:
            return all(file.read(len(chunk)) == chunk for chunk in self._tree.chunks(entry))

    def _content(self, entry: Entry) -> str | Iterator[bytes]:
        return entry.target if entry.kind == "symlink" else self._tree.chunks(entry)


def merge_text(base: bytes, ours: bytes, theirs: bytes) -> bytes:
    """With our line endings, if we have converted them, as git does under `core.autocrlf`."""
    if (ending := _line_ending(ours)) and _line_ending(base) not in (None, ending):
        base, theirs = (text.replace(b"\r\n", b"\n").replace(b"\n", ending) for text in (base, theirs))
    merged = merge_lines(base, ours, theirs, "task")
    if merged.has_conflicts:
        raise NotMergeable("the changes overlap")
    return merged.content


def _line_ending(text: bytes) -> bytes | None:
    """None if the text has no lines, or both kinds."""
    lines, crlf = text.count(b"\n"), text.count(b"\r\n")
    return None if not lines else b"\n" if not crlf else b"\r\n" if crlf == lines else None


def _merged_mode(base: Entry | None, ours: os.stat_result, theirs: Entry) -> int:
    """Our permissions, with the task's change to whether the file can be run."""
    mode = stat.S_IMODE(ours.st_mode)
    if theirs.kind == "symlink":
        return mode
    if stat.S_ISLNK(ours.st_mode):
        mode = 0o644
    if is_executable(theirs) == (base is not None and is_executable(base)):
        return mode
    return mode | (mode & 0o444) >> 2 if is_executable(theirs) else mode & ~0o111


def _names_in(directory: Path) -> set[str]:
    return set(os.listdir(directory))


def _files_below(directory: Path) -> Iterator[Path]:
    return (path for path in directory.rglob("*") if path.is_symlink() or not path.is_dir())


def _chunks(file: Path) -> Iterator[bytes]:
    with file.open("rb") as opened:
        while chunk := opened.read(CHUNK_BYTES):
            yield chunk
