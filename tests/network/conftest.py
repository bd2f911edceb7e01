from contextlib import ExitStack

import pytest

from tests.support.web_server import WebServer


@pytest.fixture
def new_server(tmp_path_factory):
    with ExitStack() as stack:

        def start(respond=lambda request: b"hello", **options):
            return stack.enter_context(WebServer(tmp_path_factory.mktemp("web"), respond=respond, **options))

        yield start
