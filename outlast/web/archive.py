"""Files of a snapshot as a `.tar.gz`, made while it is sent. Blocking."""

import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping

from outlast.storage.snapshots import Entry

_TYPES = {"file": tarfile.REGTYPE, "dir": tarfile.DIRTYPE, "symlink": tarfile.SYMTYPE}
_GZIP_WBITS = 31


def archive(entries: Mapping[str, Entry], read: Callable[[str], Iterable[bytes]]) -> Iterator[bytes]:
    compressor = zlib.compressobj(level=3, wbits=_GZIP_WBITS)
    yield from filter(None, map(compressor.compress, _tar(entries, read)))
    yield compressor.flush()


def _tar(entries: Mapping[str, Entry], read: Callable[[str], Iterable[bytes]]) -> Iterator[bytes]:
    # `TarFile` wants to pull from a file and push into another; a response needs to pull from us.
    for path, entry in entries.items():
        if not path or entry.kind not in _TYPES:
            continue
        member = tarfile.TarInfo(path)
        member.type, member.linkname = _TYPES[entry.kind], entry.target
        member.mode, member.mtime = entry.mode & 0o777, entry.mtime_ns // 10**9
        member.size = entry.size if entry.kind == "file" else 0
        yield member.tobuf(encoding="utf-8")
        if member.size:
            yield from read(path)
            yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
