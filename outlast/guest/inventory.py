"""The list of what a restore wrote, which lets a later sandbox reuse the same tree.

Commands can tamper with the guest, so only a guest that has run none writes the list, and it lies outside the
sandbox. A path whose inode and change time are still those in the list holds what the restore put there: a
command can set neither.

The file is a series of updates in the format of `marshal`. An update that was cut short is ignored, and the
paths that its restore changed then fail the comparison.
"""

from __future__ import annotations

import marshal
import os
import struct
import threading

from .index import Index, IndexEntry, signature
from .linux import write_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .tree import Tree

    Row = tuple[Any, ...]
    """The arguments of an `IndexEntry`. The last is its signature."""

_LENGTH = struct.Struct(">Q")


class Inventory:
    def __init__(self, data: bytes) -> None:
        self.label = ""
        """The worker's name for the snapshot that was restored."""
        self.rows: dict[str, Row] = {}
        self.missing: list[str] = []
        """The snapshot's paths that have no row, because `stat` cannot prove their content unchanged."""
        end = 0
        while (start := end + _LENGTH.size) <= len(data):
            end = start + _LENGTH.unpack_from(data, end)[0]
            if end <= len(data):
                self.label, removed, rows, self.missing = marshal.loads(memoryview(data)[start:end])
                for path in removed:
                    self.rows.pop(path, None)
                self.rows.update(rows)


def update(label: str, removed: list[str], rows: dict[str, Row], missing: list[str]) -> bytes:
    # Every Python that runs the guest or the worker reads version 4 of marshal's format.
    data = marshal.dumps((label, removed, rows, missing), 4)
    return _LENGTH.pack(len(data)) + data


class InventoryFile:
    """Reads and writes the inventory in the guest. It must be closed before the first command starts."""

    def __init__(self, fd: int | None, tree: Tree) -> None:
        self._fd, self._tree = fd, tree
        self._label = ""
        self._listed: dict[str, IndexEntry] = {}
        # The tree is checked while the worker is still finding out what to send.
        self._checking = threading.Thread(target=self._check, daemon=True)
        if fd is not None:
            os.set_inheritable(fd, False)
            if os.fstat(fd).st_size:
                self._checking.start()

    def take_label(self) -> str:
        """The label of the snapshot that the tree holds, if any. It is given once, as a restore follows."""
        if self._checking.is_alive():
            self._checking.join()
        label, self._label = self._label, ""
        return label

    def record(self, label: str, *, from_empty: bool) -> None:
        """List what a restore has just written. With no label, the tree is not to be kept."""
        if self._fd is None:
            return
        try:
            if from_empty or not label:
                os.ftruncate(self._fd, 0)
                self._listed = {}
            if label:
                write_all(self._fd, self._update(label))
        except OSError:
            pass  # The disk may be full. The next sandbox is then restored from the store.

    def close(self) -> None:
        self.take_label()
        if self._fd is not None:
            os.close(self._fd)
        self._fd, self._listed = None, {}

    def _update(self, label: str) -> bytes:
        entries, with_secrets = self._tree.index.entries, self._tree.restored_with_secrets
        rows, missing = {}, []
        for path, entry in entries.items():
            if entry is self._listed.get(path):
                continue
            # Making a hard link moves the change time of the file's other names.
            if entry.signature and not entry.group and path not in with_secrets:
                rows[path] = (*entry.fields(), entry.digests, entry.signature)
            else:
                missing.append(path)
        removed = [*(self._listed.keys() - entries.keys()), *missing]
        return update(label, removed, rows, missing)

    def _check(self) -> None:
        """Index the tree if it exactly matches the inventory. It may have changed while it was kept."""
        assert self._fd is not None
        tree, index = self._tree, Index()
        with open(self._fd, "rb", closefd=False) as file:
            file.seek(0)
            inventory = Inventory(file.read())
        root = os.open(tree.root, os.O_RDONLY)
        try:
            for path, row in inventory.rows.items():
                status = os.lstat(path, dir_fd=root)
                if signature(status) != row[-1]:
                    return
                if row[0] == "dir":
                    tree.watcher.watch(path)
                index.put(path, IndexEntry(*row))
            if set(os.listdir(root)) == index.children.get("", set()):
                tree.index, self._listed, self._label = index, dict(index.entries), inventory.label
        except OSError:
            pass
        finally:
            os.close(root)
            if not self._label:
                tree.watcher.forget(inventory.rows)
