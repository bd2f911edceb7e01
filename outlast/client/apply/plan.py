"""Plans the merge of a task's files into the person's directories. It writes nothing there."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from outlast.client.apply import hazards
from outlast.client.apply.checkouts import Checkouts, PersonsCheckout
from outlast.client.apply.course import Course
from outlast.client.apply.disk import Disk
from outlast.client.apply.edits import FileEdit
from outlast.client.apply.ledger import LABELS, Brought, Ledger, SyncPoint
from outlast.client.apply.results import ApplyConflict
from outlast.client.apply.targets import owner
from outlast.client.apply.work import PersonsWork
from outlast.manifests.paths import parents, within
from outlast.storage.snapshots.draft import parent_of
from outlast.storage.snapshots.merge.files import Sides, find_moves, merge_files
from outlast.storage.snapshots.merge.versions import Version, same

MAX_MOVE_CANDIDATES = 500
"""If there are more ignored files than this, only those with a removed file's size or name are read."""
MAX_APPLIES_REMEMBERED = 20


class Plan:
    """The plan of one apply.

    The person's files are "ours", the task's "theirs", and paths are the workspace's.
    """

    def __init__(self, ledger: Ledger, disk: Disk, courses: Sequence[Course], *, force: bool) -> None:
        self._ledger, self._disk, self._checkouts = ledger, disk, Checkouts(disk.roots)
        self._courses = {course.target: course for course in courses}
        self._targets = [*self._courses]
        self._course = cache(self._course_of)
        self.place = cache(self._place)
        self._changes = {
            path: Sides(base, self._ours(path), theirs)
            for course in courses
            for path, (base, theirs) in course.changes.items()
            if self._course(path) is course
        }
        self.conflicts = {path: why for course in courses for path, why in course.conflicts.items()}
        self.withheld: dict[str, str] = {}
        """The task's changes that are not applied, each with the reason."""
        self.kept: dict[str, Version | None] = {}
        """Where the person's work stays although the task dropped it, each with the version that had it."""

        # The order matters. A move can only be seen as half applied once the withheld files are known.
        self._undo_filters()
        work = [] if force else [*map(self._persons_work, courses)]
        if not force:
            self._keep_dropped(work)
            self._refuse_placeholders()
        self._withhold_programs()
        self._refuse_obstacles()
        self._withhold_half_moves()
        self.marked = [p for p, (old, _, new) in self._changes.items() if hazards.has_new_markers(old, new)]
        """The files in which the task left conflict markers."""
        self._files = self._merge()
        self.overwritten = [path for each in work for path in each.overwritten(self._files, self._ours)]
        """The files in which the task's edits replace uncommitted lines of the person's."""
        self.edits = [FileEdit(self.place(path), new) for path, new in sorted(self._files.items())]

    def points(self) -> dict[str, tuple[SyncPoint, SyncPoint]]:
        """Each sync point as it is, and as it will be when the edits are made."""
        return {
            target.key: (course.point, self._next_point(course)) for target, course in self._courses.items()
        }

    def _undo_filters(self) -> None:
        names: defaultdict[PersonsCheckout, dict[str, str]] = defaultdict(dict)
        for path in self._changes:
            if checkout := self._checkout(path):
                names[checkout][checkout.name(self.place(path))] = path
        for checkout, paths in names.items():
            for name, kind in checkout.filters(paths).items():
                base, ours, theirs = self._changes[path := paths[name]]
                clear = theirs and checkout.unfiltered(name, kind, base, theirs)
                if theirs and not clear:
                    self._withhold(path, hazards.stored_form(kind))
                else:
                    self._changes[path] = Sides(base, ours, clear)

    def _persons_work(self, course: Course) -> PersonsWork:
        changes = {path: sides for path, sides in self._changes.items() if self._course(path) is course}
        gone = {path: base for path, (base, ours, _) in changes.items() if base and not ours}
        came = {p: ours for p, (_, ours, _) in (self._came_or_went(course) if gone else ()) if ours}
        moves = find_moves(gone, came)
        # The merge carries the task's change into a file that the person has moved, so its work is at stake.
        changes |= {old: changes[old]._replace(ours=came[new]) for old, new in moves.items()}
        return PersonsWork(self._ledger, course, self._checkouts, changes, moves)

    def _keep_dropped(self, work: Iterable[PersonsWork]) -> None:
        for path, name, base in [found for each in work for found in each.dropped(self._changes)]:
            self.kept[name] = self._changes[path].base
            self._changes[path] = self._changes[path]._replace(base=base)

    def _refuse_placeholders(self) -> None:
        for path, (base, _, theirs) in list(self._changes.items()):
            if names := hazards.new_secrets(base, theirs):
                why = f"It has a placeholder for the secret {', '.join(names)}, which only --force writes"
                self._withhold(path, why, is_conflict=True)

    def _withhold_programs(self) -> None:
        """Nothing is brought that would make the person's git run a program later."""
        is_repository = cache(lambda directory: hazards.is_repository(directory, self._will_have))
        for path, (base, _, theirs) in list(self._changes.items()):
            course, checkout = self._course(path), self._checkout(path)
            if not (theirs and course):
                continue
            inner = [directory for directory in parents(path) if course.target.holds(directory)]
            directories = [*inner, parent_of(path)] if path.endswith("HEAD") else inner
            if any(map(is_repository, directories)):
                self._withhold(path, hazards.IN_REPOSITORY)
            elif checkout and (drivers := checkout.new_drivers(path, base, theirs)):
                self._withhold(path, hazards.runs_programs(drivers))

    def _will_have(self, path: str) -> bool:
        course = self._course(path)
        return bool(course and (self._ledger.tree(course.end).get(path) or self._disk.stat(self.place(path))))

    def _refuse_obstacles(self) -> None:
        changes = self._changes
        removed = {
            self.place(p) for p, (base, ours, theirs) in changes.items() if not theirs and same(base, ours)
        }
        for path, (base, _, theirs) in list(changes.items()):
            if theirs and not same(base, theirs) and (why := self._disk.obstacle(self.place(path), removed)):
                self._withhold(path, why, is_conflict=True)

    def _withhold_half_moves(self) -> None:
        removed = {
            path: base for path, (base, ours, theirs) in self._changes.items() if base and ours and not theirs
        }
        left_behind = {
            path: version
            for course in (self._courses.values() if removed else ())
            for path, version in course.all_new_files()
            if path not in self._changes
        }
        if len(left_behind) > MAX_MOVE_CANDIDATES:
            hints = {hint for path, old in removed.items() for hint in (old.size, path.rpartition("/")[2])}
            left_behind = {
                p: new for p, new in left_behind.items() if hints & {new.size, p.rpartition("/")[2]}
            }
        if halves := find_moves(removed, left_behind):
            added = {path: new for path, (old, _, new) in self._changes.items() if new and not old}
            whole = find_moves(removed, added)
            for old in halves.keys() - whole.keys():
                self._withhold(old, f"The task moved it to {halves[old]}, which is not applied")

    def _withhold(self, path: str, why: str, *, is_conflict: bool = False) -> None:
        del self._changes[path]
        (self.conflicts if is_conflict else self.withheld)[path] = why

    def _merge(self) -> dict[str, Version | None]:
        changes = {path: self._with_our_line_endings(path) for path in self._changes}
        for course in filter(self._may_have_moves, self._courses.values()):
            changes = dict(self._came_or_went(course)) | changes
        listings = [self._ledger.files_of(course.base) for course in self._courses.values()]
        merged = merge_files(
            changes,
            LABELS,
            ours=self._ours,
            base_files=lambda at: (p for files in listings for p in files(at)),
        )
        for path, why, beside in merged.conflicts:
            if path in self.kept:
                why = "The task replaced work that you have not committed, which only --force discards"
            self.conflicts[path] = why + (f"; with --markers the task's is at {beside}" if beside else "")
        self.kept = {path: had for path, had in self.kept.items() if path not in self.conflicts}

        if strays := [path for path in merged.files if not self._course(path)]:
            raise ApplyConflict(
                {self.place(path): "It would have to move out of your directory" for path in strays}
            )
        files = {path: new for path, new in merged.files.items() if not same(new, self._ours(path))}
        removed = {self.place(path) for path, new in files.items() if not new}
        obstacles = {
            self.place(p): self._disk.obstacle(self.place(p), removed) for p, new in files.items() if new
        }
        if blocked := {local: why for local, why in obstacles.items() if why}:
            raise ApplyConflict(blocked)
        return files

    def _with_our_line_endings(self, path: str) -> Sides:
        """Under `core.autocrlf` or `eol`, git converts line endings, so they must not make a conflict."""
        base, ours, theirs = sides = self._changes[path]
        if not (base and ours) or same(base, ours) or not (ending := _line_ending(ours)):
            return sides
        if _line_ending(base) in (None, ending):
            is_unlike = theirs and ending == b"\r\n" != _line_ending(theirs)
            if not (is_unlike and (stored := self._committed(path)) and _line_ending(stored) == b"\n"):
                return sides
        return Sides(_converted(base, ending), ours, _converted(theirs, ending))

    def _may_have_moves(self, course: Course) -> bool:
        """Whether git must be told all that the person added and removed, which takes a full listing."""
        base, end = self._ledger.tree(course.base), self._ledger.tree(course.end)
        stays = cache(lambda directory: any(self._ours(path) for path in base.stack.inside(directory)))
        for path, (old, ours, new) in self._changes.items():
            if self._course(path) is not course:
                continue
            above = [at for at in parents(path) if course.target.holds(at) and base.is_directory(at)]
            if (old and not ours) or (new and not old and above and not stays(above[-1])):
                return True
            if not new and above and not any(map(self._is_staying_file, end.stack.inside(above[-1]))):
                return True
        return False

    def _is_staying_file(self, path: str) -> bool:
        course = self._course(path)
        return bool(course and Version.at(self._ledger.tree(course.end), path) and not course.ignored(path))

    def _came_or_went(self, course: Course) -> Iterable[tuple[str, Sides]]:
        base = self._ledger.tree(course.base)
        had = {
            p
            for p, entry in base.stack.flatten().items()
            if entry.kind != "dir" and within(p, course.target.at)
        }
        for path in had ^ self._disk.attachable(course.target).keys():
            if self._course(path) is course and not (path in had and course.ignored(path)):
                old, ours = Version.at(base, path), self._ours(path)
                if bool(old) != bool(ours):
                    yield path, Sides(old, ours, old)

    def _next_point(self, course: Course) -> SyncPoint:
        files = {path: sides.theirs for path, sides in self._changes.items() if self._course(path) is course}
        without = {}
        for path in (path for path in self._files if self._course(path) is course):
            checkout, old, new = self._checkout(path), self._ours(path), self._files[path]
            ids = {old.id if old else None}
            if checkout:
                ids.add(checkout.committed_id(checkout.name(self.place(path))))
            if ids := ids - {new.id if new else None}:
                without[path] = [*ids]
        brought = course.brought + ([Brought(before=course.base, without=without)] if without else [])
        had = {path: version for path, version in self.kept.items() if self._course(path) is course}
        kept = dict.fromkeys(had, self._ledger.written(course.base, had)) | course.kept
        update = {"files": course.advanced(files), "brought": brought[-MAX_APPLIES_REMEMBERED:], "kept": kept}
        return course.point.model_copy(update={**update, "step": course.step, "on_branch": None})

    def _course_of(self, path: str) -> Course | None:
        target = owner(self._targets, path)
        return self._courses[target] if target else None

    def _place(self, path: str) -> Path:
        course = self._course(path)
        return course.target.place(path) if course else Path(path)

    def _ours(self, path: str) -> Version | None:
        return self._disk.version(self.place(path)) if self._course(path) else None

    def _checkout(self, path: str) -> PersonsCheckout | None:
        return self._checkouts.around(self.place(path).parent)

    def _committed(self, path: str) -> Version | None:
        checkout = self._checkout(path)
        return checkout.committed(checkout.name(self.place(path))) if checkout else None


def _converted(version: Version | None, ending: bytes) -> Version | None:
    if not (version and (text := version.text())):
        return version
    return Version.of(text.replace(b"\r\n", b"\n").replace(b"\n", ending), version.mode)


def _line_ending(version: Version) -> bytes | None:
    """The version's line ending. None if it has no lines, or both kinds of ending."""
    text = version.text() or b""
    lines, crlf = text.count(b"\n"), text.count(b"\r\n")
    return None if not lines else b"\n" if not crlf else b"\r\n" if crlf == lines else None
