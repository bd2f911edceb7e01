"""The difference between two trees, as patches that `git apply` takes.

Git makes the patches. It is given the files under numbers, since it refuses some of a workspace's paths,
and the real names are put into the headers afterwards.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from outlast.storage.snapshots.changes import CHUNK_BYTES
from outlast.storage.snapshots.contracts import FileDiff, TreeEntry
from outlast.storage.snapshots.scratch import GitFile, git_mode, scratch_repository
from outlast.storage.snapshots.tree import Tree

MAX_FILE_BYTES = CHUNK_BYTES
MAX_TOTAL_BYTES = 64 * 2**20
"""Once the patches come to this, the rest have only headers."""
BATCH_BYTES = 32 * 2**20
"""How much content one run of git is given."""

_DIFF = "-c core.compression=1 diff-tree --patch --binary --full-index --no-renames before after --"
_SECTION = re.compile(r"\n(?=diff --git )")
_NUMBERED = re.compile(r"([ab]/)(\d+)\.(?:text|binary)")
_STAND_INS = [b"old", b"new"]
"""The contents that git is given for a patch of which only the headers are kept."""


class _Pair(NamedTuple):
    """One path's two versions."""

    path: str
    old: GitFile | None
    new: GitFile | None
    binary: bool
    truncated: bool


def diff_trees(
    before: Tree, after: Tree, skip: Callable[[str], bool] | None, for_reading: bool = False
) -> Iterator[FileDiff]:
    """The patch of each changed file.

    Patches `for_reading` cannot be applied: they show text of any encoding, and only name binary files.
    """
    paths = iter(sorted(path for path in after.stack.differences(before.stack) if not (skip and skip(path))))
    room = MAX_TOTAL_BYTES
    while batch := _next_batch(before, after, paths, room <= 0, for_reading):
        for pair, patch in zip(batch, _patches(batch), strict=True):
            truncated = pair.truncated or (room <= 0 and "\nindex " in patch)
            patch = _headers_of(patch, pair.path) if truncated else patch
            room -= len(patch)
            yield FileDiff(
                path=os.fsencode(pair.path).decode(errors="backslashreplace"),
                change="modified" if pair.old and pair.new else "added" if pair.new else "removed",
                binary=pair.binary or truncated,
                patch=patch,
                truncated=truncated,
            )


def file_at(tree: Tree, path: str) -> TreeEntry | None:
    """A file or a symlink, the kinds that git knows."""
    entry = tree.get(path)
    return entry if entry and entry.kind in ("file", "symlink") else None


def _next_batch(
    before: Tree, after: Tree, paths: Iterator[str], headers_only: bool, for_reading: bool
) -> list[_Pair]:
    batch: list[_Pair] = []
    size = 0
    for path in paths:
        old, new = file_at(before, path), file_at(after, path)
        truncated = False
        if old and new and after.same_content(old, new):
            if git_mode(old) == git_mode(new):
                continue
            contents = [b"", b""]
        elif not (old or new):
            continue
        elif truncated := headers_only or any(entry.size > MAX_FILE_BYTES for entry in (old, new) if entry):
            contents = _STAND_INS
        else:
            contents = [_content(entry, after) if entry else b"" for entry in (old, new)]
            if truncated := for_reading and any(b"\0" in content for content in contents):
                contents = _STAND_INS
        binary = not for_reading and any(map(_is_binary, contents))
        name = f"{len(batch)}.{'binary' if binary else 'text'}"
        old_file, new_file = (
            GitFile(name, git_mode(entry), content) if entry else None
            for entry, content in zip((old, new), contents, strict=True)
        )
        batch.append(_Pair(path, old_file, new_file, binary, truncated))
        if (size := size + sum(map(len, contents))) >= BATCH_BYTES:
            break
    return batch


def _patches(batch: list[_Pair]) -> list[str]:
    with scratch_repository() as git:
        git.commit(
            {
                "before": (pair.old for pair in batch if pair.old),
                "after": (pair.new for pair in batch if pair.new),
            }
        )
        output = b"".join(
            git.run("-c", f"diff.default.binary={binary}", *_DIFF.split(), "*.binary" if binary else "*.text")
            for binary in {pair.binary for pair in batch}
        ).decode(errors="replace")
    # A file that became a symlink has two sections: a removal and an addition.
    sections: defaultdict[int, list[str]] = defaultdict(list)
    for section in _SECTION.split(output.removesuffix("\n")):
        number = int(next(_NUMBERED.finditer(section))[2])
        sections[number].append(_named(section + "\n", batch[number].path))
    return ["".join(sections[number]) for number in range(len(batch))]


def _named(section: str, path: str) -> str:
    """The section with the file's path in place of its number."""
    header, separator, hunks = section.partition("\n@@")
    if " " in path:  # Add a tab after the name, as git does, so that `patch` can tell where the name ends.
        header = re.sub(r"(?m)^(--- a|\+\+\+ b)/.+", "\\g<0>\t", header)
    return _NUMBERED.sub(lambda found: _quoted(found[1] + path), header) + separator + hunks


def _headers_of(patch: str, path: str) -> str:
    header = patch.partition("\nindex ")[0]
    old = "/dev/null" if "\nnew file mode " in header else _quoted(f"a/{path}")
    new = "/dev/null" if "\ndeleted file mode " in header else _quoted(f"b/{path}")
    return f"{header}\nBinary files {old} and {new} differ\n"


def _content(entry: TreeEntry, tree: Tree) -> bytes:
    return os.fsencode(entry.target) if entry.kind == "symlink" else tree.content(entry)


def _is_binary(data: bytes) -> bool:
    """Whether the data cannot appear in a patch as text."""
    return b"\0" in data or data.decode(errors="ignore").encode() != data


def _quoted(name: str) -> str:
    """Quote a name as git does, but leave printable characters of any language as they are."""
    escaped = "".join(
        char if char.isprintable() and char not in '"\\' else "".join(f"\\{n:03o}" for n in os.fsencode(char))
        for char in name
    )
    return name if escaped == name else f'"{escaped}"'
