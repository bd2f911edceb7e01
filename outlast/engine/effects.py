"""The one way to perform an action outside the sandbox that cannot be taken back.

Two things make such an action unsafe. A step that started early may yet be dropped, and a worker that was
frozen may have lost its step to another. `Effects.perform` rules out both. A checkpoint needs no such care,
because a late one loses to the first.

`perform` does not make an action happen only once: a retry of the step performs it again. An action that must
not be repeated also needs a mark, which `InFlightCalls.claim` stores.

Steps reach an app's functions and hooks, marks, the network and the sandbox providers through objects that
use `Effects`. Import-linter keeps steps from importing the modules behind those objects.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, ParamSpec, Protocol, TypeVar

from outlast.agents.tools.callbacks import Callback, ask

P = ParamSpec("P")
T = TypeVar("T")


class Checkable(Protocol):
    async def ensure_current(self) -> None:
        """Raise `Outage` if Temporal has given the activity to another worker."""


@dataclass(frozen=True)
class Effects:
    _activity_attempt: Checkable | None = None
    """The activity attempt to check. None outside Temporal, as in `outlast shell`."""
    _confirmed: asyncio.Event | None = None
    """Set once the step's parent is committed and its activity has come. None in an activity's own code."""

    async def perform(self, action: Callable[P, Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
        """Wait until the step is confirmed, check that it is still this worker's, and then act."""
        if self._confirmed:
            await self._confirmed.wait()
        if self._activity_attempt:
            await self._activity_attempt.ensure_current()
        return await action(*args, **kwargs)

    async def call_hook(self, hook: Callback, arguments: Mapping[str, Any], **extras: Any) -> Any:
        """Call an app's hook as an effect. `arguments` are those of the tool call, if the hook is for one."""
        return await self.perform(ask, hook, arguments, **extras)

    def unconfirmed(self) -> "Effects":
        """Effects that do not wait for the step's activity.

        An early step makes its own sandbox with these.
        """
        return Effects(self._activity_attempt)
