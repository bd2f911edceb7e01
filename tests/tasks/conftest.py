import threading

import pytest

from outlast.models.exchange import Exchange


@pytest.fixture
def gate(deployment):
    """Holds back a scripted reply until it is set, or the test ends."""
    gate = threading.Event()
    yield gate
    gate.set()


@pytest.fixture
def patient_decisions(monkeypatch):
    """A client waits for the verdict on its decision, however slow the worker is."""
    monkeypatch.setattr("outlast.client.decisions.ANSWER_TIMEOUT_S", 60)


@pytest.fixture
def replies_begin_in_time(monkeypatch):
    """A short time limit cuts a reply only once it has begun, which may take long on a busy machine."""
    deadline = Exchange._deadline
    monkeypatch.setattr(Exchange, "_deadline", lambda self: deadline(self) if self._reader.written else None)
