"""Writes and reads the snapshots of one store."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate, chain, islice, takewhile
from pathlib import Path

from outlast.core.collector import rare_collections
from outlast.core.errors import OutlastError
from outlast.core.faults import fault_point
from outlast.core.text import digest
from outlast.storage.snapshots import embedded
from outlast.storage.snapshots.changes import Change
from outlast.storage.snapshots.contracts import FileDiff, Merged, Snapshot, TreeEntry
from outlast.storage.snapshots.diff import diff_trees
from outlast.storage.snapshots.draft import MAX_BYTES, MAX_FILES, Draft, SizeLimits, bad, parent_of
from outlast.storage.snapshots.export import export_tree
from outlast.storage.snapshots.git import in_git
from outlast.storage.snapshots.ignore import Ignored
from outlast.storage.snapshots.layers import Layer, LayerStack, decode, written
from outlast.storage.snapshots.merge.repositories import RepositoriesMerge
from outlast.storage.snapshots.merge.result import MergeResult
from outlast.storage.snapshots.merge.trees import TreeMerge
from outlast.storage.snapshots.merge.versions import Version
from outlast.storage.snapshots.objects import SHARED, Cache, Objects, compress, unpack
from outlast.storage.snapshots.tree import Tree, is_directory
from outlast.storage.snapshots.writer import Writer, group_name
from outlast.storage.stores.base import Store
from outlast.storage.stores.keys import task_prefix

LAYERS = "layers/"


class Snapshots:
    """Its methods block, and are safe to call from any thread. One instance serves a whole process."""

    def __init__(
        self, store: Store, *, max_files: int = MAX_FILES, max_bytes: int = MAX_BYTES, embeds: bool = False
    ) -> None:
        """With `embeds`, a small layer is not written: it travels in its snapshot until `embed`."""
        self.store = store
        self._embeds = embeds
        self._limits = SizeLimits(max_files, max_bytes)
        self._objects = Objects(store)
        # The cache has room for the largest tree, which would otherwise be read again at every step.
        self._layers: Cache[Layer] = Cache(
            max(max_files, MAX_FILES) * 5 // 4, lambda layer: len(layer.index) + len(layer.below) + 8
        )

    def extend(self, task: str, base: Snapshot, changes: Iterable[Change]) -> Snapshot:
        """The snapshot that `changes`, which need not be trusted, make of `base`."""
        with self._writer(task, base) as writer:
            for change in changes:
                writer.add(change)
            return self._commit(task, base, writer)

    def create(self, task: str, changes: Iterable[Change], stored: Mapping[str, TreeEntry]) -> Snapshot:
        """A snapshot of `changes`, and of other files whose content is in shared objects already.

        The changes must make the directories of those files. A missing object is a `corrupt_object`.
        """
        with self._writer(task, Snapshot()) as writer:
            for change in changes:
                writer.add(change)
            writer.take_files(stored)
            return self._commit(task, Snapshot(), writer)

    def write_files(self, task: str, base: Snapshot, files: Mapping[str, bytes | None]) -> Snapshot:
        """Writes files, or removes those given as None. A file that exists keeps its mode."""
        now = time.time_ns()
        with self._writer(task, base) as writer:
            # Removals first, since they may make way for a file.
            for path, data in sorted(files.items(), key=lambda item: item[1] is not None):
                old = writer.draft.get(path)
                if data is None:
                    writer.add(Change(path, "gone"))
                elif old and old.kind == "dir":
                    raise bad(path, "a directory has that name")
                else:
                    mode = old.mode if old and old.kind == "file" else 0o644
                    writer.add(Change(path, "file", mode, now, len(data), content=[data]))
            return self._commit(task, base, writer)

    def overlay(self, task: str, under: Snapshot, over: Snapshot) -> Snapshot:
        """Both trees in one. The result points into both tasks' objects, so both tasks must be kept."""
        if not under.layer:
            return over
        with self._writer(task, under) as writer:
            put = writer.take if embedded.is_unplaced(over.layer) else writer.draft.set
            for path, entry in self.entries(over).items():
                old = writer.draft.get(path)
                if old and not old.kind == entry.kind == "dir":
                    raise OutlastError(
                        "manifest_clash", f"Two sources both have {path!r}: give one of them another place."
                    )
                # Rename the link groups, since equal files in the two trees were never links to each other.
                group = entry.link_group and group_name(over.id + entry.link_group) + entry.link_group[16:]
                put(path, entry._replace(link_group=group))
            return self._commit(task, under, writer)

    def merge(
        self,
        task: str,
        base: Snapshot,
        ours: Snapshot,
        theirs: Snapshot,
        label: str,
        *,
        only: str | None = None,
        in_use: bool = False,
    ) -> Merged:
        """`ours`, with what `theirs` changed since `base`. `label` names their side in markers and branches.

        `ours` must be the task's own. The result needs nothing of the task that made `theirs`.
        With `only`, their changes count just at that path, and no branch is made for their commits.
        `in_use` says that processes are running among our files.
        """
        trees = self.tree(base), self.tree(ours), self.tree(theirs)
        changed = trees[2].changed_since(trees[0])
        if only is not None:
            changed = [p for p in changed if f"{p}/".startswith(f"{only}/".lstrip("/"))]
        with self._writer(task, ours) as writer:
            result = MergeResult(writer, label)
            files = TreeMerge(result, *trees, [path for path in changed if not in_git(path)], in_use)
            repositories = RepositoriesMerge(
                result, *trees, [*filter(in_git, changed)], makes_branches=only is None
            )
            repositories.remove()  # A directory that they removed is empty only without its `.git`.
            files.run()
            repositories.add()
            snapshot = self._commit(task, ours, writer)
        return Merged(snapshot, files.their_work(), tuple(result.conflicts), tuple(result.notes))

    def adopt(self, task: str, base: Snapshot, snapshot: Snapshot) -> Snapshot:
        """A snapshot with the same files as `snapshot`, which does not depend on the task that made that.

        `base` must be the task's own, or empty. The cost is that of the difference between the two.
        """
        stack = self._stack(snapshot)
        with self._writer(task, base) as writer:
            for path in sorted(stack.differences(writer.draft.stack)):
                if entry := stack.get(path):
                    writer.take(path, entry)
                else:
                    writer.draft.set(path, None)
            return self._commit(task, base, writer)

    def add_missing(self, task: str, base: Snapshot, entries: Mapping[str, TreeEntry]) -> Snapshot:
        """`base`, plus those entries of another snapshot whose paths are free.

        Each directory must come before what is in it. The result does not depend on the other snapshot's
        task.
        """
        with self._writer(task, base) as writer:
            files, blocked = {}, set[str]()
            for path, entry in entries.items():
                old = writer.draft.get(path)
                if (blocked and parent_of(path) in blocked) or (old and old.kind != "dir"):
                    blocked.add(path)
                elif not old and entry.pieces and entry.pieces[0].key.startswith(SHARED):
                    files[path] = entry
                elif not old:
                    writer.take(path, entry)
            writer.take_files(files)
            return self._commit(task, base, writer)

    def write_versions(self, task: str, base: Snapshot, files: Mapping[str, Version | None]) -> Snapshot:
        """Copies files and symlinks over whatever is in their way, or removes those given as None.

        As in git, a directory is removed with its last file.
        """
        now = time.time_ns()
        with self._writer(task, base) as writer:
            for path, version in sorted(files.items(), key=lambda item: (item[1] is not None, item[0])):
                parents = [*accumulate(path.split("/")[:-1], "{}/{}".format)]
                if version:
                    for parent in parents:
                        if not is_directory(writer.draft.get(parent)):
                            writer.add(Change(parent, "dir", 0o755, now))
                    writer.add(version.change(path, now))
                elif writer.draft.get(path) and not is_directory(writer.draft.get(path)):
                    for gone in chain([path], takewhile(writer.draft.is_empty, reversed(parents))):
                        writer.add(Change(gone, "gone"))
            return self._commit(task, base, writer)

    def embed(self, snapshot: Snapshot, checkpoint_key: str) -> tuple[Snapshot, dict[str, str]]:
        """The snapshot as that checkpoint names it, and the layers that the checkpoint must hold for it.

        It does not block. Later checkpoints name the layer in this one, and do not repeat it.
        """
        if not embedded.is_unplaced(snapshot.layer):
            return snapshot, {}
        key = f"{checkpoint_key}/{snapshot.id}"
        self._remember(*decode(key, self._objects.fetch(snapshot.layer)))
        return snapshot.model_copy(update={"layer": key}), {snapshot.id: embedded.text_of(snapshot.layer)}

    def load_embedded(self, snapshot: Snapshot, layers: Mapping[str, str] | None) -> None:
        """Take the snapshot's top layer from its checkpoint's `layers`, which saves reading that again."""
        if text := (layers or {}).get(snapshot.id):
            key = snapshot.layer
            self._remember(*decode(key, unpack(self.store, key, embedded.decode_text(text))))

    def changed_paths(self, before: Snapshot, after: Snapshot) -> list[str]:
        """The paths that differ in kind, mode or content, sorted. The cost depends only on the change."""
        return self.tree(after).changed_since(self.tree(before))

    def ignored(self, snapshot: Snapshot) -> Ignored:
        """A test of whether git would leave a path out, by the snapshot's own ignore files and indexes."""
        return Ignored(self.tree(snapshot))

    def tree(self, snapshot: Snapshot) -> Tree:
        return Tree(self._stack(snapshot), self._objects)

    def entry(self, snapshot: Snapshot, path: str) -> TreeEntry | None:
        return self._stack(snapshot).get(path)

    def entries(self, snapshot: Snapshot) -> Mapping[str, TreeEntry]:
        """Every path, sorted."""
        return self._stack(snapshot).flatten()

    def sample(self, snapshot: Snapshot, count: int) -> list[str]:
        """About that many of the paths, from all over the tree."""
        return self._stack(snapshot).sample(count)

    def read(self, snapshot: Snapshot, path: str) -> Iterator[bytes]:
        """A file's content. Symlinks are not followed."""
        entry = self.entry(snapshot, path)
        if not entry or entry.kind != "file":
            raise OutlastError("no_such_file", f"The workspace has no file {path!r}.")
        return self._objects.read(entry.pieces)

    def changes(self, snapshot: Snapshot, since: Snapshot | None = None) -> Iterator[Change]:
        """What turns `since` into `snapshot`: removals, then directories and links, then files."""
        if since is None:
            yield from self._stream(self.entries(snapshot))
        else:
            yield from self.changes_at(snapshot, self.differences(snapshot, since))

    def differences(self, one: Snapshot, other: Snapshot) -> set[str]:
        """The paths whose entries differ in any way, times too. No content is read."""
        return set(self._stack(one).differences(self._stack(other)))

    def changes_at(self, snapshot: Snapshot, paths: Iterable[str]) -> Iterator[Change]:
        """What turns a tree into `snapshot`, if the two differ only at these paths."""
        tree, changed = self.tree(snapshot), set(paths)
        gone = sorted(path for path in changed if not tree.get(path) and tree.is_directory(parent_of(path)))
        # Hard links are made together, and writing in a directory disturbs its mtime.
        groups = {entry.link_group for entry in map(tree.get, changed) if entry} - {""}
        changed.update(tree.stack.links(groups))
        yield from (Change(path, "gone") for path in gone)
        yield from self._stream(tree.with_parents(changed))

    @rare_collections()
    def export(
        self,
        snapshot: Snapshot,
        dest: Path,
        *,
        overwrite: bool = False,
        only: Callable[[str], bool] | None = None,
    ) -> None:
        """Writes the tree, or the paths that `only` picks, into `dest`.

        Unless `overwrite`, it refuses first if something else is in the way.
        """
        tree = self.tree(snapshot)
        entries = tree.with_parents(filter(only, tree.stack.flatten()))
        export_tree(entries, self._stream(entries), self._objects, dest, overwrite)

    def diff(
        self, before: Snapshot, after: Snapshot, skip: Callable[[str], bool] | None = None
    ) -> list[FileDiff]:
        """The files and symlinks that differ as git sees them, sorted, except those that `skip` picks."""
        if before.id == after.id:
            return []
        return list(diff_trees(self.tree(before), self.tree(after), skip))

    def objects(self, snapshot: Snapshot) -> set[str]:
        """The keys of all the objects that the snapshot needs."""
        stack = self._stack(snapshot)
        content = {piece.key for entry in stack.flatten().values() for piece in entry.pieces}
        return content | {layer.key for layer in stack.layers}

    def verify(self, snapshot: Snapshot, checked: set[str] | None = None) -> None:
        """Read every needed object from the store. Keys in `checked` are skipped, and good ones are added."""
        checked = set() if checked is None else checked
        keys = iter(sorted(self.objects(snapshot) - checked))
        while batch := list(islice(keys, 8)):
            list(self._objects.pool.map(self._objects.fetch, batch))
            checked.update(batch)

    def _stream(self, entries: Mapping[str, TreeEntry]) -> Iterator[Change]:
        """The entries must be sorted."""
        files = []
        for path, entry in entries.items():
            if entry.kind == "file":
                files.append((entry.pieces, path, entry))
            else:
                yield Change(path, *entry[:-1])
        files.sort()  # Read in the order of the store, so that each pack is fetched once.
        contents = self._objects.stream(piece for pieces, _, _ in files for piece in pieces)
        for pieces, path, entry in files:
            content = (next(contents),) if len(pieces) == 1 else islice(contents, len(pieces))
            yield Change(path, *entry[:-1], content)
            for _ in content:  # Skip whatever the reader did not read.
                pass

    def _writer(self, task: str, base: Snapshot) -> Writer:
        return Writer(self._objects, task, Draft(base, self._stack(base), self._limits))

    def _commit(self, task: str, base: Snapshot, writer: Writer) -> Snapshot:
        index = writer.finish()
        if not index:
            return base
        below, index = writer.draft.stack.merge(index)
        replaced = {layer.key for layer in writer.draft.stack.layers[len(below.layers) :]}
        fault_point("snapshot.before_write")
        data = writer.seal(index, below, replaced)
        stored = compress(data)
        if self._embeds and len(stored) <= embedded.MAX_EMBEDDED_BYTES:
            key = embedded.unplaced_key(stored, digest(data))
        else:
            key = task_prefix(task) + LAYERS + digest(data)
            self.store.create(key, stored)
        fault_point("snapshot.written")
        for stale in replaced:
            self._layers.drop(stale)
            self._objects.cache.drop(stale)
        top = self._remember(written(key, below.layers, index), data.partition(b"\n")[2])
        return writer.draft.snapshot(LayerStack([*below.layers, top]))

    def _stack(self, snapshot: Snapshot) -> LayerStack:
        if not snapshot.layer:
            return LayerStack([])
        top = self._layers.get(snapshot.layer) or self._load(snapshot.layer)
        cached = {key: self._layers.get(key) for key in top.below}
        loaded = self._objects.pool.map(self._load, [key for key, layer in cached.items() if not layer])
        return LayerStack([*(layer or next(loaded) for layer in cached.values()), top])

    def _load(self, key: str) -> Layer:
        return self._remember(*decode(key, self._objects.fetch(key)))

    def _remember(self, layer: Layer, content: bytes) -> Layer:
        # An unplaced layer needs no cache, since its key holds its bytes.
        if not embedded.is_unplaced(layer.key):
            self._layers.add(layer.key, layer)
            self._objects.cache.add(layer.key, content)
        return layer
