"""Commands that run until they are stopped."""

import asyncio
from contextlib import suppress
from typing import Annotated

from typer import Argument, Option

from outlast.cli import options
from outlast.cli.apps import reloading
from outlast.cli.stack import Services, connected
from outlast.cli.terminal import err, line, show
from outlast.core.projects import Project

AppSource = Annotated[
    str | None,
    Argument(metavar="APP", help="A file or module with agents. By default, one general agent."),
]
Host = Annotated[str, Option(metavar="ADDRESS", help="The address that the desk listens on.")]
Port = Annotated[int, Option(metavar="N", min=0, max=65535, help="The desk's port, or 0 for a free one.")]


async def worker(app: AppSource = None, *, general: options.GeneralOptions) -> None:
    """Serve an app's agents."""
    from outlast.engine.telemetry import configure_logging

    configure_logging()
    project = Project.of_app(general.app_source(app))
    loaded = reloading(project)
    with suppress(asyncio.CancelledError), connected(may_serve=True) as services:
        async with services.main_worker(project, loaded):
            _show_temporal(services)
            await asyncio.Future()


async def dev(app: AppSource = None, port: Port = 8765, *, general: options.GeneralOptions) -> None:
    """Run Temporal with its UI, a worker and the web desk."""
    from outlast import web
    from outlast.engine.telemetry import configure_logging

    configure_logging()
    project = Project.of_app(general.app_source(app))
    loaded = reloading(project)
    with suppress(asyncio.CancelledError), connected(may_serve=True) as services:
        async with services.main_worker(project, loaded):
            _show("Agents", ", ".join(loaded.app.agents))
            _show("Store", services.client.store.url)
            _show_temporal(services)
            await web.serve(services.client, port=port, announce=lambda link: _show("Desk", link))


async def serve(host: Host = "127.0.0.1", port: Port = 8765) -> None:
    """Serve the HTTP API and the web desk."""
    from outlast import web
    from outlast.engine.telemetry import configure_logging

    configure_logging()
    with suppress(asyncio.CancelledError), connected() as services:
        await web.serve(services.client, host=host, port=port, announce=lambda link: _show("Desk", link))


def _show_temporal(services: Services) -> None:
    if services.server:
        _show("Temporal", services.server.address)
        _show("Temporal UI", services.server.ui_url)


def _show(name: str, value: str) -> None:
    show(err, [line((f"{name:<13}", "bold"), value)])
