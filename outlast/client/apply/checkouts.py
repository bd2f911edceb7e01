"""What the person's own git knows of their files: which are committed, and which pass through a program."""

import os
import re
from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path

from outlast.manifests.git import lfs
from outlast.manifests.git.command import GitCommand, nul_joined
from outlast.storage.snapshots.merge.versions import MAX_TEXT_BYTES, Version

REBASE_STATE = "rebase-merge", "rebase-apply"
_DRIVER = re.compile(r"(filter|diff|merge)\.(.+)\.(clean|smudge|process|command|textconv|driver)")


class PersonsCheckout:
    """One of the person's git checkouts. Here a `name` is a path from the top of its working tree."""

    def __init__(self, top: Path, commit: str = "HEAD") -> None:
        self._commit = commit
        self.at = cache(lambda commit: PersonsCheckout(top, commit))
        """The same checkout, with another commit in place of its last one."""
        self.top, self._git = top, GitCommand(top, {"GIT_LITERAL_PATHSPECS": "1"})
        self.committed = cache(self._committed)
        self.stored_ids = cache(self._stored_ids)

    def name(self, local: Path) -> str:
        return str(local.relative_to(self.top))

    def tracks_files_in(self, directory: Path) -> bool:
        return any(name.startswith(f"{self.name(directory)}/") for name in self._head)

    @cached_property
    def missing(self) -> list[str]:
        """The files of the last commit that are not on disk."""
        return [name for name in self._head if not os.path.lexists(f"{self.top}/{name}")]

    def is_tracked(self, name: str) -> bool:
        return name in self._index

    def is_left_off_disk(self, name: str) -> bool:
        """Whether git expects no file on disk, as outside the folders of a sparse checkout."""
        return self._index.get(name) == "S"

    def is_committed(self, name: str) -> bool:
        """Whether the last commit has the file as it is on disk."""
        return name in self._head and name not in self._modified

    def has(self, name: str, version: Version | None) -> bool:
        """Whether the last commit has this version of the file, or lacks the file too."""
        return self._head.get(name) == (version and (version.mode, version.id))

    def committed_id(self, name: str) -> str | None:
        return self._head[name][1] if name in self._head else None

    def descends_from(self, commit: str) -> bool:
        return self._git.ask("merge-base", "--is-ancestor", commit, self._commit) is not None

    def is_rebasing(self) -> bool:
        git_dir = self._git.ask("rev-parse", "--absolute-git-dir")
        return bool(git_dir) and any(Path(git_dir or "", name).exists() for name in REBASE_STATE)

    def new_drivers(self, path: str, old: Version | None, new: Version) -> list[str]:
        """The person's git drivers that new lines in a `.gitattributes` would use, except Git LFS."""
        if not path.lower().endswith(".gitattributes"):
            return []
        lines = set(new.read().splitlines()) - set(old.read().splitlines() if old else ())
        words = {os.fsdecode(word) for line in lines for word in line.split()}
        return sorted(word for word in words & self._drivers if not word.endswith("=lfs"))

    def has_filters_besides_lfs(self) -> bool:
        return any(driver.startswith("filter=") for driver in self._drivers - {"filter=lfs"})

    def filters(self, names: Iterable[str]) -> dict[str, str]:
        """The filter of each of these files that has one."""
        if not any(driver.startswith("filter=") for driver in self._drivers):
            return {}
        rows = self._git.names("check-attr", "-z", "--stdin", "filter", input=nul_joined(names))
        found = zip(rows[::3], rows[2::3], strict=True)
        return {name: kind for name, kind in found if f"filter={kind}" in self._drivers}

    def unfiltered(self, name: str, kind: str, old: Version | None, new: Version) -> Version | None:
        """The task's version of a filtered file, as a working tree should have it.

        The sandbox lacks the filter, so git there checks out the stored form, such as ciphertext. This
        converts that form back. Returns None if the task has edited the stored form, or if the filter fails.
        """
        if not old or new.size > (lfs.MAX_POINTER_BYTES if kind == "lfs" else MAX_TEXT_BYTES):
            return new
        content = new.read()
        if kind == "lfs" and not content.startswith(lfs.POINTER_START.encode()):
            return new
        blob = self._git.text("hash-object", "--no-filters", "--stdin", input=content)
        if blob in self.stored_ids(name):
            clear = self._git.ask_bytes("cat-file", "--filters", f"--path={name}", blob)
            return None if clear is None else Version.of(clear, new.mode)
        stored, clear = (each.read() if each else b"" for each in (self.committed(name), old))
        return None if kind != "lfs" and _likeness(content, stored) > _likeness(content, clear) else new

    @cached_property
    def _head(self) -> dict[str, tuple[str, str]]:
        """The mode and the blob id of each file in the commit. Empty if there is no commit."""
        rows = (
            row.partition("\t")
            for row in (self._git.ask("ls-tree", "-r", "-z", self._commit) or "").split("\0")
        )
        return {name: (details[:6], details[12:]) for details, _, name in rows if details[7:11] == "blob"}

    @cached_property
    def _index(self) -> dict[str, str]:
        """The letter that `git ls-files -t` gives each tracked file."""
        return {row[2:]: row[:1] for row in (self._git.ask("ls-files", "-t", "-z") or "").split("\0")}

    @cached_property
    def _modified(self) -> set[str]:
        options = ("--porcelain", "-z", "--no-renames", "--untracked-files=no", "--ignore-submodules=all")
        rows = self._git.ask("status", *options)
        return set(self._head) if rows is None else {row[3:] for row in rows.split("\0")}

    @cached_property
    def _drivers(self) -> set[str]:
        """The drivers in the person's git configuration, spelled as in a `.gitattributes`: `filter=lfs`."""
        keys = (self._git.ask("config", "--list", "--name-only", "-z") or "").split("\0")
        return {f"{found[1]}={found[2]}" for found in map(_DRIVER.fullmatch, keys) if found}

    def _committed(self, name: str) -> Version | None:
        if name not in self._head:
            return None
        mode, blob = self._head[name]
        return Version.of(self._git.ask_bytes("cat-file", "blob", blob) or b"", mode)

    def _stored_ids(self, name: str) -> set[str]:
        """The ids of all the blobs that history has had at that path."""
        rows = self._git.ask("log", "--all", "--format=", "--raw", "--no-abbrev", "--no-renames", "--", name)
        return {row.split()[3] for row in (rows or "").splitlines() if row.startswith(":")}


class Checkouts:
    """Finds the checkout that a file belongs to, which may be a submodule."""

    def __init__(self, roots: Iterable[Path]) -> None:
        self._roots = set(roots)
        self.around = cache(self._around)

    def _around(self, directory: Path) -> PersonsCheckout | None:
        if os.path.lexists(directory / ".git") and not directory.is_symlink():
            return PersonsCheckout(directory)
        outer = self.around(directory.parent) if directory != directory.parent else None
        # An attached folder with no tracked file counts as outside git. A whole home may be a checkout.
        return None if outer and directory in self._roots and not outer.tracks_files_in(directory) else outer


def _likeness(one: bytes, other: bytes) -> int:
    """About how many bytes of `other` are in `one`."""
    lines = set(one.splitlines()) & set(other.splitlines())
    return len(other) if one.startswith(other) else sum(map(len, lines))
