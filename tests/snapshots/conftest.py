import os

import pytest

from outlast.storage.snapshots import Snapshots
from outlast.storage.stores import open_store
from tests.support.metering import metered


@pytest.fixture
def store(tmp_path, monkeypatch):
    """A directory store that does not wait for the disk, since these tests write thousands of objects."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    return metered(open_store(str(tmp_path / "store")))


@pytest.fixture
def snapshots(store):
    return Snapshots(store)
