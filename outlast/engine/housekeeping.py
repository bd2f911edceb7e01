"""What a worker does beside its steps: check that it can work, and clear up after tasks."""

import asyncio
import logging
from collections.abc import Iterable
from functools import partial

from temporalio.client import Client

from outlast.agents.agent import Agent
from outlast.core.errors import Error, OutlastError
from outlast.core.protocol import Options
from outlast.engine import webhooks
from outlast.engine.runtime import Runtime
from outlast.engine.sandboxes.network import Networks
from outlast.engine.sweep import Sweeper
from outlast.sandboxes.provider import Provider
from outlast.sandboxes.registry import Providers
from outlast.temporal import rpc

logger = logging.getLogger(__name__)


async def check_ready(runtime: Runtime) -> None:
    for agent in runtime.app.agents.values():
        runtime.models.check(agent.model_config, web_search=agent.web_search)
    if runtime.settings.webhook_url:
        webhooks.signer(runtime.settings)
    providers, agents = runtime.sandboxes.providers, runtime.app.agents.values()
    checks = [
        each.check() for each in validated_providers(providers, agents, runtime.networks.temporal_address)
    ]
    models = [agent.model_config for agent in agents]
    await asyncio.gather(asyncio.to_thread(runtime.models.warm, models), *checks)


async def keep_house(client: Client, runtime: Runtime, options: Options) -> None:
    every_s, sweeper = runtime.settings.sweep_every_s, Sweeper(runtime, partial(rpc.open_status, client))
    while True:
        await runtime.evict_sessions()
        for provider in list(runtime.sandboxes.providers.opened):
            try:
                await sweeper.sweep(provider)
            except Error as error:
                logger.warning("Sandboxes on %s could not be swept: %s", provider, error)
            except Exception:
                logger.exception("Sandboxes on %s could not be swept", provider)
        await asyncio.sleep(every_s)
        options.search_attributes = options.search_attributes or await rpc.has_search_attributes(client)


def validated_providers(
    providers: Providers, agents: Iterable[Agent], temporal_address: str = ""
) -> set[Provider]:
    """The providers that the agents use. Raises if one refuses an agent's sandbox or network settings."""
    used = set()
    for agent in agents:
        if agent.uses_sandbox:
            try:
                used.add(provider := providers.validated(agent.sandbox_config))
                Networks(provider.settings, providers, temporal_address).validate(agent)
            except OutlastError as error:
                raise OutlastError(error.kind, f"Agent {agent.name!r}: {error}") from None
    return used
