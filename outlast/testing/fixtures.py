"""A pytest plugin for testing your own agents; see docs/guides/testing.md. It needs pytest-asyncio."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack

import pytest
import pytest_asyncio

from outlast.agents.agent import Agent
from outlast.agents.app import App
from outlast.client import Client
from outlast.testing.isolation import destroy_sandboxes, isolated
from outlast.testing.model import Script
from outlast.testing.running import running


@pytest_asyncio.fixture
async def serve(tmp_path_factory: pytest.TempPathFactory) -> AsyncIterator[Callable[..., Awaitable[Client]]]:
    """`await serve(*agents, script=…)` gives a client, with a worker for the agents until the test ends."""

    async def serve(*agents: Agent, script: Script | None = None) -> Client:
        worker = AsyncExitStack()
        client = await worker.enter_async_context(running(*agents, script=script))
        # Only after the worker has stopped, or it would make new ones.
        configs = [agent.sandbox_config for agent in App(agents).agents.values() if agent.uses_sandbox]
        stack.push_async_callback(destroy_sandboxes, client.settings, configs)
        stack.push_async_exit(worker)
        return client

    with isolated(tmp_path_factory.mktemp("outlast")):
        async with AsyncExitStack() as stack:
            yield serve
