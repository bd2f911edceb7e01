"""Files of a snapshot as a `.tar.gz`, made while it is sent. Blocking."""

import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator

from outlast.client.export import git_dir_of, portable_config
from outlast.storage.snapshots import TreeEntry
from outlast.storage.snapshots.git import may_be_in_git
from outlast.storage.snapshots.tree import Tree

_TYPES = {"file": tarfile.REGTYPE, "dir": tarfile.DIRTYPE, "symlink": tarfile.SYMTYPE}
_GZIP_WBITS = 31


def archive(tree: Tree, only: Callable[[str], bool] | None = None) -> Iterator[bytes]:
    """As with `outlast files`, a `.git` has nothing that could make the user's git run a command."""
    compressor = zlib.compressobj(level=3, wbits=_GZIP_WBITS)
    yield from filter(None, map(compressor.compress, _tar(tree, only)))
    yield compressor.flush()


def _tar(tree: Tree, only: Callable[[str], bool] | None) -> Iterator[bytes]:
    # `TarFile` writes to a file, but a response needs a generator, so the blocks are built here.
    for path, entry in tree.stack.flatten().items():
        if not path or entry.kind not in _TYPES or (only and not only(path)):
            continue
        if not may_be_in_git(path):
            yield from _member(path, entry, tree.chunks(entry))
        elif git_dir := git_dir_of(tree, path):
            yield from _member(path, entry, tree.chunks(entry))
            if git_dir == path:
                config = portable_config(tree, path)
                as_file = entry._replace(kind="file", mode=0o644, size=len(config))
                yield from _member(f"{path}/config", as_file, [config])
    yield bytes(2 * tarfile.BLOCKSIZE)


def _member(path: str, entry: TreeEntry, content: Iterable[bytes]) -> Iterator[bytes]:
    member = tarfile.TarInfo(path)
    member.type, member.linkname = _TYPES[entry.kind], entry.target
    member.mode, member.mtime = entry.mode & 0o777, entry.mtime_ns // 10**9
    member.size = entry.size if entry.kind == "file" else 0
    yield member.tobuf(encoding="utf-8")
    if member.size:
        yield from content
        yield bytes(-member.size % tarfile.BLOCKSIZE)
