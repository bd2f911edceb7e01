"""`apply_patch`, as a tool and as a command: changes all the files that a patch names, or none."""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack, suppress

from .environment import resolve
from .patch_format import FilePatch, NoMatch, apply_hunks, parse
from .secrets import Secrets
from .text_files import Mistake, check_masks, explain, nearest_match, overwrite, read_for_edit, read_whole

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Sequence


def run_as_command(arguments: Sequence[str]) -> int:
    patch = arguments[0] if arguments else sys.stdin.buffer.read().decode(errors="surrogateescape")
    ok, text = apply_patch(patch, os.getcwd(), dict(os.environ), Secrets())
    print(text, file=sys.stdout if ok else sys.stderr)
    return 0 if ok else 1


def apply_patch(patch: str, directory: str, variables: dict[str, str], secrets: Secrets) -> tuple[bool, str]:
    """Returns whether the patch was applied, and what to tell the model."""
    given, notes = "", []
    try:
        files = parse(patch)
        with _Transaction() as transaction:
            for file in files:
                given = file.path
                paths = (resolve(path, directory, variables) for path in (file.path, file.new_path))
                _apply(file, *paths, transaction=transaction, secrets=secrets)
                notes += [f"Note: in {file.new_path}, {hunk.note}" for hunk in file.hunks if hunk.note]
            transaction.commit()
    except (OSError, ValueError) as error:
        where = f"{given[:500]}: " if given else ""
        return False, f"Error: the patch changed nothing. {where}{explain(error, given, directory)}"
    letters = {"Add": "A", "Delete": "D", "Update": "M"}
    listing = "\n".join([*(f"{letters[file.action]} {file.new_path}" for file in files), *notes])
    return True, f"Success. Updated the following files:\n{listing}"


def _apply(file: FilePatch, path: str, new_path: str, *, transaction: _Transaction, secrets: Secrets) -> None:
    if file.action == "Delete":
        transaction.remove(path)
        return
    if file.action == "Add" and os.path.lexists(path):
        raise Mistake("it exists; use `*** Update File`, or delete it earlier in the patch to replace it")
    if file.new_path != file.path:
        transaction.move(path, new_path)
    elif file.action == "Update" and all(hunk.side("+") == hunk.side("-") for hunk in file.hunks):
        raise Mistake("the patch has no change for it")
    if file.action == "Update" and not file.hunks:
        return
    added = [line for hunk in file.hunks for line in hunk.lines if line[0] == "+"]
    old = read_for_edit(new_path, adding="".join(added)) if file.action == "Update" else b""
    try:
        new = apply_hunks(old.decode(errors="surrogateescape"), file.hunks).encode(errors="surrogateescape")
    except NoMatch as missing:
        problem, lines = missing.args
        help = f"{lines[:2000]}\n{nearest_match(old, lines, secrets)}"
        raise Mistake(problem, help) from None
    check_masks(old, new, secrets)
    transaction.write(new_path, new)


class _Transaction(ExitStack):
    """Undoes its changes, last first, unless it is committed."""

    def __init__(self) -> None:
        super().__init__()
        self._set_aside: list[str] = []

    def write(self, path: str, data: bytes) -> None:
        self._make_directory(os.path.dirname(path))
        old = read_whole(path) if os.path.exists(path) else None
        overwrite(path, data)
        if old is None:
            self._undo(os.unlink, os.path.realpath(path))
        else:
            self._undo(overwrite, path, old)

    def remove(self, path: str) -> None:
        aside = os.path.join(os.path.dirname(path), f".outlast-{os.urandom(8).hex()}")
        self.move(path, aside)
        self._set_aside.append(aside)

    def move(self, path: str, new_path: str) -> None:
        if os.path.isdir(path) and not os.path.islink(path):
            raise Mistake("it is a directory")
        if os.path.lexists(new_path):
            raise Mistake(f"{new_path} exists; delete it earlier in the patch to replace it")
        self._make_directory(os.path.dirname(new_path))
        _move(path, new_path)
        self._undo(_move, new_path, path)

    def commit(self) -> None:
        self.pop_all()
        for path in self._set_aside:
            os.unlink(path)

    def _make_directory(self, path: str) -> None:
        if not os.path.exists(path):
            self._make_directory(os.path.dirname(path))
            os.makedirs(path, exist_ok=True)
            self._undo(os.rmdir, path)

    def _undo(self, action: Callable[..., object], *arguments: object) -> None:
        @self.callback
        def undo() -> None:
            with suppress(OSError):
                action(*arguments)


def _move(path: str, new_path: str) -> None:
    from shutil import move  # Slow to import.

    move(path, new_path)
