"""A real guest on a temporary directory, and a model of the snapshot that its changes build."""

import asyncio
import contextlib
import hashlib
import os
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from outlast.core import programs
from outlast.sandboxes.guest_client import HOME, Guest
from outlast.sandboxes.launch import serve_command
from outlast.sandboxes.operations import Environment, Shell
from outlast.storage.snapshots.changes import CHUNK_BYTES

PYTHON = os.environ.get("OUTLAST_TEST_GUEST_PYTHON", sys.executable)
# Root reads and writes whatever the mode says, which no guest can count on.
UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.getuid() == 0 else []
# Code that runs in the guest before it starts. On a mount of its own, a workspace goes by inotify alone.
SEALED = "from guest import linux; linux.is_mount_point = lambda path: True"
NO_INOTIFY = "sys.modules['ctypes'] = None"


def environment(**fields):
    return Environment(**{"max_files": 100_000, "max_bytes": 2**32, **fields})


class Streams:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    async def send(self, data):
        self.writer.write(data)
        await self.writer.drain()

    async def receive(self):
        return await self.reader.read(2**20)

    async def close(self):
        self.writer.close()


class Snapshot:
    """What a store would hold, checking each rule of the stream on the way."""

    def __init__(self, entries=()):
        self.entries = dict(entries)
        self.changed = []
        self.bytes_sent = 0

    def after(self, changes):
        large = [entry for entry in self.entries.values() if entry.size > CHUNK_BYTES]
        known = {hashlib.sha256(chunk).hexdigest(): chunk for entry in large for chunk in entry.content}
        new = Snapshot(self.entries)
        for change in changes:
            parent = os.path.dirname(change.path)
            assert not parent or new.entries[parent].kind == "dir"
            parts = list(change.content)
            new.bytes_sent += sum(len(part) for part in parts if isinstance(part, bytes))
            content = tuple(known[part] if isinstance(part, str) else part for part in parts)
            assert sum(map(len, content)) == change.size
            new.changed.append(change.path)
            old = new.entries.pop(change.path, None)
            if old and old.kind == "dir" and change.kind != "dir":
                new.entries = {p: e for p, e in new.entries.items() if not p.startswith(change.path + "/")}
            if change.kind != "gone":
                new.entries[change.path] = change._replace(content=content)
        return new

    def changes(self):
        return [self.entries[path] for path in sorted(self.entries)]

    def read(self, path):
        return b"".join(self.entries[path].content)

    def tree(self):
        groups = {}
        for entry in self.changes():
            groups.setdefault(entry.link_group or (entry.path,), []).append(entry.path)
        return {
            path: (e.kind, e.mode, e.mtime_ns, e.target, self.read(path), groups[e.link_group or (path,)])
            for path, e in self.entries.items()
        }


def tree_on_disk(root, prefix="", inodes=None):
    kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "dir", stat.S_IFLNK: "symlink", stat.S_IFIFO: "fifo"}
    inodes, tree = {} if inodes is None else inodes, {}
    for location in (root / prefix).iterdir():
        path, status = prefix + location.name, location.lstat()
        kind, mode = kinds.get(stat.S_IFMT(status.st_mode)), stat.S_IMODE(status.st_mode)
        if kind is None:
            continue
        locked = os.getuid() != 0 and kind in ("file", "dir") and mode & 0o500 != 0o500
        if locked:
            location.chmod(mode | 0o500)
        links = inodes.setdefault(status.st_ino, []) if kind == "file" else []
        links[:] = sorted([*links, path])
        target = os.readlink(location) if kind == "symlink" else ""
        content = location.read_bytes() if kind == "file" else b""
        tree[path] = (kind, mode, status.st_mtime_ns, target, content, links)
        if kind == "dir":
            tree |= tree_on_disk(root, path + "/", inodes)
        if locked:
            location.chmod(mode)
    return tree


def end_process_tree(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        top = psutil.Process(pid)
        for process in [*top.children(recursive=True), top]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


class Box:
    """A guest, and a worker's place in its task."""

    def __init__(self, prelude=SEALED, wrapper=UNPRIVILEGED, disk_bytes=None, **options):
        """With `disk_bytes`, the guest has a small disk of its own, which the test cannot see."""
        self._directory = tempfile.TemporaryDirectory(prefix="guest-")
        self.base = Path(self._directory.name).resolve()
        self.root = self.base / "workspace"
        self.home = self.base / "home"
        self.root.mkdir()
        self.home.mkdir()
        self.overlays = {}
        if disk_bytes:
            wrapper = [programs.find("bwrap"), "--die-with-parent", "--dev-bind", "/", "/"]
            wrapper += ["--size", str(disk_bytes), "--tmpfs", self.base]
        self.step, self.workspace_token, self.snapshot, self.output = 0, "first", Snapshot(), []
        self._guests = []
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self.base / "socket"))
            listener.listen(256)
            fd = listener.fileno()
            argv = serve_command(
                PYTHON, workspace=str(self.root), state_dir=f"{self.base}/state", listen_fd=fd, **options
            )
            code = argv.index("-c") + 1
            argv[code] = argv[code].replace("from guest.main", f"{prelude}\nfrom guest.main")
            variables = {"PATH": os.defpath, "HOME": str(self.home)}
            self.process = subprocess.Popen([*wrapper, *argv], pass_fds=[fd], env=variables)

    async def __aenter__(self):
        self.guest = await self.connect()
        return self

    async def __aexit__(self, *_):
        for guest in self._guests:
            await guest.close()
        end_process_tree(self.process.pid)
        self.process.wait()
        self._directory.cleanup()

    async def connect(self):
        streams = await asyncio.open_unix_connection(self.base / "socket", limit=2**20)
        self._guests.append(await Guest.connect(Streams(*streams)))
        return self._guests[-1]

    async def load(self, changes=(), overlays=(), **fields):
        self.snapshot, self.overlays = Snapshot().after(changes), dict(overlays)
        await self.guest.load(
            step=self.step + 1,
            workspace_token=self.workspace_token,
            changes=self.snapshot.changes,
            overlays={name: snapshot.changes for name, snapshot in self.overlays.items()},
            environment=environment(**fields),
        )
        return self

    async def attempt(self, operation, guest=None, store=None, overlays=(HOME,)):
        """Run the next step without taking its result as the checkpoint."""
        return await (guest or self.guest).run(
            step=self.step + 1,
            holds=self.workspace_token,
            operation=Shell(script=operation, timeout_s=60) if isinstance(operation, str) else operation,
            store=store or self.snapshot.after,
            overlays={name: self.overlays.get(name, Snapshot()).after for name in overlays},
            on_output=self.output.append,
        )

    def accept(self, ran):
        self.step, self.workspace_token, self.snapshot = self.step + 1, ran.workspace_token, ran.stored
        self.overlays |= ran.overlays
        return ran.outcome

    async def run(self, operation, **options):
        return self.accept(await self.attempt(operation, **options))

    async def check(self, script):
        """Run a script that must succeed, after which the snapshot must equal the disk."""
        outcome = await self.run(script)
        assert outcome.ok, outcome.text
        assert self.snapshot.tree() == tree_on_disk(self.root)
        return outcome


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)
