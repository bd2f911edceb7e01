import pytest

from outlast.temporal import workers


@pytest.fixture
def patient_questions(monkeypatch):
    """A live worker on a busy machine is not taken for a dead one."""
    monkeypatch.setattr(workers, "ANSWER_TIMEOUT", workers.ANSWER_TIMEOUT * 15)
