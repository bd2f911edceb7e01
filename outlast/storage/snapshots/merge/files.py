"""Merges files with git, for both snapshots and directories on disk.

Git is given only the paths that changed, so a merge costs the change and not the tree.
"""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice
from typing import NamedTuple

from outlast.storage.snapshots.contracts import Conflict
from outlast.storage.snapshots.draft import MAX_NAME_BYTES, parent_of
from outlast.storage.snapshots.merge.versions import MAX_TEXT_BYTES, Version, blob_id, same, split_batch
from outlast.storage.snapshots.scratch import FILE, GitFile, ScratchRepository, scratch_repository, unescaped

MAX_LABEL = 80
_OURS, _THEIRS = "2", "3"
"""Git's numbers for the sides of a path that has a conflict."""


class Sides(NamedTuple):
    """One path in each of the three trees."""

    base: Version | None
    ours: Version | None
    theirs: Version | None


class MergedFiles(NamedTuple):
    files: dict[str, Version | None]
    """What to write over our files. None removes one."""
    conflicts: list[Conflict]


def merge_files(
    changes: Mapping[str, Sides],
    labels: tuple[str, str],
    *,
    ours: Callable[[str], Version | None] = lambda _: None,
    base_files: Callable[[str], Iterable[str]] = lambda _: (),
) -> MergedFiles:
    """`changes` has the paths that they changed, and those that we added or removed.

    `labels` name our side and theirs. `ours` looks up any file of ours, and `base_files` lists the files that
    the base has below a directory.
    """
    files: dict[str, Version | None] = {}
    contested = {}
    for path, sides in changes.items():
        # A path that is in all three trees has not moved, so an edit by only one side needs no merge.
        if all(sides) and (same(sides.base, sides.theirs) or same(sides.ours, sides.theirs)):
            continue
        if all(sides) and same(sides.base, sides.ours):
            files[path] = sides.theirs
        elif any(sides):
            contested[path] = sides
    if all(same(sides.base, sides.ours) for sides in contested.values()):
        return MergedFiles(files | {path: sides.theirs for path, sides in contested.items()}, [])
    if all(same(sides.base, sides.theirs) for sides in contested.values()):
        return MergedFiles(files, [])
    with scratch_repository() as git:
        merged = _GitMerge(git, contested, labels, ours).run(base_files)
    return MergedFiles(files | merged.files, merged.conflicts)


def find_moves(removed: Mapping[str, Version], added: Mapping[str, Version]) -> dict[str, str]:
    """The new path of each removed file that git takes to have moved."""
    if not (removed and added):
        return {}
    with scratch_repository() as git:
        git.commit(
            {
                name: (GitFile(path, version.mode, version.blob()) for path, version in side.items())
                for name, side in (("before", removed), ("after", added))
            }
        )
        options = ("-r", "-z", "-M", "-l0", "--no-rename-empty", "--diff-filter=R", "--name-status")
        rows = [*map(unescaped, _fields(git.run("diff-tree", *options, "before", "after")))]
    return dict(zip(rows[1::3], rows[2::3], strict=True))


def plain_label(label: str) -> str:
    """The label as it can stand in the name of a file or a branch."""
    plain = re.sub(r"[^A-Za-z0-9_]+", "-", label).strip("-") or "theirs"
    if re.fullmatch("base|ours|head|config|objects|refs|files|[0-9a-f]{40}", plain, re.IGNORECASE):
        plain = f"task-{plain}"  # Git would take the name for something else.
    if len(plain) <= MAX_LABEL:
        return plain
    return f"{plain[: MAX_LABEL - 9]}-{hashlib.sha256(plain.encode()).hexdigest()[:8]}"


def name_beside(path: str, label: str, is_taken: Callable[[str], object]) -> str:
    """A free name for another version of the path."""
    directory, slash, name = path.rpartition("/")
    stem = os.fsdecode(os.fsencode(name.removesuffix(f"~{label}"))[: MAX_NAME_BYTES - MAX_LABEL - 16])
    first = f"{directory}{slash}{stem}~{label}"
    names = (f"{first}-{number}" if number > 1 else first for number in count(1))
    return next(name for name in names if not is_taken(name))


class _GitMerge:
    def __init__(
        self,
        git: ScratchRepository,
        changes: Mapping[str, Sides],
        labels: tuple[str, str],
        ours: Callable[[str], Version | None],
    ) -> None:
        self._git, self._changes, self._labels, self._ours = git, changes, labels, ours
        self._removed = [path for path, sides in changes.items() if sides.base and not all(sides)]
        self._known: dict[str, Version] = {}
        """The versions that git was given, by the id of their blob."""
        self._files: dict[str, Version | None] = {}

    def run(self, base_files: Callable[[str], Iterable[str]]) -> MergedFiles:
        anchors = self._anchors(base_files)
        names = enumerate(("base", *self._labels))
        self._git.commit({name: self._tree(side, anchors) for side, name in names})
        self._write_attributes()
        output = self._git.run("merge-tree", "--write-tree", "-z", *self._labels, exit_codes=(0, 1))
        fields = iter(_fields(output))
        self._read_files(tree=next(fields))
        stages: defaultdict[str, dict[str, tuple[str, str]]] = defaultdict(dict)
        while row := next(fields, ""):
            details, _, path = row.partition("\t")
            mode, blob, stage = details.split()
            stages[unescaped(path)][stage] = mode, blob
        conflicts = self._read_conflicts(fields, stages)
        return MergedFiles(self._files, conflicts + self._spare_unchanged_files())

    def _anchors(self, base_files: Callable[[str], Iterable[str]]) -> set[str]:
        """An unchanged file for each directory that lost files, or git would think the directory moved."""
        found = (
            next((path for path in base_files(directory) if path not in self._changes), None)
            for directory in _directories_of(self._removed) - {""}
        )
        return set(filter(None, found))

    def _tree(self, side: int, anchors: Iterable[str]) -> Iterator[GitFile]:
        yield from (GitFile(path, FILE, b"") for path in anchors)
        for path, sides in self._changes.items():
            if version := sides[side]:
                # If nothing was removed then nothing has moved, so git does not need a new file's content.
                is_needed = self._removed or (sides.ours and sides.theirs)
                content = version.blob() if is_needed else b"\0" + os.fsencode(path)
                self._known[blob_id(content)] = version
                yield GitFile(path, version.mode, content)

    def _write_attributes(self) -> None:
        """Use our `.gitattributes`, as `git merge` does. Only git's built-in drivers are set up here."""
        for directory in _directories_of(self._changes):
            path = f"{directory}/.gitattributes".lstrip("/")
            if (version := self._ours(path)) and (text := version.text()):
                with suppress(OSError):  # The path may be too long for this disk.
                    (self._git.work_tree / directory).mkdir(parents=True, exist_ok=True)
                    (self._git.work_tree / path).write_bytes(text)

    def _read_files(self, tree: str) -> None:
        rows = _fields(self._git.run("diff-tree", "-r", "-z", self._labels[0], tree))
        results = {
            unescaped(path): row.split()[1::2] for row, path in zip(rows[::2], rows[1::2], strict=True)
        }
        if new := {blob for mode, blob in results.values() if int(mode) and blob not in self._known}:
            batch = self._git.run("cat-file", "--batch", input="\n".join(new).encode())
            self._known |= {blob: Version.of(content) for blob, content in split_batch(batch).items()}
        for path, (mode, blob) in results.items():
            self._files[path] = replace(self._known[blob], mode=mode) if int(mode) else None

    def _read_conflicts(
        self, fields: Iterator[str], stages: Mapping[str, Mapping[str, tuple[str, str]]]
    ) -> list[Conflict]:
        """Parse git's messages. Each has a count of paths, those paths, a type and a sentence."""
        conflicts: dict[str, Conflict] = {}
        for number in fields:
            paths = [*map(unescaped, islice(fields, int(number)))]
            kind, message = next(fields), next(fields)
            if not kind.startswith("CONFLICT") or paths[0] in conflicts:
                continue
            if kind in ("CONFLICT (contents)", "CONFLICT (binary)") and _THEIRS in stages.get(paths[0], ()):
                conflicts[paths[0]] = self._content_conflict(paths[0], stages[paths[0]])
            else:
                reason = re.sub(r"^CONFLICT \(.*?\): |\s+Version .* left in tree\.$", "", message.strip())
                conflicts[paths[0]] = Conflict(paths[0], reason.removesuffix("."))
        return [*conflicts.values()]

    def _content_conflict(self, path: str, stages: Mapping[str, tuple[str, str]]) -> Conflict:
        cause = f"Both sides {'changed' if len(stages) == 3 else 'added'} it"
        result = self._files.get(path, self._changes.get(path, Sides(None, None, None)).ours)
        ours = self._known.get(stages[_OURS][1]) if _OURS in stages else None
        mode, blob = stages[_THEIRS]
        if not (result and ours and blob in self._known and result.id == ours.id):
            return Conflict(path, f"{cause}, and the changes overlap")
        # Git keeps their version only in its index. A snapshot or a directory has none, so write it beside
        # ours.
        beside = name_beside(path, self._labels[1], self._is_taken)
        self._files[beside] = theirs = replace(self._known[blob], mode=mode)
        why = (
            "is too large to merge"
            if max(ours.size, theirs.size) > MAX_TEXT_BYTES
            else "has no lines to merge"
        )
        return Conflict(path, f"{cause}, and it {why}", beside)

    def _spare_unchanged_files(self) -> list[Conflict]:
        """Rename any file that git moved onto one of our unchanged files, which git was not given."""
        conflicts = []
        for path in [path for path in self._files if path not in self._changes]:
            is_too_long = len(os.fsencode(path.rpartition("/")[2])) > MAX_NAME_BYTES
            if is_too_long or self._ours(path):
                beside = name_beside(path, self._labels[1], self._is_taken)
                self._files[beside] = self._files.pop(path)
                conflicts.append(Conflict(path, "A file that had to move cannot have this name", beside))
        return conflicts

    def _is_taken(self, path: str) -> bool:
        return bool(self._files.get(path) or self._ours(path))


def _directories_of(paths: Iterable[str]) -> set[str]:
    found = {""}
    for path in paths:
        while (path := parent_of(path)) not in found:
            found.add(path)
    return found


def _fields(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]
