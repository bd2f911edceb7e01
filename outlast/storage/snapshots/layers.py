"""A snapshot is a stack of layers. Each holds the paths that differ from the layers below it."""

import json
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, takewhile
from typing import Any

from outlast.core.collector import rare_collections
from outlast.storage.snapshots.changes import CHUNK_BYTES
from outlast.storage.snapshots.contracts import Piece, TreeEntry
from outlast.storage.snapshots.embedded import is_unplaced

FAN_IN = 16
INLINE = ""
"""In a layer that is being written, this stands for the layer's own key."""

Index = dict[str, TreeEntry | None]
"""None marks a path as removed."""


@dataclass(frozen=True)
class Layer:
    key: str
    below: list[str]
    """The keys of the rest of the stack, bottom first."""
    index: Index
    """In order of path."""

    @cached_property
    def chunks(self) -> dict[str, Piece]:
        return {piece.key: piece for entry in self.large_files for piece in entry.pieces}

    @cached_property
    def large_files(self) -> list[TreeEntry]:
        return [entry for entry in self.index.values() if entry and entry.size > CHUNK_BYTES]

    @cached_property
    def linked(self) -> list[str]:
        return [path for path, entry in self.index.items() if entry and entry.link_group]

    @cached_property
    def _paths(self) -> list[str]:
        return list(self.index)

    def inside(self, directory: str) -> list[str]:
        return paths_inside(self._paths, directory)


def paths_inside(paths: list[str], directory: str) -> list[str]:
    """Those of the sorted paths that lie below the directory."""
    # "0" is the character after "/".
    return paths[bisect_left(paths, directory + "/") : bisect_left(paths, directory + "0")]


def encode(below: Sequence[Layer], index: Index, content: bytes) -> bytes:
    keys: dict[str, int] = {}
    rows: list[tuple[Any, ...]] = []
    for path in sorted(index):
        if (entry := index[path]) is None:
            rows.append((path,))
        else:
            pieces = [(keys.setdefault(key, len(keys)), offset, size) for key, offset, size in entry.pieces]
            rows.append((path, *entry[:-1], pieces))
    head = {"below": [layer.key for layer in below], "objects": list(keys), "entries": rows}
    return json.dumps(head, separators=(",", ":"), check_circular=False).encode() + b"\n" + content


def written(key: str, below: Sequence[Layer], index: Index) -> Layer:
    """The layer that `decode` would return for these contents, built without parsing."""

    def placed(entry: TreeEntry | None) -> TreeEntry | None:
        if entry and entry.pieces and entry.pieces[0].key == INLINE:
            return entry._replace(pieces=(entry.pieces[0]._replace(key=key),))
        return entry

    return Layer(key, [layer.key for layer in below], {path: placed(index[path]) for path in sorted(index)})


@rare_collections()
def decode(key: str, data: bytes) -> tuple[Layer, bytes]:
    """The layer and its inline content."""
    line, _, content = data.partition(b"\n")
    head = json.loads(line)
    keys = [name or key for name in head["objects"]]
    index: Index = {}
    new = tuple.__new__  # The constructors of named tuples would take a third of the time.
    for row in head["entries"]:
        path = row.pop(0)
        if row:
            row[-1] = tuple([new(Piece, (keys[number], offset, size)) for number, offset, size in row[-1]])
        index[path] = new(TreeEntry, row) if row else None
    return Layer(key, head["below"], index), content


class LayerStack:
    """The layers of one snapshot, bottom first. Only `flatten` takes time in proportion to the whole tree."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = layers

    def get(self, path: str) -> TreeEntry | None:
        for layer in reversed(self.layers):
            if path in layer.index:
                return layer.index[path]
        return None

    def inside(self, directory: str) -> Iterator[str]:
        """Every path below the directory that a layer mentions, removed or not."""
        for layer in self.layers:
            yield from layer.inside(directory)

    def chunk(self, key: str) -> Piece | None:
        return next((layer.chunks[key] for layer in self.layers if key in layer.chunks), None)

    def split_chunks(self) -> Iterator[tuple[Piece, ...]]:
        """The last chunks of large files that are stored in several pieces, the newest first."""
        for layer in reversed(self.layers):
            for entry in layer.large_files:
                if len(pieces := entry.pieces[entry.size // CHUNK_BYTES :]) > 1:
                    yield pieces

    def differences(self, other: "LayerStack") -> list[str]:
        """The paths whose entries differ. Only the layers that the two do not share are gone through."""
        shared = 0
        for mine, others in zip(self.layers, other.layers, strict=False):
            if mine.key != others.key:
                break
            shared += 1
        ours, theirs = _joined(self.layers[shared:]), _joined(other.layers[shared:])
        # Most paths of two large, separate stacks are equal, so they are ruled out with one look-up each.
        unlike = [path for path, entry in ours.items() if entry is None or theirs.get(path) != entry]
        return [
            path for path in chain(unlike, theirs.keys() - ours.keys()) if self.get(path) != other.get(path)
        ]

    def sample(self, count: int) -> list[str]:
        mentioned = chain.from_iterable(layer.index for layer in self.layers)
        step = max(1, sum(len(layer.index) for layer in self.layers) // count)
        return [path for path in islice(mentioned, 0, None, step) if self.get(path)]

    def links(self, groups: set[str]) -> Iterator[str]:
        """The paths in these groups of hard links."""
        for layer in self.layers if groups else ():
            for path in layer.linked:
                if (entry := self.get(path)) and entry.link_group in groups:
                    yield path

    def flatten(self) -> dict[str, TreeEntry]:
        """Every path, in an order that puts a directory before what is in it."""
        merged = _joined(self.layers)
        return {path: entry for path in sorted(merged) if (entry := merged[path])}

    def merge(self, index: Index) -> tuple["LayerStack", Index]:
        """Folds top layers into a new index, and returns it with the stack that remains below it.

        A tier is a size class, each `FAN_IN` times the last. The index absorbs layers of smaller tiers, and
        those of its own tier once they number `FAN_IN`. So stacks stay short, and an entry is rewritten only
        a few times.
        """
        layers = list(self.layers)
        # An unplaced layer is not stored anywhere, so no other layer can name it.
        if layers and is_unplaced(layers[-1].key):
            index = layers.pop().index | index
        while layers:
            tier = _tier(index)
            top = list(takewhile(lambda layer: _tier(layer.index) <= tier, reversed(layers)))  # noqa: B023
            if not top or (len(top) + 1 < FAN_IN and _tier(top[0].index) == tier):
                break
            for _ in range(len(top) if _tier(top[0].index) == tier else 1):
                index = layers.pop().index | index
        rest = LayerStack(layers)
        return rest, {path: entry for path, entry in index.items() if entry or rest.get(path)}


def _joined(layers: Sequence[Layer]) -> Index:
    joined: Index = {}
    for layer in layers:
        joined.update(layer.index)
    return joined


def _tier(index: Mapping[str, object]) -> int:
    tier = 0
    while len(index) >= FAN_IN ** (tier + 1):
        tier += 1
    return tier
