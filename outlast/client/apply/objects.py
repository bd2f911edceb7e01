"""Copies a sandbox's commits into the user's repository.

Only object files are taken from the sandbox's `.git`, into a scratch repository with a configuration of ours.
The user's git then checks them as it would a stranger's: it hashes each again, and refuses a tree with a path
such as `.git` or `..`.
"""

import hashlib
import re
import shutil
from pathlib import Path
from tempfile import NamedTemporaryFile

from outlast.client.apply.edits import create
from outlast.client.changes import Changes
from outlast.core.errors import OutlastError
from outlast.manifests.git import config
from outlast.manifests.git.checkout import GitDirectory
from outlast.manifests.git.command import GitCommand
from outlast.manifests.git.repository import OBJECT_FILE, LocalRepository
from outlast.storage.snapshots.tree import Tree


def import_commit(
    user: GitCommand, tree: Tree, git_dir: str, tip: str, base: str | None, scratch: Path
) -> None:
    """Copy `tip` and all that it refers to into the user's repository, which must already have `base`."""
    repository = _repository(user)
    settings = [pair for pair in config.portable(repository.config()) if pair[0] in config.FORMAT_KEYS]
    packer = GitDirectory(scratch / "objects.git", settings, repository.object_dirs())
    if (shallow := repository.common_dir / "shallow").exists():
        shutil.copy(shallow, packer.path)
    for path, entry in tree.inside(f"{git_dir}/objects").items():
        name = path.removeprefix(f"{git_dir}/objects/")
        # Files are named by their content, so the history that was attached need not be fetched again.
        is_new = not any((directory / name).exists() for directory in packer.object_dirs)
        if entry.kind == "file" and OBJECT_FILE.fullmatch(name) and is_new:
            (packer.path / "objects" / name).parent.mkdir(exist_ok=True)
            create(packer.path / "objects" / name, tree.chunks(entry), 0o444)

    known = [*user.text("rev-parse", "--all").split(), *([base, f"{base}^{{tree}}"] if base else [])]
    wanted = "".join([f"{tip}\n", *(f"^{name}\n" for name in known)]).encode()
    try:
        name = packer.git(scratch, scratch).text("pack-objects", "--quiet", "--revs", "new", input=wanted)
        with (scratch / f"new-{name}.pack").open("rb") as pack:
            user.run("index-pack", "--stdin", "--fsck-objects", input=pack)
        user.run("rev-list", "--objects", "--quiet", "--exclude-promisor-objects", tip, "--not", "--all")
    except OutlastError as error:
        raise OutlastError("bad_commits", f"The task's commits are damaged or unsafe ({error})") from None


def import_lfs_content(user: GitCommand, changes: Changes, git_dir: str) -> None:
    """Copy Git LFS content, to which commits only point.

    Each file is hashed again, and stored under that hash.
    """
    store = _repository(user).common_dir / "lfs/objects"
    for path in changes.ignored:
        named = re.fullmatch(rf"{re.escape(git_dir)}/lfs/objects/(\w\w/\w\w/\w+)", path)
        if not named or (store / named[1]).exists() or not (entry := changes.after.get(path)):
            continue
        store.mkdir(parents=True, exist_ok=True)
        digest = hashlib.sha256()
        with NamedTemporaryFile(dir=store, delete=False) as draft:
            for chunk in changes.after.chunks(entry):
                digest.update(chunk)
                draft.write(chunk)
        name = digest.hexdigest()
        (store / name[:2] / name[2:4]).mkdir(parents=True, exist_ok=True)
        Path(draft.name).replace(store / name[:2] / name[2:4] / name)


def _repository(user: GitCommand) -> LocalRepository:
    repository = LocalRepository.open(Path(user.text("rev-parse", "--absolute-git-dir")))
    assert repository, "git has just found it"
    return repository
