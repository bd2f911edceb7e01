"""Everything that tasks need, in one process: for scripts, examples and tests."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import TYPE_CHECKING

from outlast.agents.agent import Agent
from outlast.agents.app import App
from outlast.client import Client
from outlast.core.settings import Settings
from outlast.service.worker import serving
from outlast.temporal import embedded, rpc

if TYPE_CHECKING:
    from outlast.testing import Script


@asynccontextmanager
async def running(
    *agents: Agent, task_queue: str | None = None, script: "Script | None" = None
) -> AsyncIterator[Client]:
    """A client, with a worker for `agents`, and the embedded Temporal server unless another is configured.

    Tasks that are under way when the block ends go on when their queue is next served.

    Args:
        task_queue: By default, `OUTLAST_TASK_QUEUE`. Workers that share a queue must have the same agents.
        script: Answer from this script in place of OpenAI. The queue's name then ends in `-scripted`,
            so that no real task gets a scripted reply.
    """
    settings = Settings.load()
    queue = task_queue or settings.task_queue
    async with AsyncExitStack() as stack:
        if script is not None:
            from outlast.testing import ScriptedModel

            model = stack.enter_context(ScriptedModel(script, record=False))
            stack.enter_context(_environment(model.env))
            queue += "-scripted"
        if not rpc.is_configured():
            await asyncio.to_thread(stack.enter_context, embedded.shared(settings.home))
        settings = settings.model_copy(update={"task_queue": queue})
        await stack.enter_async_context(serving(App(agents) if agents else App(), settings))
        yield Client(settings)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
