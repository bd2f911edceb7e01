"""Finds the person's uncommitted work that a task has dropped, as `git stash` or `git checkout` does.

Such work is taken out of the merge's base. It is then the person's own change again, and the merge keeps it.
Work that the task edited or moved is not dropped: it lives on.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from functools import cached_property
from typing import NamedTuple

from outlast.storage.snapshots.merge.files import Sides
from outlast.storage.snapshots.merge.versions import Version, same

Lines = list[bytes]


class Edit(NamedTuple):
    """A change of the person's to one file: one that was attached, or one that was synced."""

    before: Version | None
    after: Version | None


class Elsewhere:
    """What the task has added to any file. Work that is found here has moved."""

    def __init__(self, changes: Mapping[str, Sides], committed: Callable[[str], Version | None]) -> None:
        self._changes, self._committed = changes, committed

    def has_file(self, file: Version) -> bool:
        return (file.size, file.id) in self._files

    def has_line(self, line: bytes) -> bool:
        return line in self._lines

    @cached_property
    def _files(self) -> set[tuple[int, str]]:
        return {(new.size, new.id) for _, _, new in self._changes.values() if new}

    @cached_property
    def _lines(self) -> set[bytes]:
        changes = self._changes.items()
        return set().union(
            *(_added_lines(new, old, self._committed(p)) for p, (old, _, new) in changes if new)
        )


def base_without_dropped(
    sides: Sides, committed: Version | None, edits: Sequence[Edit], elsewhere: Elsewhere, has_stash: bool
) -> Version | None:
    """The base as it is, if nothing was dropped. `has_stash` says that the task has left work in a stash."""
    base, ours, theirs = sides
    is_the_persons = same(base, ours) and same(base, edits[-1].after)
    if base and not theirs and elsewhere.has_file(base):
        return base
    if is_the_persons and theirs and same(theirs, committed):
        lines = _added_lines(base, committed)
        return base if _words(lines) and all(map(elsewhere.has_line, lines)) else theirs
    if not (base and ours):
        return base
    text = base.text()
    if text is None or not _words([text]) or (theirs and theirs.text() is None):
        # An empty file that the task has filled has lost nothing.
        return theirs if is_the_persons and (base.size or not theirs) else base
    return _without_dropped_lines(sides, committed, edits, elsewhere, has_stash)


def _without_dropped_lines(
    sides: Sides, committed: Version | None, edits: Sequence[Edit], elsewhere: Elsewhere, has_stash: bool
) -> Version | None:
    """A run of the person's lines is dropped if most of its words are neither in its place nor elsewhere."""
    base, ours, theirs = sides
    assert base
    old, new = _lines_of(base), _lines_of(theirs)
    hunks = list(_hunks(_plain(old), _plain(new)))
    in_git = Counter(_plain(_lines_of(committed)))
    uncommitted = (Counter(_plain(old)) & Counter(_plain(_lines_of(ours)))) - in_git
    remaining = Counter(_plain(new)) - in_git
    dropped, replaced = set(), set()
    for was, block in (change for edit in edits for change in _changed_lines(edit)):
        at_stake = [line for line in block if line in uncommitted]
        lost = {line for line in at_stake if line not in remaining and not elsewhere.has_line(line)}
        in_their_place = (
            line
            for removed, added in hunks
            if not has_stash and lost.intersection(_plain(old[removed]))
            for line in _plain(new[added])
            if line not in in_git
        )
        if 2 * (_words(lost) - _words(in_their_place)).total() > _words(at_stake).total():
            dropped.update(block)
            replaced.update(was)
    if not dropped or not theirs:
        return None if dropped else base

    for removed, added in reversed(hunks):
        if _words(dropped.intersection(_plain(old[removed])) & uncommitted.keys()):
            rest = [line for line in old[removed] if line.strip() not in dropped]
            old[removed] = rest + [line for line in new[added] if line.strip() in replaced]
    return Version.of(b"".join(old), base.mode) if old or committed else None


def _lines_of(version: Version | None) -> Lines:
    return ((version and version.text()) or b"").splitlines(keepends=True)


def _added_lines(new: Version | None, *olds: Version | None) -> set[bytes]:
    return set(_plain(_lines_of(new))).difference(*(_plain(_lines_of(old)) for old in olds))


def _changed_lines(edit: Edit) -> Iterator[tuple[Lines, Lines]]:
    """Each run of lines that the edit wrote, after the lines that it replaced."""
    before, after = (_plain(_lines_of(version)) for version in edit)
    return ((before[removed], after[added]) for removed, added in _hunks(before, after))


def _hunks(old: Lines, new: Lines) -> Iterator[tuple[slice, slice]]:
    changes = SequenceMatcher(None, old, new).get_opcodes()
    return ((slice(*bounds[:2]), slice(*bounds[2:])) for kind, *bounds in changes if kind != "equal")


def _plain(lines: Lines) -> Lines:
    """A line is the same with another indentation or ending."""
    return [line.strip() for line in lines]


def _words(lines: Iterable[bytes]) -> Counter[bytes]:
    return Counter(word for line in lines for word in re.findall(rb"[\w\x80-\xff]+", line))
