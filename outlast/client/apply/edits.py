"""Writes files into the person's directories, and never over one that was saved meanwhile.

A file is first moved out of the way, and only then checked, so no save can fall between the check and the
write. Its replacement is then linked in, which fails if a save has taken the name.
"""

import os
import shutil
import stat
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from outlast.client.apply.disk import Disk, changed_meanwhile
from outlast.core.faults import fault_point
from outlast.core.text import digest
from outlast.storage.snapshots.merge.versions import Version
from outlast.storage.snapshots.scratch import SYMLINK


class FileEdit(NamedTuple):
    path: Path
    new: Version | None
    bits: int | None = None
    """The file's permissions.

    By default, those of the file that it replaces, or else what the umask allows.
    """


class Editor:
    def __init__(self, disk: Disk, name: str) -> None:
        """`name` is the scratch folder's. Each root has one, since a rename cannot leave a file system."""
        self._disk, self._name = disk, name

    def write(self, edits: Iterable[FileEdit], keep: Collection[Path] = ()) -> None:
        """Make the edits. Directories that a removal leaves empty are removed too, except those in `keep`."""
        ordered = sorted(edits, key=lambda edit: edit.new is not None)  # A removal may make way for a file.
        try:
            drafts = [self._draft(number, edit) for number, edit in enumerate(ordered)]
            for number, (edit, draft) in enumerate(zip(ordered, drafts, strict=True), 1):
                self._move_away(edit.path)
                fault_point("apply.moved_away", number)
                if edit.new:
                    self._put(draft, edit.path)
                self._held(edit.path).unlink(missing_ok=True)
                if not edit.new:
                    self.prune(edit.path, keep)
                fault_point("apply.written", number)
        finally:
            self.clean_up([edit.path for edit in ordered])

    def clean_up(self, paths: Iterable[Path]) -> None:
        """Puts back a file that was moved away and not replaced, and removes the scratch folders."""
        scratches = [root / self._name for root in self._disk.roots if (root / self._name).exists()]
        if any(name.startswith("held") for scratch in scratches for name in os.listdir(scratch)):
            for path in paths:
                if os.path.lexists(self._held(path)) and not os.path.lexists(path):
                    self._put(self._held(path), path)
        for scratch in scratches:
            shutil.rmtree(scratch)

    def prune(self, path: Path, keep: Collection[Path]) -> None:
        with suppress(OSError):  # The loop ends at the first directory that is not empty.
            for directory in self._disk.directories_above(path):
                if directory in keep:
                    break
                if os.path.lexists(directory):
                    directory.rmdir()

    def _draft(self, number: int, edit: FileEdit) -> Path:
        scratch = self._disk.root_of(edit.path) / self._name
        if not scratch.exists():
            scratch.mkdir(mode=0o700)
            (scratch / ".gitignore").write_text("*\n")
        draft, new, old = scratch / str(number), edit.new, self._disk.stat(edit.path)
        if new and new.mode == SYMLINK:
            draft.symlink_to(os.fsdecode(new.read()))
        elif new:
            create(draft, new.chunks(), new.permissions(0o666))
            if edit.bits is not None:
                draft.chmod(edit.bits)
            elif old and stat.S_ISREG(old.st_mode):
                draft.chmod(new.permissions(stat.S_IMODE(old.st_mode)))
        return draft

    def _move_away(self, path: Path) -> None:
        if self._disk.version(path):
            path.rename(held := self._held(path))
            if _identity(held.lstat()) != _identity(self._disk.stat(path)):
                raise changed_meanwhile(path)

    def _put(self, draft: Path, path: Path) -> None:
        for directory in reversed(self._disk.directories_above(path)):
            # On a case-insensitive disk, the task may have made a link here under another spelling.
            if directory.is_symlink():
                raise changed_meanwhile(directory)
            directory.mkdir(exist_ok=True)
        if path.is_dir() and not path.is_symlink():
            for empty, _, _ in os.walk(path, topdown=False):
                os.rmdir(empty)
        try:
            os.link(draft, path, follow_symlinks=False)
        except (OSError, NotImplementedError):  # The name is taken, or this disk has no hard links.
            if os.path.lexists(path):
                raise changed_meanwhile(path) from None
            draft.rename(path)

    def _held(self, path: Path) -> Path:
        return self._disk.root_of(path) / self._name / f"held-{digest(os.fsencode(path))}"


def create(path: Path, chunks: Iterable[bytes], mode: int) -> None:
    """A new file, whose mode is narrowed by the umask."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.writelines(chunks)


def _identity(found: os.stat_result | None) -> tuple[int, ...] | None:
    return found and (found.st_ino, found.st_size, found.st_mtime_ns, found.st_mode)
