"""What a worker does beside its steps: check that it can work, and clear up after tasks."""

import asyncio
import logging
from functools import partial

from temporalio.client import Client

from outlast.core.errors import Outage, OutlastError
from outlast.core.protocol import Options
from outlast.core.settings import ProviderName
from outlast.engine import webhooks
from outlast.engine.runtime import Runtime
from outlast.engine.sandboxes.profile import provider_of
from outlast.engine.sandboxes.sweep import sweep
from outlast.temporal import rpc

logger = logging.getLogger(__name__)

FORGET_IDLE_AFTER_S = 600


async def check_ready(runtime: Runtime) -> None:
    for agent in runtime.app.agents.values():
        runtime.models.check(agent.model_config)
    if runtime.settings.webhook_url:
        webhooks.signer(runtime.settings)
    checks = [runtime.sandboxes.provider(name).check() for name in _providers(runtime)]
    await asyncio.gather(asyncio.to_thread(runtime.models.warm), *checks)


async def keep_house(client: Client, runtime: Runtime, options: Options) -> None:
    every_s, status_of = runtime.settings.sweep_every_s, partial(rpc.open_status, client)
    while True:
        runtime.checkpoints.forget_idle(FORGET_IDLE_AFTER_S)
        runtime.in_flight.forget_idle(6 * FORGET_IDLE_AFTER_S)
        for provider in _providers(runtime) | runtime.sandboxes.providers_used:
            try:
                await runtime.sandboxes.forget_idle(FORGET_IDLE_AFTER_S)
                await sweep(runtime.sandboxes, provider, runtime.store, status_of, busy_within_s=every_s / 2)
            except (Outage, OutlastError) as error:
                logger.warning("Sandboxes on %s could not be swept: %s", provider, error)
            except Exception:
                logger.exception("Sandboxes on %s could not be swept", provider)
        await asyncio.sleep(every_s)
        options.search_attributes = options.search_attributes or await rpc.has_search_attributes(client)


def _providers(runtime: Runtime) -> set[ProviderName]:
    agents = runtime.app.agents.values()
    return {provider_of(agent, runtime.settings) for agent in agents if agent.uses_sandbox}
