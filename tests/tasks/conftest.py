import threading

import pytest


@pytest.fixture
def gate(deployment):
    """Holds back a scripted reply until it is set, or the test ends."""
    gate = threading.Event()
    yield gate
    gate.set()
