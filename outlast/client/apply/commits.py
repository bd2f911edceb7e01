"""Makes commits in the user's repository without touching its index or its working tree."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

from outlast.client.apply.edits import create
from outlast.manifests.git.command import GitCommand, nul_joined
from outlast.manifests.paths import parents
from outlast.storage.snapshots.merge.files import Sides, merge_files
from outlast.storage.snapshots.merge.versions import MAX_TEXT_BYTES, Version
from outlast.storage.snapshots.scratch import SYMLINK

GITLINK = "160000"
NOBODY = "Outlast <outlast@localhost>"
"""The commits' author if the user's git has no name and address."""
Attributes = Callable[[str], Version | None]
"""Reads a `.gitattributes` by its path."""


class Blob(NamedTuple):
    mode: str
    id: str

    @property
    def is_file(self) -> bool:
        return self.mode.startswith("100")


class BlobChange(NamedTuple):
    old: Blob
    new: Blob


class CommitDetails(NamedTuple):
    message: str
    at: datetime


class Commits:
    """Writes trees and commits. Paths are relative to the top of the working tree."""

    def __init__(self, user: GitCommand, scratch: Path, task: str, attributes: Attributes) -> None:
        """`attributes` reads the user's own `.gitattributes`, so the task cannot choose a filter."""
        self._task, self._attributes = task, attributes
        identity = {name: value for name, value in os.environ.items() if name.startswith("GIT_AUTHOR_")}
        signature = GitCommand(user.directory, identity, {"user.useConfigOnly": "true"}).ask(
            "var", "GIT_AUTHOR_IDENT"
        )
        self.person = os.fsencode(signature.rsplit(" ", 2)[0] if signature else NOBODY)
        self._git = replace(user, config={"core.sparseCheckout": "false", "core.splitIndex": "false"})
        self._git_dir = Path(user.text("rev-parse", "--absolute-git-dir"))
        self._scratch = scratch
        self._empty_tree = user.text("mktree")

    def tree_of(self, commit: str | None) -> str:
        return self._git.text("rev-parse", f"{commit}^{{tree}}") if commit else self._empty_tree

    def changes(self, old: str | None, new: str | None) -> dict[str, BlobChange]:
        """The files that differ between two commits or trees."""
        rows = self._git.names("diff-tree", "-r", "-z", self.tree_of(old), self.tree_of(new))
        changes = {}
        for details, path in zip(rows[::2], rows[1::2], strict=True):
            old_mode, new_mode, old_id, new_id, _ = details.removeprefix(":").split()
            changes[path] = BlobChange(Blob(old_mode, old_id), Blob(new_mode, new_id))
        return changes

    def with_files(
        self, commit: str | None, files: Mapping[str, Version | None], attributes: Attributes | None = None
    ) -> str:
        """The commit's tree with these files added or removed, through the user's filters.

        `attributes` takes the place of the user's own.
        """
        # Attributes files and symlinks go straight into the index. They are never put on disk, so the task's
        # attributes choose no filter, and no file can be written through a link.
        plain = {
            path: new
            for path, new in files.items()
            if new and (new.mode == SYMLINK or path.lower().endswith(".gitattributes"))
        }
        written = {path: new for path, new in files.items() if new and path not in plain}
        blobs = {path: Blob(new.mode, self._hash(new.read())) for path, new in plain.items()}
        if not files:
            return self.tree_of(commit)
        git = self._index_of(commit)
        removed = [path for path, new in files.items() if not new]
        git.run("update-index", "--force-remove", "-z", "--stdin", input=nul_joined(removed))
        return self._write(git, blobs | self._filtered(git, written, attributes or self._attributes))

    def with_blobs(self, tree: str, blobs: Mapping[str, Blob]) -> str:
        return self._write(self._index_of(tree), blobs) if blobs else tree

    def merged(self, base: Blob, ours: Blob, theirs: Blob) -> Blob | None:
        """The three-way merge of the blobs. None unless all three are text and the changes do not overlap."""
        if base == theirs:
            return ours
        blobs = base, ours, theirs
        if not all(blob.is_file and self._size(blob) <= MAX_TEXT_BYTES for blob in blobs):
            return None
        sides = Sides(*(Version.of(self.read(blob), blob.mode) for blob in blobs))
        files, conflicts = merge_files({"file": sides}, ("yours", "task"))
        if conflicts:
            return None
        return Blob(new.mode, self._hash(new.read())) if (new := files.get("file")) else ours

    def read(self, blob: Blob) -> bytes:
        return self._git.run("cat-file", "blob", blob.id) if blob.is_file else b""

    def commit(self, tree: str, parent: str | None, description: CommitDetails) -> str:
        who = b"%b %d +0000" % (self.person, description.at.timestamp())
        return self.signed(tree, [parent] if parent else [], who, who, description.message.encode())

    def signed(
        self, tree: str, parents: Iterable[str], author: bytes, committer: bytes, message: bytes
    ) -> str:
        """A commit whose message ends in a trailer that names the task."""
        message = message.rstrip()
        has_trailers = re.search(rb"\n(\n[\w-]+: .*)+\Z", message)
        trailer = (b"\n" if has_trailers else b"\n\n") + f"Outlast-Task: {self._task}\n".encode()
        head = "".join([f"tree {tree}\n", *(f"parent {parent}\n" for parent in parents)]).encode()
        people = b"author %b\ncommitter %b\n\n" % (author, committer)
        return self._hash(head + people + message + trailer, "commit")

    def with_folder(self, tree: str, names: list[str], content: str) -> str:
        if not names:
            return content
        rows = {row.partition("\t")[2]: row for row in self._git.names("ls-tree", "-z", tree)}
        old = rows.pop(names[0], None)
        inner = self.with_folder(old.split()[2] if old else self._empty_tree, names[1:], content)
        added = [f"040000 tree {inner}\t{names[0]}"] if inner != self._empty_tree else []
        return self._git.text("mktree", "-z", "--missing", input=nul_joined([*rows.values(), *added]))

    def _filtered(
        self, current: GitCommand, files: Mapping[str, Version], read_attributes: Attributes
    ) -> dict[str, Blob]:
        """The files as `git add` would store them in the index of `current`."""
        if not files:
            return {}
        git = self._index_of(None)
        # Git leaves the line endings of a file alone if the index has it with CRLF.
        indexed = current.names("ls-files", "-z", "--stage")
        staged = (row for row in indexed if row.partition("\t")[2] in files)
        git.run("update-index", "-z", "--index-info", input=nul_joined(staged))
        folders = {f"{parent}/" for path in files for parent in parents(path)} | {""}
        attributes = {
            path: read_attributes(path) for path in (f"{folder}.gitattributes" for folder in folders)
        }
        for path, version in {**attributes, **files}.items():
            if version and version.mode != SYMLINK:
                (git.directory / path).parent.mkdir(parents=True, exist_ok=True)
                create(git.directory / path, version.chunks(), 0o600)
        git.run("update-index", "--add", "-z", "--stdin", input=nul_joined(files))
        rows = (row.partition("\t") for row in git.names("ls-files", "-z", "--stage"))
        return {path: Blob(files[path].mode, details.split()[1]) for details, _, path in rows}

    def _index_of(self, commit: str | None) -> GitCommand:
        """Git with an index and an empty working tree of its own."""
        scratch = Path(mkdtemp(dir=self._scratch))
        (work_tree := scratch / "files").mkdir()
        variables = {
            "GIT_DIR": self._git_dir,
            "GIT_WORK_TREE": work_tree,
            "GIT_INDEX_FILE": scratch / "index",
        }
        git = GitCommand(work_tree, variables, self._git.config)
        git.run("read-tree", self.tree_of(commit))
        return git

    def _write(self, git: GitCommand, blobs: Mapping[str, Blob]) -> str:
        rows = (f"{blob.mode} {blob.id}\t{path}" for path, blob in blobs.items())
        git.run("update-index", "-z", "--index-info", input=nul_joined(rows))
        return git.text("write-tree", "--missing-ok")

    def _hash(self, data: bytes, kind: str = "blob") -> str:
        return self._git.text("hash-object", "-t", kind, "-w", "--stdin", input=data)

    def _size(self, blob: Blob) -> int:
        return int(self._git.text("cat-file", "-s", blob.id))
