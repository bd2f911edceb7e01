import pytest

from outlast.core.settings import Settings
from outlast.sandboxes import open_provider
from tests.support.e2b_server import E2BServer
from tests.support.modal_server import ModalServer

SERVERS = {"modal": ModalServer, "e2b": E2BServer}


@pytest.fixture(params=SERVERS)
def kind(request):
    return request.param


@pytest.fixture
def server(kind, tmp_path, monkeypatch):
    pytest.importorskip(kind)
    with SERVERS[kind]() as server:
        for name, value in server.variables(tmp_path).items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def new_provider(kind, server):
    """Another worker's provider."""
    return lambda deployment="ours": open_provider(kind, Settings(), deployment)


@pytest.fixture
def provider(new_provider):
    return new_provider()


@pytest.fixture
def relay(kind, server, monkeypatch):
    """Puts a program of the test's choice in the relay's place, so that it sees a channel's raw bytes."""
    module = {"modal": "modal", "e2b": "e2b_channel"}[kind]

    def use(*argv):
        monkeypatch.setattr(f"outlast.sandboxes.providers.{module}.relay_command", lambda: list(argv))

    return use
