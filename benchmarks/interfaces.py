"""Times one feature three ways: through a new `Client`, through a command, and over HTTP."""

import os
import secrets
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Self
from unittest.mock import patch

import httpx2

from benchmarks.contenders import Outlast
from benchmarks.processes import shell, timed
from benchmarks.results import ROOT, Result, duration
from benchmarks.rig import Rig
from outlast import Client
from tests.support.servers import HOST, free_port

WAYS = ("`Client`", "Command", "HTTP")
Rows = dict[str, list[str]]
"""By feature, the time that each of the ways took."""


@dataclass
class Feature:
    """A way that the feature lacks is left empty."""

    call: Callable[[Client], Awaitable[object]] | None
    command: str = ""
    route: str = ""
    body: dict[str, Any] | None = None
    """Makes the request a POST."""
    until_ended: str = ""
    """A task whose end is part of the time."""


@dataclass
class Interfaces:
    rig: Rig
    outlast: Outlast
    http: httpx2.AsyncClient

    @classmethod
    async def start(cls, rig: Rig, **variables: str) -> Self:
        """Start a worker with these variables, and an API server."""
        outlast, port, token = await Outlast.warmed_up(rig, **variables), free_port(), secrets.token_hex()
        place = {"OUTLAST_HOME": str(outlast.settings.home), "OUTLAST_STORE": outlast.settings.store_url}
        rig.cleanup.enter_context(patch.dict(os.environ, place, OUTLAST_TASK_QUEUE=outlast.queue))
        serve = [sys.executable, "starter.py", "serve", "--port", str(port)]
        await rig.start(serve, ready="Desk", OUTLAST_TOKENS=f"bench:{token}")
        http = httpx2.AsyncClient(
            base_url=f"http://{HOST}:{port}/api/", headers={"Authorization": f"Bearer {token}"}, timeout=600
        )
        return cls(rig, outlast, await rig.cleanup.enter_async_context(http))

    async def time(self, feature: Feature) -> list[str]:
        return [await self._time(feature, way) for way in WAYS]

    async def time_anew(self, set_up: Callable[[], Awaitable[Feature]]) -> list[str]:
        """For a feature that changes what it acts on. `set_up` runs before each way, and is not timed."""
        times, feature = [], await set_up()
        for way in WAYS:
            if any(times) and self._has(feature, way):
                feature = await set_up()
            times.append(await self._time(feature, way))
        return times

    async def _time(self, feature: Feature, way: str) -> str:
        return duration(await timed(self._use(feature, way))) if self._has(feature, way) else ""

    def _has(self, feature: Feature, way: str) -> bool:
        return bool((feature.call, feature.command, feature.route)[WAYS.index(way)])

    async def _use(self, feature: Feature, way: str) -> None:
        if way == "Command":
            line = f"{sys.executable} {ROOT / 'starter.py'} {feature.command} >/dev/null 2>../log"
            await shell(f"mkdir here; cd here; {line} || {{ cat ../log; false; }}", self.rig.new_directory())
        elif way == "HTTP":
            method = "GET" if feature.body is None else "POST"
            (await self.http.request(method, feature.route, json=feature.body)).raise_for_status()
        elif feature.call:
            await feature.call(Client(self.outlast.settings))
        if feature.until_ended:
            await self.outlast.client.wait(feature.until_ended)


def side_by_side(usual: Rows, large: Rows, scale: int) -> Result:
    heading = ["", *WAYS, *(f"{way}, x{scale}" for way in WAYS)]
    return Result(table=[heading, *([name, *usual[name], *large[name]] for name in usual)])
