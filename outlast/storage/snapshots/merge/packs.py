"""Takes from their git packs only the objects that we lack. After `git gc`, a pack repeats all of history."""

from collections.abc import Iterable
from functools import partial

from outlast.core.errors import OutlastError
from outlast.storage.snapshots.changes import CHUNK_BYTES, Change
from outlast.storage.snapshots.git import Repository
from outlast.storage.snapshots.merge.result import MergeResult
from outlast.storage.snapshots.scratch import scratch_repository
from outlast.storage.snapshots.tree import Tree


def take_new_objects(
    result: MergeResult, tree: Tree, theirs: Repository, pack: str, wanted: Iterable[bytes]
) -> bool:
    """Adds a pack of the `wanted` objects of `pack`, a path with no suffix. False if git cannot read it."""
    with scratch_repository(theirs.hash_name) as git:
        (packs := git.directory / "objects/pack").mkdir()
        for suffix in (".pack", ".idx"):
            entry = tree.get(pack + suffix)
            with (packs / f"pack-theirs{suffix}").open("wb") as file:
                file.writelines(tree.chunks(entry) if entry else ())
        try:
            names = "".join(f"{name.hex()}\n" for name in sorted(wanted))
            git.run("pack-objects", "--quiet", "--compression=1", "pack", input=names.encode())
        except OutlastError:
            return False
        for new in sorted(git.work_tree.iterdir()):
            with new.open("rb") as file:
                path, size = f"{theirs.directory}/objects/pack/{new.name}", new.stat().st_size
                content = iter(partial(file.read, CHUNK_BYTES), b"")
                result.add(Change(path, "file", 0o444, result.now_ns, size, content=content))
    return True
