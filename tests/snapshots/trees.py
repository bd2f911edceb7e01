"""Builds changes, and describes trees in forms that can be compared."""

import os
import random
import stat

from outlast.storage.snapshots import Change

MTIME = 1_700_000_000_123_456_789


def file(path, data=b"x", mode=0o644, mtime_ns=MTIME, link_group=""):
    return Change(path, "file", mode, mtime_ns, len(data), "", link_group, [data])


def directory(path, mode=0o755):
    return Change(path, "dir", mode, MTIME)


def symlink(path, target):
    return Change(path, "symlink", 0o777, MTIME, target=str(target))


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def contents(snapshots, snapshot):
    return {c.path: b"".join(c.content) for c in snapshots.changes(snapshot) if c.kind == "file"}


def on_disk(root):
    tree = {}
    for folder, folders, files in os.walk(root):
        for path in (os.path.join(folder, name) for name in folders + files):
            found, content = os.lstat(path), None
            if stat.S_ISLNK(found.st_mode):
                content = os.readlink(path)
            elif stat.S_ISREG(found.st_mode):
                with open(path, "rb") as opened:
                    content = opened.read(), found.st_nlink
            tree[os.path.relpath(path, root)] = found.st_mode, found.st_mtime_ns, content
    return tree
