"""Which of a repository's objects are attached: only those that its refs and its index lead to.

The others may hold secrets, such as a stash or a file that was once staged by mistake. Object files are
sent as they are wherever that is safe, so that the next task finds most of them in the store.
"""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from outlast.manifests.git.command import GitCommand
from outlast.manifests.git.repository import OBJECT_FILE, OTHER_HEADS

_OTHER_ROOTS = (*OTHER_HEADS, "rebase-*/orig-head", "rebase-*/onto", "rebase-*/autostash")
_WALK = "rev-list --objects --no-object-names --missing=allow-any --ignore-missing --all --indexed-objects"


def reachable_files(git: GitCommand, git_dir: Path, object_dirs: Iterable[Path]) -> dict[str, Path]:
    """The files of `object_dirs` that `git_dir` needs, by their names within `objects`.

    Of a pack that also holds other objects, the needed ones are packed again, into `git_dir` itself.
    """
    states = (file.read_bytes() for pattern in _OTHER_ROOTS for file in git_dir.glob(pattern))
    roots = b"".join(found + b"\n" for state in states for found in re.findall(rb"[0-9a-f]{40,64}", state))
    needed = set(git.run(*_WALK.split(), "--stdin", input=roots).split())
    files: dict[str, Path] = {}
    for directory in object_dirs:
        for name in _loose(directory):
            if name.replace("/", "").encode() in needed:
                files[name] = directory / name
        for index in sorted(directory.glob("pack/*.idx")):
            if not (OBJECT_FILE.fullmatch(f"pack/{index.name}") and index.with_suffix(".pack").is_file()):
                continue
            packed = _packed(git, index)
            if needed.issuperset(packed):
                parts = (index.with_suffix(suffix) for suffix in (".pack", ".idx", ".rev", ".promisor"))
                files |= {f"pack/{part.name}": part for part in parts if part.is_file()}
            elif wanted := [each for each in packed if each in needed]:
                _repack(git, git_dir, wanted, is_promisor=index.with_suffix(".promisor").exists())
    return files


def _loose(directory: Path) -> Iterator[str]:
    for folder in directory.glob("[0-9a-f][0-9a-f]/"):
        yield from (f"{folder.name}/{name}" for name in os.listdir(folder))


def _packed(git: GitCommand, index: Path) -> list[bytes]:
    """A pack's object ids, in the order in which they lie there."""
    with index.open("rb") as stream:
        rows = git.run("show-index", input=stream).splitlines()
    return [object_id for _, object_id in sorted((int(row[0]), row[1]) for row in map(bytes.split, rows))]


def _repack(git: GitCommand, git_dir: Path, object_ids: list[bytes], is_promisor: bool) -> None:
    """Without a search for new deltas, this is a copy, and the same objects always give the same bytes."""
    options, stem = ("--quiet", "--window=0", "--delta-base-offset"), git_dir / "objects/pack/pack"
    name = git.text("pack-objects", *options, stem, input=b"\n".join([*object_ids, b""]))
    if is_promisor:  # The objects of such a pack may name others that a partial clone lacks.
        Path(f"{stem}-{name}.promisor").touch()
