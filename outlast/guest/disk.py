"""The sandbox's files that checkpoints hold: the workspace, the home and the temporary directories."""

from __future__ import annotations

import os
from contextlib import suppress

from . import linux, wire
from .change_set import ChangeSet
from .overlay import Overlay
from .tree import NEVER, Tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Iterable

    from .child_processes import ChildProcesses
    from .environment import Environment
    from .secrets import Secrets
    from .wire import Item, Message

SPOOL_MEMORY_BYTES = 16 * 2**20
SMALL_HOME = 100
"""A home with fewer paths is walked at each step, since a user often has only 128 inotify instances."""


class Disk:
    def __init__(self, environment: Environment, secrets: Secrets, children: ChildProcesses) -> None:
        self.workspace = Tree(wire.WORKSPACE, environment.workspace)
        self.overlays = {
            wire.HOME: Overlay(wire.HOME, environment.home, SMALL_HOME),
            **{
                name: Overlay(name, os.path.realpath(f"{environment.top}/{name}"), NEVER)
                for name in wire.TEMPORARY
            },
        }
        self._state_dir = environment.state_dir
        self._secrets = secrets
        self._children = children
        self._home_caches: list[str] = []

    def configure(self, settings: Message) -> None:
        self.workspace.exclude(settings["mounts"])
        self.workspace.limits = (settings["max_files"], settings["max_bytes"])
        self._home_caches = settings["home_caches"]

    def restore_prepared_home(self, items: Iterable[Item]) -> None:
        """Restore the home that `prepare` left.

        No checkpoint holds `~/.cache`, so what tools installed there was moved. Symlinks let them find it.
        """
        home = self.overlays[wire.HOME]
        self.take_bases()
        home.restore(items, self._secrets)
        for path in home.index.children.get(wire.PREPARED_CACHE, ()):
            with suppress(OSError):  # The image may have that name already.
                os.makedirs(f"{home.root}/.cache", exist_ok=True)
                os.symlink(f"../{path}", f"{home.root}/.cache/{os.path.basename(path)}")

    def take_bases(self) -> None:
        others = [self._state_dir, self.workspace.root, *linux.mount_points()]
        others += [overlay.root for overlay in self.overlays.values()]
        for name, overlay in self.overlays.items():
            overlay.exclude([*others, *(self._home_caches if name == wire.HOME else ())])
            overlay.take_base(self.workspace.limits, self._secrets)

    def send_changes(self, names: Iterable[str], send: Callable[[bytes], object]) -> list[ChangeSet]:
        """Send the changes to the workspace and to the named overlays, all as they were at one instant."""
        trees = [self.workspace, *(self.overlays[name] for name in names)]
        if not self._children.may_be_alive():
            return self._read(trees, set(), send)
        from tempfile import SpooledTemporaryFile  # Slow to import.

        # Write to a spool and send afterwards, so that a slow worker does not keep the processes paused.
        os.makedirs(self._state_dir, mode=0o700, exist_ok=True)
        with SpooledTemporaryFile(SPOOL_MEMORY_BYTES, dir=self._state_dir) as spool:
            try:
                with self._children.paused():
                    change_sets = self._read(trees, linux.shared_mappings(), spool.write)
                spool.seek(0)
            except OSError as error:
                if error.errno not in linux.DISK_FULL:
                    raise
                raise wire.Refusal("workspace_limit", "The sandbox's disk is too full to save it.") from None
            # Send whole frames, since a keep-alive frame may go out between two sends.
            while lengths := spool.read(wire.LENGTHS.size):
                send(lengths + spool.read(sum(wire.LENGTHS.unpack(lengths))))
        return change_sets

    def has_unsaved_temporary_files(self, saved: Iterable[str]) -> bool:
        return any(self.overlays[name].may_have_changed() for name in {*wire.TEMPORARY} - {*saved})

    def _read(self, trees: list[Tree], mapped: set[str], send: Callable[[bytes], object]) -> list[ChangeSet]:
        change_sets = [ChangeSet(tree, self._secrets, mapped) for tree in trees]
        for tree, change_set in zip(trees, change_sets):
            with change_set:
                items = (
                    tree.over_base(change_set.items()) if isinstance(tree, Overlay) else change_set.items()
                )
                for frame in wire.batches(items, tree.name):
                    send(frame)
        return change_sets
