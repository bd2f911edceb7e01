import pytest

from outlast.manifests import Manifest
from outlast.manifests.resolve import combine, resolve
from outlast.storage.snapshots import Snapshots
from outlast.storage.stores import open_store


class Bench:
    """A real store, and short ways to resolve into it and look at the result."""

    def __init__(self, url):
        self.store = open_store(url)
        self.snapshots = Snapshots(self.store)

    def resolve(self, entries, task="task", progress=None):
        manifest = entries if isinstance(entries, Manifest) else Manifest(entries)
        return resolve(manifest, task, self.snapshots, self.store, progress)

    def combine(self, agents, tasks, mountable=()):
        return combine("task", self.snapshots, self.store, agents, tasks, mountable)

    def entries(self, resolved):
        return self.snapshots.entries(resolved.snapshot)

    def files(self, resolved):
        return {
            path: b"".join(self.snapshots.read(resolved.snapshot, path))
            for path, entry in self.entries(resolved).items()
            if entry.kind == "file"
        }

    def is_untouched(self):
        return not list(self.store.list(""))


@pytest.fixture
def bench(home):
    return Bench(str(home / "store"))


@pytest.fixture
def s3_bench(s3_url):
    return Bench(s3_url)


def write_tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root
