"""The workspace as the model is first shown it: a tree of bounded size, with the manifest's descriptions."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from outlast.core.text import preview
from outlast.manifests.paths import parents, quoted
from outlast.sandboxes.provider import WORKSPACE
from outlast.storage.checkpoints.manifest import StoredMount
from outlast.storage.snapshots import TreeEntry
from outlast.storage.snapshots.layers import paths_inside

HEADING = "The workspace starts as follows."
MAX_PATHS = 100
MAX_SIBLINGS = 40
MAX_CHARACTERS = 12_000
MAX_NAME_CHARACTERS = 80
MAX_DESCRIPTION_BYTES = 500
UNOPENED = {".git", ".hg", ".venv", "venv", "node_modules", "__pycache__"}


def outline(
    entries: Mapping[str, TreeEntry], descriptions: Mapping[str, str], mounts: Sequence[StoredMount]
) -> str:
    tree = _Tree(entries, descriptions, mounts)
    paths = tree.by_importance()
    while len(text := "\n".join([HEADING, *tree.lines("", set(paths))])) > MAX_CHARACTERS:
        del paths[-max(1, len(paths) // 10) :]
    return text


class _Tree:
    def __init__(
        self, entries: Mapping[str, TreeEntry], descriptions: Mapping[str, str], mounts: Sequence[StoredMount]
    ) -> None:
        self.descriptions = descriptions
        self.mounts = {mount.path: mount for mount in mounts}
        directories = (directory for path in self.mounts for directory in [*parents(path), path])
        self.entries = {**entries, **dict.fromkeys(directories, TreeEntry("dir", 0, 0))}
        self.paths = sorted(self.entries)
        self.children = cache(self._children)

    def inside(self, directory: str) -> list[str]:
        return paths_inside(self.paths, directory) if directory else self.paths

    def _children(self, directory: str) -> list[str]:
        """A directory's children, with directories first. They are found lazily, as the tree may be large."""
        children = [path for path in self.inside(directory) if path.find("/", len(directory) + 1) < 0]
        return sorted(children, key=lambda path: self.entries[path].kind != "dir")

    def by_importance(self) -> list[str]:
        """The paths to show, each after its parent: what the manifest points out, then level by level."""
        chosen: dict[str, None] = {}
        for path in [*self.mounts, *self.descriptions]:
            if path in self.entries:
                chosen.update(dict.fromkeys([*parents(path), path]))
        level = [""]
        while level and len(chosen) < MAX_PATHS:
            opened = [path for path in level if path.rpartition("/")[2] not in UNOPENED]
            level = []
            # Small directories first, so that one large one does not crowd the others out.
            for directory in sorted(opened, key=lambda path: len(self.children(path))):
                siblings = self.children(directory)[:MAX_SIBLINGS]
                if not directory or len(chosen) + len(siblings) <= MAX_PATHS:
                    chosen.update(dict.fromkeys(siblings))
                    level += siblings
        return list(chosen)[: 2 * MAX_PATHS]

    def lines(self, path: str, chosen: set[str], indent: str = "") -> Iterator[str]:
        children = [child for child in self.children(path) if child in chosen]
        line = indent + (_name(path) if path else WORKSPACE)
        kind = self.entries[path].kind if path else "dir"
        if mount := self.mounts.get(path):
            line += f"/ (live mount, {'read-only' if mount.read_only else 'writable'}, not checkpointed)"
        elif kind == "dir" and children:
            line += "/"
        elif kind == "dir":
            files = sum(self.entries[inner].kind != "dir" for inner in self.inside(path))
            line += f"/ ({files:,} file{'s' * (files != 1)})"
        elif kind != "file":
            line += f" ({kind})"
        if description := self.descriptions.get(path):
            line += f"  # {preview(description, MAX_DESCRIPTION_BYTES)}"
        yield line
        for child in children:
            yield from self.lines(child, chosen, indent + "  ")
        if children and (hidden := len(self.children(path)) - len(children)):
            yield f"{indent}  … and {hidden:,} more"


def _name(path: str) -> str:
    name = path.rpartition("/")[2]
    return quoted(name if len(name) <= MAX_NAME_CHARACTERS else name[:MAX_NAME_CHARACTERS] + "…")
