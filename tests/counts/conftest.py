from collections import Counter

import pytest

from outlast.storage.stores.metering import Metered


@pytest.fixture
def meter(monkeypatch):
    """What all stores of this process have been asked to do."""
    total, count = Counter(), Metered._count

    def count_in_total(store, **amounts):
        total.update(amounts)
        count(store, **amounts)

    monkeypatch.setattr(Metered, "_count", count_in_total)
    # Live output is written only by a step that is slow, which on a busy machine any step may be.
    monkeypatch.setattr("outlast.storage.checkpoints.live.FIRST_WRITE_AFTER_S", 3600)
    return total
