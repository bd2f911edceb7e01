"""What git knows of a folder that a browser uploads. Nothing in the folder is trusted. Blocking."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from outlast.core.errors import OutlastError
from outlast.manifests.git.checkout import GitDirectory
from outlast.manifests.git.command import GitCommand, nul_joined
from outlast.manifests.git.repository import LocalRepository
from outlast.manifests.paths import MAX_PATH_LENGTH, is_plain
from outlast.storage.snapshots.git import may_be_in_git

_EXECUTABLE, _SYMLINK = "100755", "120000"


def not_worth_sending(folder: Path, paths: list[str]) -> list[str]:
    """Those of `paths` that would be left out in any case. `folder` has only the files that hold the rules.

    It may miss some, since the whole folder is judged again when it is attached.
    """

    def holding(name: str) -> tuple[str, ...]:
        found = (path.parent for path in folder.rglob(name) if path.parent != folder)
        return tuple(f"{directory.relative_to(folder)}/" for directory in found)

    repositories, environments = holding(".git"), holding("pyvenv.cfg")
    own = [
        path
        for path in paths
        if is_plain(path) and not may_be_in_git(path) and not path.startswith(repositories)
    ]
    unwanted = {path for path in own if path.startswith(environments)}
    with _git_in(folder) as git:
        if git:
            with suppress(OutlastError):  # It also fails to say that nothing is ignored.
                asked = nul_joined(f"./{path}" for path in own)
                ignored = git.names("check-ignore", "--no-index", "-z", "--stdin", input=asked)
                unwanted.update(path.removeprefix("./") for path in ignored)
            unwanted.difference_update(git.names("ls-files", "-z"))
    return sorted(unwanted)


def restore_modes(folder: Path) -> None:
    """A browser sends neither modes nor symlinks. The index of each checkout in the folder has both."""
    for root in sorted(path.parent for path in folder.resolve().rglob(".git")):
        with _git_in(root, boundary=folder) as git:
            if git:
                _restore(root, git)


@contextmanager
def _git_in(root: Path, boundary: Path | None = None) -> Iterator[GitCommand | None]:
    """Through a copy of its git directory, which has none of the uploader's hooks or commands."""
    repository = LocalRepository.open(root / ".git", (boundary or root).resolve())
    if repository is None:
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="outlast-git-") as scratch:
        yield GitDirectory.copy_of(repository, Path(scratch), repository.config()).git(root, root)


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
