"""Everything that tasks need, in one process: for scripts, examples and tests."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from outlast.agents.agent import Agent
from outlast.agents.app import App
from outlast.agents.pull_requests import PullRequests
from outlast.client import Client
from outlast.core.projects import Project
from outlast.core.settings import Settings
from outlast.service.worker import serving
from outlast.temporal import embedded, rpc
from outlast.testing.model import Script, ScriptedModel


@asynccontextmanager
async def running(
    *agents: Agent | PullRequests, task_queue: str | None = None, script: Script | None = None
) -> AsyncIterator[Client]:
    """A client, with a worker for `agents`, and the embedded Temporal server unless another is configured.

    Tasks that are under way when the block ends go on when their queue is next served.

    Args:
        task_queue: By default, `OUTLAST_TASK_QUEUE`. With neither, on the embedded server, the program
            is a project with a queue of its own.
        script: Answer from this script in place of every agent's model. The queue's name then ends in
            `-scripted`, so that no real task gets a scripted reply.
    """
    settings = Settings.load()
    queue = task_queue or settings.task_queue
    async with AsyncExitStack() as stack:
        if script is not None:
            model = stack.enter_context(ScriptedModel(script, record=False))
            settings = settings.model_copy(update={"script_url": model.url})
            queue += "-scripted"
        if not rpc.is_configured():
            await asyncio.to_thread(stack.enter_context, embedded.shared(settings.home))
            if not (task_queue or {"task_queue", "project"} & settings.model_fields_set):
                settings = _as_own_project(settings)
        settings = settings.model_copy(update={"task_queue": queue})
        await stack.enter_async_context(serving(App(agents) if agents else App(), settings))
        yield Client(settings)


def _as_own_project(settings: Settings) -> Settings:
    project = Project.of_this_program()
    if not Project.load(settings.home, project.name):  # Or the script has been served as an app, too.
        project.save(settings.home)
    return settings.model_copy(update={"project": project.name})
