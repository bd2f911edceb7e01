"""A throwaway git repository, in which git merges and compares the files of snapshots.

It has only our configuration, so nothing that a sandbox or this machine's user has set up runs in it.
"""

import os
import re
import subprocess
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, NamedTuple

from outlast.core import programs
from outlast.core.error_kinds import GIT_FAILED
from outlast.core.errors import OutlastError
from outlast.core.text import preview
from outlast.storage.snapshots.contracts import TreeEntry

FILE, EXECUTABLE, SYMLINK = "100644", "100755", "120000"
_CONFIG = """\
[core]
    repositoryFormatVersion = 1
    compression = 0
    quotePath = false
    protectHFS = false
    protectNTFS = false
[fastimport]
    unpackLimit = 0
"""
_RESERVED = re.compile(r"(?:^|(?<=/))(?=%*\.git(?:modules)?(?:/|\Z))", re.IGNORECASE)
_ESCAPED = re.compile(r"(?:^|(?<=/))%(?=%*\.git(?:modules)?(?:/|\Z))", re.IGNORECASE)


class GitFile(NamedTuple):
    path: str
    mode: str
    content: bytes
    """For a symlink, its target."""


class ScratchRepository:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.work_tree = directory / "files"
        """The work tree starts empty. Git reads any `.gitattributes` files that are put here."""
        self._git = programs.find("git")

    def commit(self, branches: Mapping[str, Iterable[GitFile]]) -> None:
        """Makes a commit of exactly these files on each branch. The first is the parent of the others.

        A path is stored as `escaped` spells it.
        """
        with TemporaryFile() as stream:
            for number, (branch, files) in enumerate(branches.items(), 1):
                stream.write(b"commit refs/heads/%b\nmark :%d\n" % (branch.encode(), number))
                stream.write(b"committer Outlast <outlast@localhost> 0 +0000\ndata <<END\n%d\nEND\n" % number)
                stream.write(b"from :1\ndeleteall\n" if number > 1 else b"")
                for path, mode, content in files:
                    header = b"M %b inline %b\ndata %d\n" % (mode.encode(), _quoted(path), len(content))
                    stream.writelines((header, content, b"\n"))
            stream.seek(0)
            self.run("fast-import", "--quiet", "--depth=0", input=stream)

    def run(
        self, *arguments: str, input: bytes | IO[bytes] = b"", exit_codes: Collection[int] = (0,)
    ) -> bytes:
        done = subprocess.run(
            [self._git, *arguments],
            cwd=self.work_tree,
            env={
                "GIT_DIR": str(self.directory),
                "GIT_WORK_TREE": str(self.work_tree),
                "GIT_CONFIG_NOSYSTEM": "1",
                "GIT_ATTR_NOSYSTEM": "1",
                "LC_ALL": "C",
            },
            capture_output=True,
            input=input if isinstance(input, bytes) else None,
            stdin=None if isinstance(input, bytes) else input,
        )
        if done.returncode not in exit_codes:
            raise OutlastError(GIT_FAILED, f"git failed: {preview(os.fsdecode(done.stderr), 400)}")
        return done.stdout


@contextmanager
def scratch_repository(hash_name: str = "sha1") -> Iterator[ScratchRepository]:
    with TemporaryDirectory(prefix="outlast-git-") as name:
        git_dir = Path(name)
        for directory in ("objects", "refs", "files"):
            (git_dir / directory).mkdir()
        (git_dir / "HEAD").write_text("ref: refs/heads/main\n")
        (git_dir / "config").write_text(f"{_CONFIG}[extensions]\n    objectFormat = {hash_name}\n")
        yield ScratchRepository(git_dir)


def git_mode(entry: TreeEntry) -> str:
    return SYMLINK if entry.kind == "symlink" else EXECUTABLE if entry.mode & 0o100 else FILE


def escaped(path: str) -> str:
    """The path with `%` before each `.git` and `.gitmodules`, which git may refuse to have in a tree."""
    return _RESERVED.sub("%", path)


def unescaped(path: str) -> str:
    return _ESCAPED.sub("", path)


def _quoted(path: str) -> bytes:
    return b'"%b"' % re.sub(rb'["\\\n]', lambda found: b"\\%03o" % found[0][0], os.fsencode(escaped(path)))
