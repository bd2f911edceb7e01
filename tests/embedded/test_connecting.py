"""Connecting to Temporal."""

import asyncio

import pytest

from outlast.core.errors import Outage, OutlastError
from outlast.core.settings import Settings
from outlast.temporal import rpc


async def test_a_cancel_that_comes_as_the_connection_is_made_is_not_lost(monkeypatch):
    """A command cancels its standby worker when its task ends, and then waits for it to stop."""

    async def connect(**options):
        connecting.cancel()

    async def start_worker():
        await rpc.connect(Settings.load())
        await asyncio.sleep(0)

    monkeypatch.setenv("TEMPORAL_ADDRESS", "127.0.0.1:1")
    monkeypatch.setattr(rpc.Client, "connect", connect)
    connecting = asyncio.create_task(start_worker())

    with pytest.raises(asyncio.CancelledError):
        await connecting


async def test_a_missing_namespace_is_an_outage_once_it_has_been_found(deployment):
    """A server that has just restarted may call a namespace missing, and a task's watcher must go on."""
    deployment.setenv(TEMPORAL_NAMESPACE="never-made")
    temporal = await deployment.client.temporal()
    with pytest.raises(OutlastError, match=r"Namespace never-made is not found\. Create it"):
        await rpc.describe(temporal, "task")

    with rpc.explained(temporal):
        pass  # This stands for a request that the server answered.
    with pytest.raises(Outage, match="Namespace never-made is not found"):
        await rpc.describe(temporal, "task")
