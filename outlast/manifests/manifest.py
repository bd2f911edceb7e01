"""The manifest: entries by path, checked as far as can be without reading a source."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Self

from outlast.core.errors import OutlastError
from outlast.manifests.entries import Dir, Entry, File, Local, Mount
from outlast.manifests.paths import clash, invalid, join, matches, missing, normalize, parents, shown


class Manifest:
    """How a workspace starts. Paths are relative to it, and `.` is the workspace itself."""

    def __init__(self, entries: Mapping[str, Entry] | None = None) -> None:
        self.entries: Mapping[str, Entry] = _place(_flatten("", entries or {}))
        """Every entry by its whole path, each directory before what is in it."""

    @classmethod
    def of_files(
        cls,
        paths: Iterable[str | os.PathLike[str]],
        *,
        mount: bool = False,
        trusted: bool = True,
    ) -> Self:
        """Each path at its own name. With `mount`, directories are mounted; files are always copied."""
        entries: dict[str, Local] = {}
        for path in [paths] if isinstance(paths, str) else paths:
            source = Path(Local(path).path)
            real = os.path.realpath(source)
            name = os.path.basename(real) if source.name in ("", "..") else source.name
            if not name:
                raise invalid("The root directory cannot be attached. Name one below it.")
            entry = Local(source, mount=mount and os.path.isdir(source), trusted=trusted)
            first = entries.setdefault(name, entry)
            if os.path.realpath(first.path) != real:
                raise OutlastError(
                    "manifest_clash",
                    f"{shown(first.path)} and {shown(source)} would both land at {shown(name)}. Rename one.",
                )
        return cls(entries)

    def including(self, paths: Iterable[str | os.PathLike[str]]) -> "Manifest":
        """With these paths, which would be left out, added to the local directories that hold them.

        A path may be relative to the current directory, to the workspace, or to an attached directory.
        """
        entries = dict(self.entries)
        for path in [paths] if isinstance(paths, str) else paths:
            for at, inside in self._holders(os.fspath(path)).items():
                entry = entries[at]
                assert isinstance(entry, Local)
                entries[at] = replace(entry, include=(*entry.include, inside))
        return Manifest({at or ".": entry for at, entry in entries.items()})

    def _holders(self, path: str) -> dict[str, str]:
        """The directory entries that contain the path, and the path relative to each."""
        roots = {
            at: Path(entry.path).resolve()
            for at, entry in self.entries.items()
            if isinstance(entry, Local) and os.path.isdir(entry.path)
        }
        given = Path(os.path.abspath(Local(path).path))
        # Do not resolve the last name, which may be a symlink to elsewhere.
        real = given.parent.resolve() / given.name
        for reading in (
            {at: os.path.relpath(real, root) for at, root in roots.items()},
            {at: os.path.relpath(path, at or ".") for at in roots},
            dict.fromkeys(roots, path),
        ):
            if found := {at: inside for at, inside in reading.items() if matches(roots[at], inside)}:
                return found
        raise missing(f"Cannot include {shown(path)}: no attached directory has it.")

    def without(self, other: "Manifest | None") -> "Manifest":
        """This manifest without the entries that `other` also has."""
        theirs = other.entries if other else {}
        return Manifest({at or ".": entry for at, entry in self.entries.items() if theirs.get(at) != entry})

    def __or__(self, other: "Manifest") -> "Manifest":
        """Both manifests in one."""
        placed = _place([*self.entries.items(), *other.entries.items()])
        return Manifest({path or ".": entry for path, entry in placed.items()})

    def __bool__(self) -> bool:
        return bool(self.entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Manifest) and self.entries == other.entries

    def __hash__(self) -> int:
        return hash(tuple(self.entries))

    def __repr__(self) -> str:
        return f"Manifest({self.entries!r})"


def is_mounted(entry: Entry) -> bool:
    return isinstance(entry, Mount) or (isinstance(entry, Local) and entry.mount)


def _flatten(parent: str, entries: Mapping[str, Entry]) -> Iterator[tuple[str, Entry]]:
    for name, entry in entries.items():
        path = join(parent, normalize(os.fspath(name)))
        if not isinstance(entry, Entry):
            raise invalid(
                f"{shown(path)} holds a {type(entry).__name__}, not an entry such as File or Local.",
            )
        if isinstance(entry, Dir):
            yield path, Dir(description=entry.description)
            yield from _flatten(path, entry.children)
        else:
            yield path, entry


def _place(entries: Iterable[tuple[str, Entry]]) -> dict[str, Entry]:
    placed: dict[str, Entry] = {}
    for path, entry in entries:
        if not path and (isinstance(entry, File) or is_mounted(entry)):
            raise invalid("A file or a mount cannot be the workspace itself. Give it a name.")
        first = placed.get(path, entry)
        if first != entry and not (isinstance(first, Dir) and isinstance(entry, Dir)):
            raise clash(path, "has two entries")
        placed[path] = replace(entry, description=entry.description or first.description)

    for path in placed:
        for parent in parents(path):
            above = placed.get(parent)
            if above and (isinstance(above, File) or is_mounted(above)):
                raise clash(
                    path, f"lies below the {'mount' if is_mounted(above) else 'file'} {shown(parent)}"
                )
    return dict(sorted(placed.items(), key=lambda item: item[0].split("/")))
