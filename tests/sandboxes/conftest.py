"""A fleet of whichever providers a test names with `on`."""

from contextlib import aclosing, nullcontext
from importlib import import_module

import pytest

from outlast.sandboxes.config import Sandbox
from outlast.testing.fleet import Fleet

_SUPPORT = {"docker": "docker", "modal": "modal_server", "e2b": "e2b_server"}


def _environment(kind, tmp_path, live):
    if kind == "local":
        return nullcontext(({}, Sandbox(provider="local")))
    return import_module(f"tests.support.{_SUPPORT[kind]}").provider_environment(tmp_path, live)


@pytest.fixture
async def fleet(request, tmp_path, monkeypatch):
    kind, _, live = request.param.partition("-")
    with _environment(kind, tmp_path, bool(live)) as (variables, config):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        async with aclosing(Fleet(config)) as fleet:
            yield fleet
