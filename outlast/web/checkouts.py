"""What git knows of a folder that a browser uploads. Nothing in the folder is trusted. Blocking."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from posixpath import basename, dirname

from outlast.core.errors import OutlastError
from outlast.manifests.git.checkout import GitDirectory
from outlast.manifests.git.command import GitCommand, nul_joined
from outlast.manifests.git.repository import LocalRepository
from outlast.manifests.paths import MAX_PATH_LENGTH, is_plain, parents
from outlast.manifests.selection import SECRETS_FILE
from outlast.storage.snapshots.git import may_be_in_git
from outlast.web.bodies import Sifted

_EXECUTABLE, _SYMLINK = "100755", "120000"


def sift(folder: Path, paths: list[str]) -> Sifted:
    """Decide which `paths` of an upload are left out. `folder` has only the files that hold the rules."""

    def holding(name: str) -> list[str]:
        found = (path.parent for path in folder.rglob(name) if path.parent != folder)
        return sorted((f"{directory.relative_to(folder)}/" for directory in found), reverse=True)

    roots, environments = [*holding(".git"), ""], tuple(holding("pyvenv.cfg"))
    by_root: dict[str, list[str]] = {root: [] for root in roots}
    for path in paths:
        if is_plain(path) and not may_be_in_git(path):
            by_root[next(root for root in roots if path.startswith(root))].append(path)

    left_out, tracked = set[str](), set[str]()
    for root, own in by_root.items():
        left_out.update(
            path for path in own if path.startswith(environments) or SECRETS_FILE.fullmatch(basename(path))
        )
        with _git_in(folder / root, boundary=folder) as git:
            with suppress(OutlastError):  # `check-ignore` also fails when nothing is ignored.
                asked = nul_joined(f"./{path.removeprefix(root)}" for path in own)
                ignored = git.names("check-ignore", "--no-index", "-z", "--stdin", input=asked)
                left_out.update(root + path.removeprefix("./") for path in ignored)
            for row in git.names("ls-files", "-z", "-t", "--stage"):
                facts, _, name = row.partition("\t")
                left_out.discard(root + name)
                if facts.startswith("H 100"):  # A file that git expects on the disk.
                    tracked.add(root + name)

    present = _directories(paths)
    absent = _directories(tracked) - present
    topmost = (path for path in absent if dirname(path) not in absent)
    return Sifted(left_out=sorted(left_out), missing=sorted(topmost))


def _directories(paths: Iterable[str]) -> set[str]:
    directories = {*map(dirname, paths)} - {""}
    return directories | {parent for directory in directories for parent in parents(directory)}


def restore_modes(folder: Path) -> None:
    """Restore executable bits and symlinks from each checkout's index, since a browser sends neither."""
    for root in sorted(path.parent for path in folder.resolve().rglob(".git")):
        with _git_in(root, boundary=folder) as git:
            _restore(root, git)


@contextmanager
def _git_in(root: Path, boundary: Path) -> Iterator[GitCommand]:
    """Git for `root`, through a copy of its git directory without the uploader's hooks or commands.

    A folder with no git directory gets an empty one, so that its `.gitignore` files still count.
    """
    repository = LocalRepository.open(root / ".git", boundary.resolve())
    with tempfile.TemporaryDirectory(prefix="outlast-git-") as scratch:
        if repository:
            yield GitDirectory.copy_of(repository, Path(scratch), repository.config()).git(root, root)
        else:
            yield GitDirectory(Path(scratch), [], []).git(root, root)


def _restore(root: Path, git: GitCommand) -> None:
    for row in git.names("ls-files", "-z", "--stage"):
        facts, _, name = row.partition("\t")
        mode, blob, _ = facts.split()
        if mode not in (_EXECUTABLE, _SYMLINK) or not is_plain(name) or may_be_in_git(name):
            continue
        path = root / name
        # The index is the uploader's, so a path in it must not lead through a symlink.
        if Path(os.path.realpath(path)) != path or not path.parent.is_dir() or path.is_dir():
            continue
        if mode == _EXECUTABLE and path.is_file():
            path.chmod(0o755)
        elif mode == _SYMLINK and (target := _target(git, blob)):
            path.unlink(missing_ok=True)
            path.symlink_to(target)


def _target(git: GitCommand, blob: str) -> str:
    size = git.ask("cat-file", "-s", blob)
    return (
        git.text("cat-file", "blob", blob).partition("\0")[0] if size and int(size) < MAX_PATH_LENGTH else ""
    )
