"""Removes or prunes the files that a sandbox has left, once its processes have ended.

A large tree gets a process of its own. In a thread of the worker, each of its many system calls would wait
for the interpreter's lock. That process imports only this module, the guest's, and the standard library.
"""

import gc
import json
import os
import stat
import subprocess
import sys
import time
from collections import defaultdict
from typing import Any

from outlast.guest.index import TICK_NS, parent, signature
from outlast.guest.inventory import Inventory, update

Row = tuple[Any, ...]
"""Of an inventory. It starts with the kind, the mode, the mtime and the size, and ends with the signature."""

FEW_PATHS = 200
_BOOTSTRAP = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import main; main(*sys.argv[2:])"


def remove_all(directory: str, but: str = "") -> None:
    """Empty the directory, but for one name at its top, however deep or read-only its contents are."""
    if not _remove(directory, but, at_most=FEW_PATHS):
        _in_process("remove", directory, but)


def prune(directory: str, workspace: str, inventory: str, summary: str) -> None:
    """Leave in the workspace only what its inventory vouches for, and move the rest beside it.

    The last three are names in `directory`. `summary` gets the label, the missing paths and the size.
    """
    _in_process("prune", directory, workspace, inventory, summary)


def main(job: str, directory: str, *names: str) -> None:
    gc.disable()
    try:
        if job == "remove":
            _remove(directory, *names, at_most=sys.maxsize)
        else:
            os.chdir(directory)
            _prune(*names)
    except OSError as error:
        sys.exit(str(error))
    os._exit(0)  # Freeing the inventory, object by object, would take a while.


def _in_process(*arguments: str) -> None:
    packages = os.path.abspath(__file__).rsplit("/", __name__.count(".") + 1)[0]
    command = [sys.executable, "-I", "-S", "-X", "utf8", "-c", _BOOTSTRAP, packages, *arguments]
    done = subprocess.run(command, capture_output=True, start_new_session=True)
    if done.returncode:
        raise OSError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it was stopped")


def _remove(top: str, but: str, *, at_most: int) -> bool:
    """False if it has stopped early, because there are more paths than `at_most`.

    Each subdirectory is moved to the top before it is entered. That bounds the length of paths, and since the
    kernel refuses to move a mount point, nothing is ever deleted through one.
    """
    pending = [top]
    while pending:
        current = pending.pop()
        with os.scandir(current) as listing:
            entries = [entry for entry in listing if current != top or entry.name != but]
        at_most -= len(entries)
        if at_most < 0:
            return False
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                pending.append(_lift(entry.path, top))
            else:
                os.unlink(entry.path)
        if current != top:
            os.rmdir(current)
    return True


def _lift(path: str, top: str) -> str:
    """Move a directory to a new name in `top`, and open it to its owner."""
    lifted = f"{top}/{os.urandom(16).hex()}"
    try:
        os.rename(path, lifted)
    except PermissionError:
        os.chmod(path, 0o700)
        os.rename(path, lifted)
    os.chmod(lifted, 0o700)
    return lifted


def _prune(workspace: str, inventory_file: str, summary: str) -> None:
    with open(inventory_file, "rb") as file:
        inventory = Inventory(file.read())
    rows = _Pruner(inventory, workspace).run()
    missing = [*inventory.missing, *(inventory.rows.keys() - rows.keys())]
    with open(inventory_file, "wb") as file:
        file.write(update(inventory.label, [], rows, missing))
    size = sum(row[3] for row in rows.values())
    with open(summary, "w") as text:
        json.dump({"label": inventory.label, "missing": missing, "paths": len(rows), "bytes": size}, text)


class _Pruner:
    """A directory that has changed is made anew, and only its unchanged contents are moved into it.

    Nothing that a command left can so come along: no other file, and no attribute or access list.
    """

    def __init__(self, inventory: Inventory, workspace: str) -> None:
        self._listed, self._workspace = inventory.rows, workspace
        self._rows: dict[str, Row] = {}
        self._owner = os.lstat(workspace)
        self._with_unlisted_paths = set(map(parent, inventory.missing))
        self._children: defaultdict[str, list[str]] = defaultdict(list)
        for path in self._listed:
            self._children[parent(path)].append(path)

    def run(self) -> dict[str, Row]:
        """Returns the rows of the paths that remain."""
        self._remake("", self._workspace)
        time.sleep(TICK_NS / 1e9)  # A later change must not get the same time as ours.
        return self._rows

    def _remake(self, directory: str, source: str) -> None:
        """Make the directory in the workspace, with the unchanged contents of the one at `source`."""
        old, location = _lift(source, "."), f"{self._workspace}/{directory}"
        os.mkdir(location, 0o700)
        os.chown(location, self._owner.st_uid, self._owner.st_gid)
        for path in self._children[directory]:
            found = f"{old}/{path.rpartition('/')[2]}"
            try:
                status = os.lstat(found)
            except FileNotFoundError:
                continue
            if self._is_unchanged(path, status):
                os.rename(found, f"{self._workspace}/{path}")
                self._check_contents(path)
                self._list_again(path)
            elif _can_be_remade(status, self._listed[path]):
                self._remake(path, found)
        if directory:
            self._list_again(directory)

    def _check_contents(self, directory: str) -> bool:
        """For a directory that has the same names as before. False if it had to be changed now."""
        is_untouched = True
        for path in self._children[directory]:
            location = f"{self._workspace}/{path}"
            status, row = os.lstat(location), self._listed[path]
            if self._is_unchanged(path, status):
                self._rows[path] = row
                if row[0] == "dir" and not self._check_contents(path):
                    self._list_again(path)
                continue
            is_untouched = False
            if _can_be_remade(status, row):
                self._remake(path, location)
            elif stat.S_ISDIR(status.st_mode):
                _lift(location, ".")
            else:
                os.unlink(location)
        return is_untouched

    def _list_again(self, path: str) -> None:
        """For a path that has been made, moved or changed here."""
        location, row = f"{self._workspace}/{path}", self._listed[path]
        if row[0] == "dir":
            os.utime(location, ns=(row[2], row[2]))
            os.chmod(location, row[1])
        self._rows[path] = (*row[:-1], signature(os.lstat(location)))

    def _is_unchanged(self, path: str, status: os.stat_result) -> bool:
        row = self._listed[path]
        if signature(status) != row[-1]:
            return False
        # A read-only directory counts as changed, since nothing could be moved into it or out of it.
        return row[0] != "dir" or (row[1] & 0o700 == 0o700 and path not in self._with_unlisted_paths)


def _can_be_remade(status: os.stat_result, row: Row) -> bool:
    """The next guest could not look into an unreadable directory."""
    return bool(stat.S_ISDIR(status.st_mode) and row[0] == "dir" and row[1] & 0o500 == 0o500)
