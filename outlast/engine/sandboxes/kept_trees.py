"""Speeds up a restore with a kept tree: the files of an earlier sandbox, which a provider has kept on disk.

This module says which snapshot such a tree holds, and how much work it would save a new sandbox.
"""

import json
from dataclasses import asdict, dataclass
from functools import partial

from outlast.agents.agent import Agent
from outlast.core.error_kinds import CORRUPT_OBJECT
from outlast.core.errors import OutlastError
from outlast.core.text import digest
from outlast.sandboxes.guest_client import FromKept
from outlast.sandboxes.provider import KeptTree
from outlast.storage.snapshots import Snapshot, Snapshots

MIN_PATHS, MIN_BYTES = 1000, 32 * 2**20
"""A workspace below both sizes is restored about as quickly as a kept tree is checked."""
SAMPLED_PATHS = 64
BYTES_A_PATH = 32 * 2**10
"""Making a path takes about as long as restoring this much content."""
REMOVAL = 0.5
"""What removing a path costs, as a share of making it."""


@dataclass
class _Label:
    family: str
    snapshot: str
    sample: dict[str, str]
    """The hashes of some entries, by path.

    They show how alike two snapshots are without reading the kept one.
    """


class Restore:
    """The restore of one workspace into a new sandbox of one agent. Blocking."""

    def __init__(self, snapshots: Snapshots, workspace: Snapshot, agent: Agent) -> None:
        self._snapshots, self._workspace = snapshots, workspace
        # A restore fills in the placeholders of the agent's own secrets, so other secrets give other files.
        self._family = digest(repr([snapshots.store.url, sorted(agent.plain_secrets)]), 16)
        self.is_large = _paths(workspace) >= MIN_PATHS or workspace.bytes >= MIN_BYTES

    def is_far_from(self, other: Snapshot) -> bool:
        """Whether it takes long to turn that snapshot into the workspace."""
        if not self.is_large:
            return False
        tree = self._snapshots.tree(self._workspace)
        entries = [*filter(None, map(tree.get, self._snapshots.differences(self._workspace, other)))]
        return len(entries) >= MIN_PATHS or sum(entry.size for entry in entries) >= MIN_BYTES

    def label(self) -> str:
        sample = {path: self._hash(path) for path in self._snapshots.sample(self._workspace, SAMPLED_PATHS)}
        return json.dumps(asdict(_Label(self._family, self._workspace.model_dump_json(), sample)))

    def rank(self, tree: KeptTree) -> float:
        """The work that the tree would spare, in bytes restored. Less than zero if it would add work."""
        if not (label := self._read(tree)) or not label.sample:
            return 0
        spared = 0.0
        for path, hashed in label.sample.items():
            if path in tree.missing:
                continue
            entry = self._snapshots.entry(self._workspace, path)
            is_same = entry and self._hash(path) == hashed
            spared += BYTES_A_PATH + entry.size if entry and is_same else -REMOVAL * BYTES_A_PATH
        return spared / len(label.sample) * _paths(Snapshot.model_validate_json(label.snapshot))

    def from_kept(self, tree: KeptTree) -> FromKept | None:
        """How to turn the kept tree into the workspace.

        None if its snapshot cannot be read, as after `gc`.
        """
        if not (label := self._read(tree)):
            return None
        held = Snapshot.model_validate_json(label.snapshot)
        try:
            paths = self._snapshots.differences(self._workspace, held) | tree.missing
        except OutlastError as error:
            if error.kind != CORRUPT_OBJECT:
                raise
            return None
        return FromKept(tree.label, partial(self._snapshots.changes_at, self._workspace, paths))

    def _read(self, tree: KeptTree) -> _Label | None:
        try:
            label = _Label(**json.loads(tree.label))
        except (TypeError, ValueError):
            return None  # Another release wrote this label.
        return label if label.family == self._family else None

    def _hash(self, path: str) -> str:
        return digest(ascii(self._snapshots.entry(self._workspace, path)), 8)


def _paths(snapshot: Snapshot) -> int:
    return snapshot.files + snapshot.directories
