"""Keeps what people have pushed when a task drops it, as `git reset --hard origin/main` does.

Dropped work is told from edited work as `apply` does it.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from outlast.client.apply.dropped import Edit, Elsewhere, FileWork, base_without_dropped, lines_in
from outlast.storage.snapshots.merge.files import Sides, merge_files
from outlast.storage.snapshots.merge.versions import Version, same
from outlast.storage.snapshots.tree import Tree


class PeoplesWork(NamedTuple):
    """What becomes of people's work in one push. Paths are those of the workspace."""

    kept: dict[str, Version | None]
    """The files to push in place of the task's, which lack that work."""
    edited: list[str]
    """The files in which the push changes that work."""


def edits_in(path: str, pushes: Iterable[tuple[Tree, Tree]]) -> list[Edit]:
    """`pushes` has the branch's files before and after each time that people changed them."""
    edits = (Edit(Version.at(before, path), Version.at(after, path)) for before, after in pushes)
    return [edit for edit in edits if not same(edit.before, edit.after)]


def peoples_work(
    paths: Iterable[str], pushes: Sequence[tuple[Tree, Tree]], start: Tree, branch: Tree, task: Tree
) -> PeoplesWork:
    """`paths` are those in which the task's files differ from the branch's."""
    changes = {path: Sides(*(Version.at(tree, path) for tree in (branch, branch, task))) for path in paths}
    edits = {path: found for path in changes if (found := edits_in(path, pushes))}
    # A file that people removed is back because their work was dropped, and not because something moved.
    others = {path: sides for path, sides in changes.items() if sides.base or path not in edits}
    elsewhere = Elsewhere(others, lambda path: Version.at(start, path))
    work = PeoplesWork({}, [])
    for path, by_people in edits.items():
        sides = changes[path]
        new = _with_dropped(sides, by_people, Version.at(start, path), elsewhere)
        if not same(new, sides.theirs):
            work.kept[path] = new
        if any(_is_changed(edit, sides.ours, new) for edit in by_people):
            work.edited.append(path)
    return work


def _with_dropped(
    sides: Sides, edits: list[Edit], at_start: Version | None, elsewhere: Elsewhere
) -> Version | None:
    """The task's file with the work that it dropped. Lines that the task wrote over stay the task's."""
    _, pushed, own = sides
    if own and same(own, at_start):  # A reset also drops the bot's earlier rounds, on which people built.
        edits = [Edit(at_start, pushed)]
    # In a file with no lines, only an exact revert can be told from an edit.
    is_binary = bool(pushed and pushed.text() is None)
    base = base_without_dropped(sides, FileWork(edits, at_start, is_binary, has_stash=False), elsewhere)
    files, conflicts = merge_files({"file": sides._replace(base=base)}, ("person", "task"))
    return own if conflicts else files.get("file", pushed)


def _is_changed(edit: Edit, old: Version | None, new: Version | None) -> bool:
    """Whether going from `old` to `new` takes out a line that the edit wrote, or puts back one it removed."""
    written, removed = _difference(edit.before, edit.after)
    if not (written or removed):  # The edit changed a binary file, a mode, spaces or the order of lines.
        return not same(old, new)
    added, lost = _difference(old, new)
    return bool(written & lost or removed & added)


def _difference(old: Version | None, new: Version | None) -> tuple[set[bytes], set[bytes]]:
    """The lines that were added, and those that were removed."""
    before, after = lines_in(old), lines_in(new)
    return set(after - before), set(before - after)
