"""The person's own work that a task was given: what was uncommitted when attached, and what was synced.

This work is part of the merge's base, so git would let the task remove it like any other line.
"""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache, cached_property
from itertools import islice

from outlast.client.apply.checkouts import Checkouts, PersonsCheckout
from outlast.client.apply.course import Course
from outlast.client.apply.dropped import Edit, Elsewhere, FileWork, base_without_dropped, lines_in
from outlast.client.apply.ledger import Ledger
from outlast.manifests.git.checkout import FOLDER_BASE
from outlast.manifests.paths import parents
from outlast.storage.snapshots import Snapshot
from outlast.storage.snapshots.git import Repository, repository_of
from outlast.storage.snapshots.merge.files import Sides, find_moves
from outlast.storage.snapshots.merge.versions import Version, same
from outlast.storage.snapshots.tree import Tree

MAX_MOVE_SOURCES = 100
"""If the person has removed more files than this, only one with the same name can be the source of a move."""


class PersonsWork:
    """The person's work in one directory. Paths are those of the workspace."""

    def __init__(
        self,
        ledger: Ledger,
        course: Course,
        checkouts: Checkouts,
        changes: Mapping[str, Sides],
        moves: Mapping[str, str],
    ) -> None:
        """`moves` has the new path of each file that the person has moved since the sync point."""
        self._moves = moves
        self._ledger, self._course, self._checkouts = ledger, course, checkouts
        self._changes, self._start = changes, ledger.tree(ledger.start)
        self._repository_at = cache(repository_of)
        self._removed = cache(self._removed_between)
        self._files = {path: work for path in changes if (work := self._work_in(path))}

    def dropped(self, all_changes: Mapping[str, Sides]) -> Iterator[tuple[str, str, Version | None]]:
        """Each file with dropped work: its path, the task's name for it, and a base without that work."""
        # A file that the person removed is back because their work was dropped, and not because one moved.
        back = {path for path, work in self._files.items() if not work.edits[-1].after}
        others = {path: sides for path, sides in all_changes.items() if path not in back}
        moves = find_moves(
            {p: old for p, (old, _, new) in self._changes.items() if old and not new and p in self._files},
            {p: new for p, (old, _, new) in self._changes.items() if new and not old and p not in back},
        )
        elsewhere = Elsewhere(others, self._committed)
        for path, work in self._files.items():
            name = moves.get(path, path)
            sides = self._changes[path]._replace(theirs=self._changes[name].theirs)
            if not same(base := base_without_dropped(sides, work, elsewhere), sides.base):
                yield path, name, base

    def overwritten(
        self, files: Mapping[str, Version | None], ours: Callable[[str], Version | None]
    ) -> Iterator[str]:
        """The paths that would lose an uncommitted line of the person's if `files` were written."""
        edits = (edit for work in self._files.values() for edit in work.edits)
        if not (persons := {line for old, new, _ in edits for line in lines_in(new) - lines_in(old)}):
            return
        lost, added = dict[str, Counter[bytes]](), Counter[bytes]()
        for path, new in files.items():
            now, then = lines_in(ours(path)), lines_in(new)
            added += then - now
            if not persons.isdisjoint(now - then) and self._course.target.holds(path):
                lost[path] = now - (then | lines_in(self._committed(path)))
        yield from (path for path, lines in lost.items() if not persons.isdisjoint(lines - added))

    def _work_in(self, path: str) -> FileWork | None:
        base, ours, theirs = self._changes[path]
        if same(ours, theirs) or same(base, theirs) or not (checkout := self._checkout(path)):
            return None
        is_committed = checkout.is_committed(self._name(checkout, self._moves.get(path, path)))
        edits = list[Edit]()
        for name in filter(None, [self._earlier_names.get(path), path]):
            edits += [] if is_committed else self._attached_edit(name)
            edits += self._synced_edits(name)
        if not edits:
            return None
        has_stash = any("refs/stash" in each.refs for each in self._repositories(self._course.end_tree, path))
        return FileWork(edits, self._committed(path), is_committed, has_stash)

    def _attached_edit(self, path: str) -> Iterator[Edit]:
        """The file's uncommitted change when it was attached, against the commit of that time."""
        attached, checkout = Version.at(self._start, path), self._checkout(path)
        if not checkout or checkout.has(name := self._name(checkout, path), attached):
            return
        if repository := next(self._repositories(self._start, path), None):
            commit = repository.text(FOLDER_BASE) or repository.refs.get("HEAD", "")
            checkout = checkout.at(commit if commit.isalnum() else "HEAD")
        if checkout.has(name, attached):
            return
        if before := checkout.committed(name):
            yield Edit(before, attached)
        else:
            yield Edit(None, attached, _moved_from(name, attached, checkout.missing, checkout.committed))

    def _synced_edits(self, path: str) -> Iterator[Edit]:
        for sent in self._course.point.sent:
            base, files = self._ledger.tree(sent.base), self._ledger.tree(sent.files)
            before, after = Version.at(base, path), Version.at(files, path)
            if before and not same(before, after):
                yield Edit(before, after)
            elif after and not before:
                removed = self._removed(sent.base, sent.files)
                yield Edit(None, after, _moved_from(path, after, removed, removed.get))

    def _removed_between(self, earlier: Snapshot, later: Snapshot) -> dict[str, Version]:
        changes = self._ledger.changes(earlier, later)
        paths = (path for path in changes.work if self._course.target.holds(path))
        return {p: old for p in paths if not changes.after.get(p) and (old := Version.at(changes.before, p))}

    @cached_property
    def _earlier_names(self) -> dict[str, str]:
        """The earlier path of each file that has moved since the person worked on it, by its present path."""
        removed: dict[str, Version] = {}
        for earlier in (self._ledger.start, *(sent.files for sent in self._course.point.sent)):
            removed |= self._removed(earlier, self._course.base)
        added = {
            path: old for path, (old, _, _) in self._changes.items() if old and not self._start.get(path)
        }
        return {new: old for old, new in find_moves(removed, added).items()}

    def _repositories(self, tree: Tree, path: str) -> Iterator[Repository]:
        """The repositories that contain the path, the innermost first."""
        above = sorted(("", *parents(path)), key=len, reverse=True)
        return filter(None, (self._repository_at(tree, at) for at in above))

    def _checkout(self, path: str) -> PersonsCheckout | None:
        target = self._course.target
        return self._checkouts.around(target.place(path).parent) if target.holds(path) else None

    def _name(self, checkout: PersonsCheckout, path: str) -> str:
        return checkout.name(self._course.target.place(path))

    def _committed(self, path: str) -> Version | None:
        checkout = self._checkout(path)
        return checkout.committed(self._name(checkout, path)) if checkout else None


def _moved_from(
    path: str, new: Version | None, removed: Collection[str], read: Callable[[str], Version | None]
) -> Version | None:
    """The removed file that the new one was moved from, if there is one."""
    if len(removed) > MAX_MOVE_SOURCES:
        removed = [each for each in removed if os.path.basename(each) == os.path.basename(path)]
    olds = {each: old for each in islice(removed, MAX_MOVE_SOURCES) if (old := read(each))}
    return next(map(olds.get, find_moves(olds, {path: new})), None) if new else None
