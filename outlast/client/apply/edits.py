"""Makes a set of edits to the user's files: all of them, or none."""

import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from outlast.client.apply.results import FileChange
from outlast.core.errors import OutlastError
from outlast.manifests.paths import shown


class FileEdit(NamedTuple):
    root: Path
    path: Path
    change: FileChange
    replaces: os.stat_result | None
    """What was at the path when the edit was planned."""
    content: str | Iterable[bytes] | None = None
    """A symlink's target, a file's chunks, or None to remove the path."""
    mode: int = 0
    """An added file's is narrowed by the umask."""


def make_edits(edits: Sequence[FileEdit]) -> None:
    with ExitStack() as cleanup, ExitStack() as undo:
        # Beside the files, since a rename cannot leave a file system.
        scratch = {
            root: Path(cleanup.enter_context(TemporaryDirectory(prefix=".outlast-", dir=root)))
            for root in {edit.root for edit in edits}
        }
        ordered = sorted(edits, key=lambda edit: edit.content is not None)
        drafts = [scratch[edit.root] / str(number) for number, edit in enumerate(ordered)]
        for edit, draft in zip(ordered, drafts, strict=True):
            if edit.content is not None:
                create(draft, edit.content, edit.mode)
                if edit.change != "added" and not draft.is_symlink():
                    draft.chmod(edit.mode)
        for edit, draft in zip(ordered, drafts, strict=True):
            (_remove if edit.content is None else _put)(edit, draft, undo)
        undo.pop_all()


def create(path: Path, content: str | Iterable[bytes], mode: int) -> None:
    """A new symlink or file."""
    if isinstance(content, str):
        path.symlink_to(content)
    else:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.writelines(content)


def _remove(edit: FileEdit, backup: Path, undo: ExitStack) -> None:
    _require_unchanged(edit)
    edit.path.rename(backup)
    undo.callback(backup.rename, edit.path)
    directory = edit.path.parent
    while directory != edit.root and not os.listdir(directory):
        undo.callback(directory.mkdir, directory.stat().st_mode, exist_ok=True)
        directory.rmdir()
        directory = directory.parent


def _put(edit: FileEdit, draft: Path, undo: ExitStack) -> None:
    _make_parents(edit, undo)
    backup = draft.with_suffix(".old")
    if edit.replaces is None and edit.path.is_dir() and not edit.path.is_symlink():
        edit.path.rmdir()
        undo.callback(edit.path.mkdir)
    _require_unchanged(edit)
    if edit.replaces:
        shutil.copy2(edit.path, backup, follow_symlinks=False)
    draft.replace(edit.path)
    undo.callback(*((os.replace, backup, edit.path) if edit.replaces else (os.unlink, edit.path)))


def _make_parents(edit: FileEdit, undo: ExitStack) -> None:
    directory = edit.root
    for name in edit.path.parent.relative_to(edit.root).parts:
        directory /= name
        # Where case does not count, this can be a link that the task made under another spelling.
        if directory.is_symlink():
            raise _changed_meanwhile(directory)
        if not directory.exists():
            directory.mkdir()
            undo.callback(directory.rmdir)


def _require_unchanged(edit: FileEdit) -> None:
    now = edit.path.lstat() if os.path.lexists(edit.path) else None
    if _version(now) != _version(edit.replaces):
        raise _changed_meanwhile(edit.path)


def _version(found: os.stat_result | None) -> tuple[int, ...] | None:
    return found and (found.st_ino, found.st_size, found.st_mtime_ns)


def _changed_meanwhile(path: Path) -> OutlastError:
    return OutlastError(
        "apply_failed",
        f"Nothing was changed: {shown(path)} was written meanwhile, or this disk takes another name for it.",
    )
