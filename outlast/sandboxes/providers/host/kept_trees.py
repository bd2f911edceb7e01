"""The workspaces of removed sandboxes, kept in the home so that a later sandbox needs only the difference.

A kept tree holds nothing but files that a restore wrote and no command changed; see `guest/inventory.py`.
The same files can be copied from a sandbox that is in use, which is how sub-agents get theirs.
Several workers may share a home. A tree is taken or removed by whoever has its lock.
"""

import fcntl
import json
import logging
import mmap
import os
import shutil
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

from outlast.guest.index import TICK_NS
from outlast.sandboxes.provider import KeptTree, WantedTree
from outlast.sandboxes.providers.host import files

logger = logging.getLogger(__name__)

MAX_TREES = 16
MAX_AGE_S = 24 * 3600
BYTES_A_PATH = 4096
"""What a path takes on disk beyond its content, roughly."""
WORTH = {"kept": 1, "in use": 0.5, "being restored": 0.4}
"""Roughly what share of a restore's time a tree saves, if it is moved, copied, or awaited and copied."""
MAX_WAIT_S = 20
"""How long after a sandbox's start other sandboxes may wait for its restore."""

_WORKSPACE, _SUMMARY, _TASK, _LABEL = "workspace", "kept.json", "task", "label"


class _Summary(NamedTuple):
    label: str
    missing: list[str]
    paths: int
    bytes: int


class _Offer(NamedTuple):
    state: Literal["kept", "in use", "being restored"]
    directory: Path
    tree: KeptTree


class KeptTrees:
    """Its methods block. `sandbox` is always a sandbox's directory, which the caller has locked."""

    def __init__(self, home: Path, max_bytes: int) -> None:
        self._directory, self._sandboxes, self._max_bytes = home / "trees", home / "sandboxes", max_bytes

    def is_worth_waiting(self, wanted: WantedTree) -> bool:
        """Whether the best tree is one that another sandbox is still restoring, and can be copied later."""
        return any(best.state == "being restored" for best in self._offers(wanted)[:1])

    def give(self, sandbox: Path, wanted: WantedTree) -> None:
        """Put the best useful tree into the new sandbox, and label its workspace for later sandboxes."""
        if not self._is_on():
            return
        for state, directory, _ in self._offers(wanted):
            if state == "in use":
                _copy(directory, sandbox)
                break
            if state == "kept" and _move(directory, sandbox):
                break
        (sandbox / _LABEL).write_text(wanted.label())

    def keep(self, sandbox: Path, task: str) -> None:
        """Take the workspace of a sandbox whose processes have ended, if it is worth keeping."""
        try:
            (sandbox / _LABEL).unlink(missing_ok=True)  # No new copy starts while its files are moved.
            listed = inventory_of(sandbox)
            if not (listed.exists() and listed.stat().st_size and self._is_on()):
                return
            self._directory.mkdir(mode=0o700, exist_ok=True)
            files.prune(str(sandbox), *_parts())
            if (summary := _summary(sandbox)) and summary.paths and _size(summary) <= self._room():
                (sandbox / "tree").mkdir(mode=0o700)
                (sandbox / "tree" / _TASK).write_bytes(task.encode())
                for name in _parts():
                    os.rename(sandbox / name, sandbox / "tree" / name)
                os.rename(sandbox / "tree", self._directory / uuid.uuid4().hex)
                self.trim()
        except OSError as error:
            logger.info("The files of sandbox %s are not kept: %s", sandbox.name, error)

    def trim(self) -> None:
        """Remove the oldest trees beyond the limits, and any that a crash or a reboot left unusable."""
        paths, kept = self._newest_first(), 0
        room = self._room() if paths else 0
        for path in paths:
            try:
                summary = _summary(path)
                is_young = time.time() - path.stat().st_mtime < MAX_AGE_S
                if summary and is_young and kept < MAX_TREES and _size(summary) <= room:
                    kept, room = kept + 1, room - _size(summary)
                    continue
                _remove(path)
            except FileNotFoundError:
                pass  # A sandbox has taken it.
            except OSError as error:
                logger.warning("The kept files in %s cannot be removed: %s", path, error)

    def forget(self, tasks: Collection[str]) -> None:
        """Remove the trees that the sandboxes of these tasks have left."""
        for path in self._newest_first():
            with suppress(FileNotFoundError):  # A sandbox has taken it.
                if (path / _TASK).read_bytes().decode() in tasks:
                    _remove(path)

    def _is_on(self) -> bool:
        return self._max_bytes > 0 and _shows_every_change(self._directory)

    def _offers(self, wanted: WantedTree) -> list[_Offer]:
        """The trees that are of use, the best first. Of equal kept ones, the newest is the best."""
        offers = [_Offer("kept", path, tree) for path in self._newest_first() if (tree := described(path))]
        offers += filter(None, map(_offer_of, self._sandboxes.glob(f"*/{_LABEL}")))
        rank = cache(wanted.rank)  # Many sandboxes may have the same files.
        useful = (offer for offer in offers if rank(offer.tree) > 0)
        return sorted(useful, key=lambda offer: -WORTH[offer.state] * rank(offer.tree))

    def _room(self) -> int:
        """How many bytes the trees may take. A cache must not be what fills the disk."""
        return min(self._max_bytes, shutil.disk_usage(self._directory).free // 2)

    def _newest_first(self) -> list[Path]:
        times = {}
        for path in self._directory.glob("*"):
            with suppress(FileNotFoundError):
                times[path] = path.stat().st_mtime_ns
        return sorted(times, key=times.__getitem__, reverse=True)


def described(directory: Path) -> KeptTree | None:
    """The tree in a sandbox's directory, or in one of the kept ones."""
    summary = _summary(directory)
    return KeptTree(summary.label, frozenset(summary.missing)) if summary else None


def inventory_of(directory: Path) -> Path:
    return directory / _inventory_name()


@cache
def _inventory_name() -> str:
    """Files are not synced to disk, so an inventory counts only until the machine restarts."""
    return "inventory-" + Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _parts() -> tuple[str, str, str]:
    return _WORKSPACE, _inventory_name(), _SUMMARY


def _summary(directory: Path) -> _Summary | None:
    with suppress(OSError, ValueError, TypeError):
        if inventory_of(directory).exists():
            return _Summary(**json.loads((directory / _SUMMARY).read_bytes()))
    return None


def _offer_of(label: Path) -> _Offer | None:
    """What a live sandbox can offer.

    Its label is written when it starts, and its guest writes to the inventory when the restore is done.
    """
    with suppress(FileNotFoundError):  # The sandbox is starting, or being removed.
        tree = KeptTree(label.read_text(), missing=frozenset())
        started, listed = label.stat(), inventory_of(label.parent).stat()
        if listed.st_size and listed.st_mtime_ns > started.st_mtime_ns:
            return _Offer("in use", label.parent, tree)
        if time.time() - started.st_mtime < MAX_WAIT_S:
            return _Offer("being restored", label.parent, tree)
    return None


def _move(tree: Path, sandbox: Path) -> bool:
    with _locked(tree) as is_ours:
        if not (is_ours and all((tree / name).exists() for name in _parts())):
            return False
        for name in reversed(_parts()):
            os.rename(tree / name, sandbox / name)
        files.remove_all(str(tree))
        tree.rmdir()
    return True


def _copy(source: Path, sandbox: Path) -> None:
    """Copy a live sandbox's tree. The guest removes a failed copy, since no inventory lists it."""
    try:
        files.copy(str(sandbox), str(source), *_parts())
    except OSError as error:
        logger.info("The files of sandbox %s are not copied: %s", source.name, error)


def _remove(path: Path) -> None:
    """The task's name goes last, so that `forget` still finds what a crash leaves."""
    with _locked(path) as is_ours:
        if is_ours:
            (path / _SUMMARY).unlink(missing_ok=True)
            files.remove_all(str(path), but=_TASK)
            (path / _TASK).unlink(missing_ok=True)
            path.rmdir()


def _size(summary: _Summary) -> int:
    return summary.bytes + summary.paths * BYTES_A_PATH


@contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """Try to lock a tree. Yields False if the tree is gone, or someone else has its lock."""
    try:
        lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError):
        yield False
        return
    try:
        is_ours = False
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = path.exists()
        yield is_ours
    finally:
        os.close(lock)


@cache
def _shows_every_change(directory: Path) -> bool:
    """Whether this disk updates a file's ctime at a rename, and at a write through a mapping.

    A tmpfs misses the second, if the page was read first.
    """
    with TemporaryDirectory(dir=directory.parent, prefix=".probe-") as scratch:
        mapped, moved = Path(scratch, "mapped"), Path(scratch, "moved")
        for path in (mapped, moved):
            path.write_bytes(b"a")
        before = [path.stat().st_ctime_ns for path in (mapped, moved)]
        time.sleep(TICK_NS / 1e9)
        with mapped.open("r+b") as file, mmap.mmap(file.fileno(), 1) as mapping:
            mapping[0] += 1
        moved = moved.rename(moved.with_name("renamed"))
        after = [path.stat().st_ctime_ns for path in (mapped, moved)]
    return all(later > earlier and later % 10**9 for earlier, later in zip(before, after, strict=True))
