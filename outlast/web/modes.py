"""A browser sends neither modes nor symlinks. For an uploaded checkout, git's index has both. Blocking."""

import os
import tempfile
from pathlib import Path

from outlast.client.changes import is_in_git
from outlast.manifests.git.checkout import GitDirectory
from outlast.manifests.git.repository import LocalRepository
from outlast.manifests.paths import MAX_PATH_LENGTH, is_plain

_EXECUTABLE, _SYMLINK = "100755", "120000"


def restore_modes(upload: Path) -> None:
    upload = upload.resolve()
    for git_path in sorted(upload.rglob(".git")):
        if repository := LocalRepository.open(git_path, boundary=upload):
            with tempfile.TemporaryDirectory(prefix="outlast-index-") as scratch:
                _restore(
                    git_path.parent, GitDirectory.copy_of(repository, Path(scratch), repository.config())
                )


def _restore(root: Path, git_directory: GitDirectory) -> None:
    git = git_directory.git(root, root)
    for row in git.names("ls-files", "-z", "--stage"):
        facts, _, name = row.partition("\t")
        mode, blob, _ = facts.split()
        if mode not in (_EXECUTABLE, _SYMLINK) or not is_plain(name) or is_in_git(name):
            continue
        path = root / name
        # The index is the uploader's, so a path in it must not lead through a symlink.
        if Path(os.path.realpath(path)) != path or not path.parent.is_dir() or path.is_dir():
            continue
        if mode == _EXECUTABLE and path.is_file():
            path.chmod(0o755)
        elif mode == _SYMLINK and 0 < int(git.ask("cat-file", "-s", blob) or 0) <= MAX_PATH_LENGTH:
            path.unlink(missing_ok=True)
            path.symlink_to(git.text("cat-file", "blob", blob).partition("\0")[0])
