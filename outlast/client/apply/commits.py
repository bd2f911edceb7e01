"""Makes commits in the user's repository without touching its index or its working tree."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

from outlast.client.apply.edits import create
from outlast.client.apply.merge import merge_text
from outlast.manifests.git.command import GitCommand, nul_joined
from outlast.storage.snapshots import Entry
from outlast.storage.snapshots.merge.lines import MAX_TEXT_BYTES, NotMergeable
from outlast.storage.snapshots.tree import Tree

GITLINK = "160000"


class Blob(NamedTuple):
    mode: str
    id: str


class BlobChange(NamedTuple):
    old: Blob
    new: Blob


class Description(NamedTuple):
    message: str
    at: datetime


class Commits:
    """Paths are relative to the top of the working tree."""

    def __init__(self, user: GitCommand, scratch: Path) -> None:
        self._git = replace(user, config={"core.sparseCheckout": "false", "core.splitIndex": "false"})
        self._git_dir = Path(user.text("rev-parse", "--absolute-git-dir"))
        self._scratch = scratch
        self._empty_tree = user.text("mktree")

    def tree_of(self, commit: str | None) -> str:
        return self._git.text("rev-parse", f"{commit}^{{tree}}") if commit else self._empty_tree

    def changes(self, old: str | None, new: str | None) -> dict[str, BlobChange]:
        """Between two commits or trees."""
        rows = self._git.names("diff-tree", "-r", "-z", self.tree_of(old), self.tree_of(new))
        changes = {}
        for details, path in zip(rows[::2], rows[1::2], strict=True):
            old_mode, new_mode, old_id, new_id, _ = details.removeprefix(":").split()
            changes[path] = BlobChange(Blob(old_mode, old_id), Blob(new_mode, new_id))
        return changes

    def with_files(self, commit: str | None, tree: Tree, files: Mapping[str, Entry | None]) -> str:
        """The commit's tree with these files added or removed, through the user's filters and attributes."""
        git = self._index_of(commit)
        for path, entry in files.items():
            if entry:
                (git.directory / path).parent.mkdir(parents=True, exist_ok=True)
                # A link is staged from the index alone, so that nothing here can be written through it.
                if entry.kind == "file":
                    create(git.directory / path, tree.chunks(entry), entry.mode & 0o111 | 0o600)
        removed = [path for path, entry in files.items() if not entry]
        written = [path for path, entry in files.items() if entry and entry.kind == "file"]
        git.run("update-index", "--force-remove", "-z", "--stdin", input=nul_joined(removed))
        git.run("update-index", "--add", "--replace", "-z", "--stdin", input=nul_joined(written))
        links = {path: entry.target for path, entry in files.items() if entry and entry.kind == "symlink"}
        return self._write(
            git, {path: Blob("120000", self._hash(os.fsencode(to))) for path, to in links.items()}
        )

    def with_blobs(self, tree: str, blobs: Mapping[str, Blob]) -> str:
        return self._write(self._index_of(tree), blobs) if blobs else tree

    def merged(self, base: Blob, ours: Blob, theirs: Blob) -> Blob | None:
        """None unless all three are text, and the changes do not overlap."""
        if base == theirs:
            return ours
        blobs = base, ours, theirs
        if all(blob.mode.startswith("100") and self._size(blob) <= MAX_TEXT_BYTES for blob in blobs):
            with suppress(NotMergeable):
                text = merge_text(*(self._git.run("cat-file", "blob", blob.id) for blob in blobs))
                return Blob(ours.mode if base.mode == theirs.mode else theirs.mode, self._hash(text))
        return None

    def commit(self, tree: str, parent: str | None, description: Description) -> str:
        who = f"Outlast <outlast@localhost> {description.at.timestamp():.0f} +0000"
        rest = f"author {who}\ncommitter {who}\n\n{description.message}\n"
        return self._commit(tree, [parent] if parent else [], rest.encode())

    def graft(self, tip: str, first: str | None, base: str | None, folder: str) -> str | None:
        """Rewrites a folder's own commits, from `first` to `tip`, as commits on `base` of the whole."""
        rewritten = {first: base}
        walk = ("rev-list", "--reverse", "--topo-order", "--parents", tip, *([f"^{first}"] if first else []))
        for commit, *parents in map(str.split, self._git.text(*walk).splitlines()):
            tree = self._with_folder(self.tree_of(base), folder.split("/"), self.tree_of(commit))
            rest = re.sub(rb"\Atree \w+\n(parent \w+\n)*", b"", self._git.run("cat-file", "commit", commit))
            new_parents = [rewritten[parent] for parent in parents] or [base]
            rewritten[commit] = self._commit(tree, filter(None, new_parents), rest)
        return rewritten[tip]

    def _with_folder(self, tree: str, names: list[str], content: str) -> str:
        if not names:
            return content
        rows = {row.partition("\t")[2]: row for row in self._git.names("ls-tree", "-z", tree)}
        old = rows.pop(names[0], None)
        inner = self._with_folder(old.split()[2] if old else self._empty_tree, names[1:], content)
        added = [f"040000 tree {inner}\t{names[0]}"] if inner != self._empty_tree else []
        return self._git.text("mktree", "-z", "--missing", input=nul_joined([*rows.values(), *added]))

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

    def _commit(self, tree: str, parents: Iterable[str], rest: bytes) -> str:
        head = "".join([f"tree {tree}\n", *(f"parent {parent}\n" for parent in parents)])
        return self._hash(head.encode() + rest, "commit")

    def _hash(self, data: bytes, kind: str = "blob") -> str:
        return self._git.text("hash-object", "-t", kind, "-w", "--stdin", input=data)

    def _size(self, blob: Blob) -> int:
        return int(self._git.text("cat-file", "-s", blob.id))
