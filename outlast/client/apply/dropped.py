"""Finds the person's uncommitted work that a task has dropped, as `git stash` or `git checkout` does.

Such work is taken out of the merge's base. It is then the person's own change again, and the merge keeps it.
Work that the task edited or moved is not dropped: it lives on. To tell an edit from a replacement takes a
guess. A wrong guess ends in a conflict, or in a file that `PersonsWork.overwritten` names.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cached_property
from typing import NamedTuple

from outlast.storage.snapshots.merge.files import Sides
from outlast.storage.snapshots.merge.versions import Version, same
from outlast.storage.snapshots.scratch import EXECUTABLE, FILE

Lines = list[bytes]
WORD = re.compile(rb"[\w\x80-\xff]+")
MARKER = re.compile(rb"(<{7}|\|{7}|>{7}) .*|={7}")
"""Matches a conflict marker. Such a line may have been synced, but it does not count as the person's work."""


class Edit(NamedTuple):
    """A change of the person's to one file: one that was attached, or one that was synced."""

    before: Version | None
    after: Version | None
    moved_from: Version | None = None
    """If the file is new because the person moved another one here: that other file."""


class FileWork(NamedTuple):
    """The person's work in one file."""

    edits: Sequence[Edit]
    committed: Version | None
    """The file in the person's last commit."""
    is_committed: bool
    """Whether that commit has the file as it is on disk."""
    has_stash: bool
    """Whether the task has left work in a stash."""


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


def base_without_dropped(sides: Sides, work: FileWork, elsewhere: Elsewhere) -> Version | None:
    """The merge's base without the work that the task dropped. It is unchanged if nothing was dropped."""
    base = _without_dropped_content(sides, work, elsewhere)
    before, after, theirs = work.edits[0].before, work.edits[-1].after, sides.theirs
    if base and before and after and theirs:
        is_chmod = {before.mode, after.mode} == {FILE, EXECUTABLE}
        if is_chmod and (base.mode, theirs.mode) == (after.mode, before.mode):
            return replace(base, mode=before.mode)
    return base


def lines_in(version: Version | None) -> Counter[bytes]:
    """The version's lines, except blank ones and conflict markers."""
    return Counter(line for line in _plain(_lines_of(version)) if line and not MARKER.fullmatch(line))


def _without_dropped_content(sides: Sides, work: FileWork, elsewhere: Elsewhere) -> Version | None:
    base, ours, theirs = sides
    before = work.edits[0].before
    is_the_persons = same(base, ours) and same(base, work.edits[-1].after)
    if base and not theirs and elsewhere.has_file(base):
        return base
    if is_the_persons and theirs and same(theirs, before):
        lines = _added_lines(base, theirs)
        return base if _words(lines) and all(map(elsewhere.has_line, lines)) else theirs
    if not (base and ours):
        # A stash brings back a file that the person had removed or moved, and the task may then edit it.
        return before if is_the_persons and work.has_stash else base
    text = base.text()
    if text is not None and _words([text]) and not (theirs and theirs.text() is None):
        return _without_dropped_lines(sides, work, elsewhere)
    # There are no lines to go by, so any change replaces the work. An empty file has none to lose.
    if is_the_persons and not (theirs and (work.is_committed or not base.size)):
        return before if theirs else None
    return base


def _without_dropped_lines(sides: Sides, work: FileWork, elsewhere: Elsewhere) -> Version | None:
    base, ours, theirs = sides
    assert base
    old, new = _lines_of(base), _lines_of(theirs)
    hunks = list(_hunks(_plain(old), _plain(new)))
    persons = [change for edit in work.edits for change in _changed_lines(edit)]
    in_git = lines_in(work.committed)
    uncommitted = Counter[bytes]() if work.is_committed else (lines_in(base) & lines_in(ours)) - in_git
    remaining, original = lines_in(theirs) - in_git, lines_in(work.edits[0].before) & in_git

    dropped, replaced = set(), set()
    for was, block in persons:
        at_stake = [line for line in block if line in uncommitted]
        lost = {line for line in at_stake if line not in remaining and not elsewhere.has_line(line)}
        there = [hunk for hunk in hunks if lost and not lost.isdisjoint(_plain(old[hunk[0]]))]
        removed_lines = [line for removed, _ in there for line in _plain(old[removed])]
        added_lines = [line for _, added in there for line in _plain(new[added])]
        in_their_place = [] if work.has_stash else [line for line in added_lines if line not in original]
        is_reversed = _reverses(was, block, removed_lines, added_lines)
        if is_reversed or _is_mostly_gone(at_stake, lost, in_their_place):
            dropped.update(block)
            replaced.update(was)
    if dropped and not theirs:
        return None

    # An exact revert needs no guess, so it also counts for synced work that the person has committed.
    exact = {(tuple(block), tuple(was)) for was, block in persons if _may_be_dropped(block, work, elsewhere)}
    without = list(old)
    for removed, added in reversed(hunks):
        lines = _plain(old[removed])
        if (tuple(lines), tuple(_plain(new[added]))) in exact and (theirs or work.is_committed):
            without[removed] = new[added]
        elif _words(dropped.intersection(lines) & uncommitted.keys()):
            rest = [line for line in old[removed] if line.strip() not in dropped]
            without[removed] = rest + [line for line in new[added] if line.strip() in replaced]
    if without == old:
        return base
    return Version.of(b"".join(without), base.mode) if without or (theirs and work.edits[0].before) else None


def _may_be_dropped(block: Lines, work: FileWork, elsewhere: Elsewhere) -> bool:
    written = [line for line in block if not MARKER.fullmatch(line)]
    if not _words(written):
        # The task may have written again what the person deleted, because it needs those lines.
        return work.has_stash and written == block
    return not all(map(elsewhere.has_line, written))


def _reverses(was: Lines, block: Lines, removed: Lines, added: Lines) -> bool:
    """Whether the task took out the words that the person wrote, and put back those that they replaced."""
    written, replaced = _words(block) - _words(was), _words(was) - _words(block)
    taken_out, put_in = _words(removed) - _words(added), _words(added) - _words(removed)
    return bool(written and replaced) and written <= taken_out and replaced <= put_in


def _is_mostly_gone(lines: Lines, lost: set[bytes], in_their_place: Lines) -> bool:
    """Whether more than half of the words of the lines are gone, which is more than an edit would take."""
    # A line with one word, such as `start()`, lives on if only that word has changed.
    shapes = {WORD.sub(b"\0", line) for line in in_their_place} - {b"\0"}
    gone = (line for line in lost if _words([line]).total() > 1 or WORD.sub(b"\0", line) not in shapes)
    return 2 * (_words(gone) - _words(in_their_place)).total() > _words(lines).total()


def _lines_of(version: Version | None) -> Lines:
    return ((version and version.text()) or b"").splitlines(keepends=True)


def _added_lines(new: Version | None, *olds: Version | None) -> set[bytes]:
    return set(_plain(_lines_of(new))).difference(*(_plain(_lines_of(old)) for old in olds))


def _changed_lines(edit: Edit) -> Iterator[tuple[Lines, Lines]]:
    """For each hunk of the edit, the lines that it replaced and the lines that it wrote."""
    after = _plain(_lines_of(edit.after))
    # Every line of a moved file is new at its path, and would hide the few that the person wrote.
    for version in (edit.before, *filter(None, [edit.moved_from])):
        before = _plain(_lines_of(version))
        yield from ((before[removed], after[added]) for removed, added in _hunks(before, after))


def _hunks(old: Lines, new: Lines) -> Iterator[tuple[slice, slice]]:
    changes = SequenceMatcher(None, old, new).get_opcodes()
    return ((slice(*bounds[:2]), slice(*bounds[2:])) for kind, *bounds in changes if kind != "equal")


def _plain(lines: Lines) -> Lines:
    """The lines without indentation and endings, so that those do not count as changes."""
    return [line.strip() for line in lines]


def _words(lines: Iterable[bytes]) -> Counter[bytes]:
    return Counter(word for line in lines for word in WORD.findall(line))
