import pytest

from outlast.harnesses import HARNESSES
from tests.support.harnesses import path_with
from tests.support.skips import require


@pytest.fixture
def programs(monkeypatch):
    """Puts both programs on the PATH of the test's workers."""
    require("npm")
    monkeypatch.setenv("PATH", path_with(*HARNESSES))


@pytest.fixture(params=HARNESSES)
def harness(request, programs):
    """Each adapter's class in turn."""
    return HARNESSES[request.param]
