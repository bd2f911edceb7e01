"""Where a repository keeps its data on this machine, and which of that data may be copied."""

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from outlast.manifests.git import config
from outlast.manifests.git.command import GitCommand

OBJECT_FILE = re.compile(
    r"[0-9a-f]{2}(/[0-9a-f]{38,62})?|pack(/[a-z]+-[0-9a-f]+\.(pack|idx|rev|promisor|mtimes))?"
)
"""Loose objects, packs and their directories, within `objects`."""

OTHER_HEADS = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "REBASE_HEAD")
# Hooks and the configuration are not copied. Nor are the logs and FETCH_HEAD, which may quote a login.
SHARED_STATE = ("refs/heads/*", "refs/tags/*", "refs/remotes/*", "shallow", "info/attributes")
WORKTREE_STATE = (
    "HEAD",
    "index",
    "sharedindex.*",
    "info/sparse-checkout",
    "MERGE_MSG",
    *OTHER_HEADS,
    "rebase-merge",
    "rebase-apply",
)
COPIED_REF = re.compile(rb"^[0-9a-f]+ refs/(?:heads|tags|remotes)/.+\n", re.MULTILINE)
"""The stash stays behind, since it may hold ignored files."""


def is_git_dir(path: Path) -> bool:
    return (path / "HEAD").is_file() and ((path / "objects").is_dir() or (path / "commondir").is_file())


@dataclass(frozen=True)
class LocalRepository:
    git_dir: Path
    common_dir: Path
    """Differs from `git_dir` in a linked worktree."""
    boundary: Path | None
    """For a repository from someone else, the directory outside which nothing may be read."""

    @classmethod
    def open(cls, path: Path, boundary: Path | None = None) -> Self | None:
        """From a git directory, or a `.git` file that names one. None if there is no whole repository."""
        git_dir = _follow(path, path.parent, "gitdir: ") if path.is_file() else path.resolve()
        if not (_is_within(git_dir, boundary) and (git_dir / "HEAD").is_file()):
            return None
        link = git_dir / "commondir"
        found = cls(git_dir, _follow(link, git_dir) if link.is_file() else git_dir, boundary)
        whole = all(_is_within(path, boundary) for path in [found.common_dir, *found.object_dirs()])
        # Only git can read a reftable, and it is never run in someone else's repository.
        return found if whole and not (boundary and found._has_reftable) else None

    @property
    def _has_reftable(self) -> bool:
        return (self.common_dir / "reftable").is_dir()

    def object_dirs(self) -> list[Path]:
        """The repository's own object directory, then those that it borrows from."""
        found = [(self.common_dir / "objects").resolve()]
        for directory in found:
            for line in os.fsdecode(self._read(directory / "info/alternates")).splitlines():
                if line and not line.startswith("#") and (other := (directory / line).resolve()) not in found:
                    found.append(other)
        return found

    def config(self) -> config.Config:
        """The configuration, with this machine's user settings unless the repository is someone else's."""
        if self.boundary is None:
            return config.list_config(self._git())
        return config.parse(self._read(self.common_dir / "config"))

    def patterns(self, name: str, setting: str | None) -> bytes:
        """The user's own `ignore` or `attributes` file, which `setting` may name."""
        if self.boundary is not None:
            return b""
        default = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git", name)
        return self._read(Path(os.path.expanduser(setting or default)))

    def excludes(self) -> bytes:
        return self._read(self.common_dir / "info/exclude")

    def copy_state(self, target: Path) -> None:
        """Copy the refs, the index and any merge or rebase that is under way."""
        for root, patterns in ((self.common_dir, SHARED_STATE), (self.git_dir, WORKTREE_STATE)):
            for file in (file for pattern in patterns for file in self._files(root, pattern)):
                copy = target / file.relative_to(root)
                copy.parent.mkdir(parents=True, exist_ok=True)
                # Keep the time, since git compares the index's time with the files' times.
                shutil.copy2(file, copy)
        refs = self._read(self.common_dir / "packed-refs")
        if self._has_reftable:
            # A reftable is converted, not copied: it holds the logs, and the sandbox's git may be too old for
            # it.
            git = self._git()
            refs = git.run("for-each-ref", "--format=%(objectname) %(refname)")
            branch = git.ask("symbolic-ref", "--quiet", "HEAD")
            (target / "HEAD").write_text(f"ref: {branch}\n" if branch else f"{git.commit_id('HEAD')}\n")
        (target / "packed-refs").write_bytes(b"".join(COPIED_REF.findall(refs)))

    def _git(self) -> GitCommand:
        return GitCommand(self.git_dir, {"GIT_DIR": self.git_dir})

    def _files(self, root: Path, pattern: str) -> Iterator[Path]:
        for found in root.glob(pattern):
            for file in found.rglob("*") if found.is_dir() else [found]:
                if file.is_file() and _is_within(file, self.boundary) and file.suffix != ".lock":
                    yield file

    def _read(self, file: Path) -> bytes:
        return file.read_bytes() if _is_within(file, self.boundary) and file.is_file() else b""


def _follow(link: Path, base: Path, prefix: str = "") -> Path:
    with link.open("rb") as file:
        line = os.fsdecode(file.readline(4096).replace(b"\0", b""))
    return (base / line.removeprefix(prefix).rstrip("\r\n")).resolve()


def _is_within(path: Path, boundary: Path | None) -> bool:
    return boundary is None or path.resolve().is_relative_to(boundary)
