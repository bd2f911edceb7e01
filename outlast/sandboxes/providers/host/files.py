"""Removes or prunes the files that a sandbox has left, or copies those of one that is in use.

A large tree gets a process of its own. In a thread of the worker, each of its many system calls would wait
for the interpreter's lock. That process imports only this module, the guest's, and the standard library.
"""

import fcntl
import gc
import json
import os
import stat
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from outlast.guest.index import TICK_NS, parent, signature
from outlast.guest.inventory import Inventory, update
from outlast.guest.wire import CHUNK_BYTES

Row = tuple[Any, ...]
"""One path in an inventory: first its kind, mode, mtime and size, and last its signature."""

FEW_PATHS = 200
REFLINK_BYTES = 64 * 2**10
"""For a smaller file, a copy is quicker than a reflink."""
_FICLONE = 0x40049409
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
"""A command may have put a symlink or a FIFO in the place of any file."""
_BOOTSTRAP = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import main; main(*sys.argv[2:])"


def remove_all(directory: str, but: str = "") -> None:
    """Empty the directory, except for the entry named `but`, however deep or read-only its contents are."""
    if not _remove(directory, but, at_most=FEW_PATHS):
        _in_process("remove", directory, but)


def prune(directory: str, workspace: str, inventory: str, summary: str) -> None:
    """Leave in the workspace only the paths that match its inventory, and move the rest out beside it.

    The last three arguments are names in `directory`. The file `summary` gets the label, the missing paths
    and the size.
    """
    _in_process("prune", directory, workspace, inventory, summary)


def copy(directory: str, source: str, workspace: str, inventory: str, summary: str) -> None:
    """Make in `directory` what `prune` would leave in `source`, a sandbox whose commands may be running."""
    _in_process("copy", directory, source, workspace, inventory, summary)


def main(job: str, directory: str, *names: str) -> None:
    gc.disable()
    try:
        if job == "remove":
            _remove(directory, *names, at_most=sys.maxsize)
        else:
            os.chdir(directory)
            work: Callable[..., None] = _prune if job == "prune" else _copy
            work(*names)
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
    """Empty `top`. Returns False if it stopped early, because there are more than `at_most` paths.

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
    """Move a directory to a new name in `top`, and give its owner full access to it."""
    lifted = f"{top}/{os.urandom(16).hex()}"
    try:
        os.rename(path, lifted)
    except PermissionError:
        os.chmod(path, 0o700)
        os.rename(path, lifted)
    os.chmod(lifted, 0o700)
    return lifted


def _prune(workspace: str, inventory_file: str, summary: str) -> None:
    inventory = _read(inventory_file)
    _write(inventory, _Pruner(inventory, workspace).run(), inventory_file, summary)


def _copy(source: str, workspace: str, inventory_file: str, summary: str) -> None:
    inventory, original = _read(f"{source}/{inventory_file}"), os.open(f"{source}/{workspace}", _READ)
    owner, copier = os.fstat(original), _Copier(inventory)
    os.umask(0)
    os.mkdir(workspace, 0o700)
    os.chown(workspace, owner.st_uid, owner.st_gid)
    made = os.open(workspace, _READ)
    with _acting_as(owner):
        copier.copy_contents("", original, made)
    os.umask(0o077)
    _write(inventory, copier.rows, inventory_file, summary)


@contextmanager
def _acting_as(owner: os.stat_result) -> Iterator[None]:
    """The sandboxes of a worker that runs as root belong to another user, and so must their files."""
    user, group = os.geteuid(), os.getegid()
    os.setegid(group if owner.st_uid == user else owner.st_gid)
    os.seteuid(owner.st_uid)
    try:
        yield
    finally:
        os.seteuid(user)
        os.setegid(group)


def _read(inventory_file: str) -> Inventory:
    with open(inventory_file, "rb") as file:
        return Inventory(file.read())


def _write(inventory: Inventory, rows: dict[str, Row], inventory_file: str, summary: str) -> None:
    """Write the inventory and the summary of a workspace that holds only these rows."""
    quiet_from = time.monotonic() + TICK_NS / 1e9
    missing = [*inventory.missing, *(inventory.rows.keys() - rows.keys())]
    with open(f"{inventory_file}.new", "wb") as file:
        file.write(update(inventory.label, [], rows, missing))
    os.replace(file.name, inventory_file)  # A copy may be reading the old one.
    size = sum(row[3] for row in rows.values())
    with open(summary, "w") as text:
        json.dump({"label": inventory.label, "missing": missing, "paths": len(rows), "bytes": size}, text)
    # Wait for a tick of the clock, so that a later change gets a different ctime from ours.
    time.sleep(max(0, quiet_from - time.monotonic()))


class _Pruner:
    """Prunes a workspace. A changed directory is made anew, and only its unchanged contents are moved in.

    So nothing that a command left is kept: no other file, and no attribute or access list.
    """

    def __init__(self, inventory: Inventory, workspace: str) -> None:
        self._listed, self._workspace = inventory.rows, workspace
        self._rows: dict[str, Row] = {}
        self._owner = os.lstat(workspace)
        self._with_unlisted_paths = set(map(parent, inventory.missing))
        self._children = _by_directory(inventory)

    def run(self) -> dict[str, Row]:
        """Returns the rows of the paths that remain."""
        self._remake("", self._workspace)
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
        """Prune below a directory whose own entries are unchanged. Returns False if it changed them."""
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
        """Update the row of a path that has been made, moved or changed here."""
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


class _Copier:
    """Copies a workspace. Only file content comes from the source, and only if the signature matches.

    All else comes from the inventory. A path that cannot be copied is left out, for the restore to send.
    """

    def __init__(self, inventory: Inventory) -> None:
        self.rows: dict[str, Row] = {}
        """The rows of the paths that have been made."""
        self._listed, self._children = inventory.rows, _by_directory(inventory)

    def copy_contents(self, directory: str, source: int, target: int) -> None:
        """`source` and `target` are that directory in the two workspaces."""
        for path in self._children[directory]:
            name, row = path.rpartition("/")[2], self._listed[path]
            if row[0] == "file":
                made = _copy_file(name, row, source, target)
            elif row[0] == "symlink":
                os.symlink(row[4], name, dir_fd=target)
                made = _set_time(name, row, target)
            else:
                made = self._copy_directory(path, name, source, target) if _is_readable(row) else None
            if made:
                self.rows[path] = (*row[:-1], signature(made))

    def _copy_directory(self, path: str, name: str, source: int, target: int) -> os.stat_result | None:
        try:
            original = os.open(name, _READ | os.O_DIRECTORY, dir_fd=source)
        except OSError:
            return None
        os.mkdir(name, 0o700, dir_fd=target)
        made = os.open(name, _READ, dir_fd=target)
        self.copy_contents(path, original, made)
        os.fchmod(made, self._listed[path][1])
        os.close(original)
        os.close(made)
        return _set_time(name, self._listed[path], target)


def _copy_file(name: str, row: Row, source: int, target: int) -> os.stat_result | None:
    _, mode, mtime_ns, size = row[:4]
    try:
        original = os.open(name, _READ, dir_fd=source)
    except OSError:
        return None
    made = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o777, dir_fd=target)
    try:
        # A write changes the ctime first, so checking it after the copy reveals any write that was copied.
        if _copy_content(original, made, size) and signature(os.fstat(original)) == row[-1]:
            if mode > 0o777:
                os.fchmod(made, mode)
            os.utime(made, ns=(mtime_ns, mtime_ns))
            return os.fstat(made)
    except OSError:
        pass
    finally:
        os.close(original)
        os.close(made)
    os.unlink(name, dir_fd=target)
    return None


def _copy_content(original: int, made: int, size: int) -> bool:
    if size >= REFLINK_BYTES:
        with suppress(OSError):  # Many disks have no reflinks.
            fcntl.ioctl(made, _FICLONE, original)
            return True
    if size >= CHUNK_BYTES and os.fstat(original).st_blocks * 512 < size:
        return False  # A restore leaves holes for chunks of zeros, and a copy would fill them in.
    while size and (sent := os.sendfile(made, original, None, size)):
        size -= sent
    return not size


def _set_time(name: str, row: Row, directory: int) -> os.stat_result:
    os.utime(name, ns=(row[2], row[2]), dir_fd=directory, follow_symlinks=False)
    return os.lstat(name, dir_fd=directory)


def _by_directory(inventory: Inventory) -> defaultdict[str, list[str]]:
    children: defaultdict[str, list[str]] = defaultdict(list)
    for path in inventory.rows:
        children[parent(path)].append(path)
    return children


def _can_be_remade(status: os.stat_result, row: Row) -> bool:
    return stat.S_ISDIR(status.st_mode) and _is_readable(row)


def _is_readable(row: Row) -> bool:
    """Whether the row is for a directory that the next guest can list and enter."""
    return bool(row[0] == "dir" and row[1] & 0o500 == 0o500)
