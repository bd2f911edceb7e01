from contextlib import ExitStack

import pytest

from tests.network.rig import Rig
from tests.support import docker
from tests.support.web_server import WebServer


@pytest.fixture
def new_server(tmp_path_factory):
    with ExitStack() as stack:

        def start(respond=lambda request: b"hello", **options):
            return stack.enter_context(WebServer(tmp_path_factory.mktemp("web"), respond=respond, **options))

        yield start


@pytest.fixture
async def rig(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        yield Rig(tmp_path, stack)


@pytest.fixture(params=["local", "docker"])
def provider(request, deployment):
    deployment.configure(sandbox=request.param)
    if request.param == "docker":
        deployment.configure(docker_image=docker.image_with_tools())
    return request.param
