"""Which of a repository's objects are attached: only those that its refs and its index lead to.

The others may hold secrets, such as a stash or a file that was once staged by mistake. Object files are
sent as they are wherever that is safe, so that the next task finds most of them in the store.
"""

import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel

from outlast.core.errors import OutlastError
from outlast.manifests.git.command import GitCommand
from outlast.manifests.git.repository import OBJECT_FILE, OTHER_HEADS
from outlast.manifests.reuse import Notes

NOTED_FROM = 10_000
"""With fewer objects than this, walking a history again takes no time."""
_OTHER_ROOTS = (*OTHER_HEADS, "rebase-*/orig-head", "rebase-*/onto", "rebase-*/autostash")


class _Walked(BaseModel):
    """The result of an earlier walk. It stays valid while the refs reach its tips and its packs exist."""

    tips: list[str] = []
    whole_packs: set[str] = set()
    """The packs in which the tips reach every object."""
    others: set[str] = set()
    """The objects that the tips reach outside those packs."""


def reachable_files(git: GitCommand, git_dir: Path, object_dirs: Sequence[Path]) -> dict[str, Path]:
    """The files of `object_dirs` that `git_dir` needs, by their names within `objects`.

    If a pack also holds other objects, its needed ones are packed again, into `git_dir` itself.
    """
    indexes, tips = {index.stem: index for index in _pack_indexes(object_dirs)}, _tips(git, git_dir)
    notes = Notes(_Walked, (object_dirs, [file.read_bytes() for file in git_dir.glob("shallow")]))
    earlier = notes.read()
    if not (earlier and earlier.whole_packs <= indexes.keys() and _lead_to(git, tips, earlier.tips)):
        earlier = _Walked()
    in_history = earlier.others | _walk(git, tips, without=earlier.tips)
    needed = in_history | _walk(git, [], "--indexed-objects")

    files = {name: file for name, file in _loose(object_dirs) if name.replace("/", "") in needed}
    walked = _Walked.model_construct(tips=tips, whole_packs={*earlier.whole_packs}, others={*in_history})
    for name, index in indexes.items():
        wanted, is_whole = ([], True) if name in earlier.whole_packs else _among(git, index, needed)
        if is_whole:
            parts = (index.with_suffix(suffix) for suffix in (".pack", ".idx", ".rev", ".promisor"))
            files |= {f"pack/{part.name}": part for part in parts if part.is_file()}
        elif wanted:
            _repack(git, git_dir, wanted, is_promisor=index.with_suffix(".promisor").exists())
        if is_whole and in_history.issuperset(wanted):
            walked.whole_packs.add(name)
            walked.others.difference_update(wanted)
    # A partial clone later fetches more objects for the same commits, so a note on it would go stale.
    is_partial = any(index.with_suffix(".promisor").exists() for index in indexes.values())
    if not is_partial and (earlier.tips or len(in_history) >= NOTED_FROM):
        notes.write(walked)
    return files


def _tips(git: GitCommand, git_dir: Path) -> list[str]:
    """The objects that refs, HEAD or an unfinished merge or rebase name, and that the repository has."""
    states = b" ".join(file.read_bytes() for pattern in _OTHER_ROOTS for file in git_dir.glob(pattern))
    named = git.text("rev-parse", "--all").split() + re.findall(r"[0-9a-f]{40,64}", os.fsdecode(states))
    rows = git.text("cat-file", "--batch-check=%(objectname)", input=_lines([*named, "HEAD"]))
    return sorted({row for row in rows.splitlines() if " " not in row})


def _walk(git: GitCommand, tips: Iterable[str], *options: str, without: Iterable[str] = ()) -> set[str]:
    command = ("rev-list", "--objects", "--no-object-names", "--missing=allow-any", *options, "--stdin")
    return set(git.text(*command, input=_lines([*tips, *(f"^{tip}" for tip in without)])).split())


def _lead_to(git: GitCommand, tips: list[str], others: list[str]) -> bool:
    """Whether `tips` reach all of `others`.

    They do not after a branch was deleted or a commit amended, which may have been done to drop a secret.
    """
    try:
        return not _walk(git, others, without=tips)
    except OutlastError:  # One of the others no longer exists.
        return False


def _pack_indexes(object_dirs: Iterable[Path]) -> Iterator[Path]:
    for index in (index for directory in object_dirs for index in sorted(directory.glob("pack/*.idx"))):
        if OBJECT_FILE.fullmatch(f"pack/{index.name}") and index.with_suffix(".pack").is_file():
            yield index


def _loose(object_dirs: Iterable[Path]) -> Iterator[tuple[str, Path]]:
    for folder in (folder for directory in object_dirs for folder in directory.glob("[0-9a-f][0-9a-f]/")):
        yield from ((f"{folder.name}/{name}", folder / name) for name in os.listdir(folder))


def _among(git: GitCommand, index: Path, needed: set[str]) -> tuple[list[str], bool]:
    """A pack's needed objects, in the pack's own order, and whether those are all that it has."""
    with index.open("rb") as stream:
        listing = git.run("show-index", input=stream)
    rows = (line.decode().split() for line in io.BytesIO(listing))
    by_offset = {int(row[0]): row[1] for row in rows if row[1] in needed}
    return [by_offset[offset] for offset in sorted(by_offset)], len(by_offset) == listing.count(b"\n")


def _lines(texts: Iterable[str]) -> bytes:
    return "".join(f"{text}\n" for text in texts).encode()


def _repack(git: GitCommand, git_dir: Path, object_ids: list[str], is_promisor: bool) -> None:
    """Pack the objects. No new deltas are sought, so the same objects always give the same bytes."""
    options, stem = ("--quiet", "--window=0", "--delta-base-offset"), git_dir / "objects/pack/pack"
    name = git.text("pack-objects", *options, stem, input=_lines(object_ids))
    if is_promisor:  # The objects of such a pack may name others that a partial clone lacks.
        Path(f"{stem}-{name}.promisor").touch()
