import itertools
from datetime import UTC, datetime

import pytest

from tests.recovery.rig import Rig
from tests.support.deployment import replay_since


@pytest.fixture
async def new_rig(temporal, tmp_path, monkeypatch):
    """Makes deployments, each for an `async with`."""
    temporal.start()
    for name, value in temporal.env.items():
        monkeypatch.setenv(name, value)
    numbers, started = itertools.count(), datetime.now(UTC)
    yield lambda script, **settings: Rig(tmp_path / str(next(numbers)), script, **settings)
    await replay_since(temporal, started)


def pytest_collection_modifyitems(items):
    """Cases that run side by side slow each other down on a busy machine."""
    for item in items:
        if "new_rig" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(600))
