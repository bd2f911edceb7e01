import pytest

from outlast.storage.stores.directory import DirectoryStore
from outlast.storage.stores.s3 import S3Store
from tests.support.metering import Meter


@pytest.fixture
def meter(monkeypatch):
    """What all stores of this process have been asked to do."""
    total = Meter().attach(DirectoryStore, monkeypatch.setattr).attach(S3Store, monkeypatch.setattr)
    # Live output is written only by a step that is slow, which on a busy machine any step may be.
    monkeypatch.setattr("outlast.storage.checkpoints.live.FIRST_WRITE_AFTER_S", 3600)
    return total
