"""Keeps another workflow up to date. Parents tell their children this way, and children their parents."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import ValidationError
from temporalio import workflow
from temporalio.exceptions import FailureError

from outlast.core.contracts import explain
from outlast.core.protocol import Wire
from outlast.workflows.dispatch import uninterrupted

W = TypeVar("W", bound=Wire)

INBOX_SIGNAL = "parent_inbox"
HANDOFF_REPORT_SIGNAL = "handoff_report"
CHILD_REPORT_SIGNAL = "child_report"


class Updates:
    """Signals `body()` whenever `facts()` has changed. By default, the body itself is what is compared."""

    def __init__(
        self,
        workflow_id: str,
        signal: str,
        body: Callable[[], object],
        facts: Callable[[], object] | None = None,
        already_sent: object = None,
    ) -> None:
        self._target, self._signal = workflow.get_external_workflow_handle(workflow_id), signal
        self._body, self._facts, self._sent = body, facts or body, already_sent
        self._stopped = False
        self._sending = asyncio.create_task(self._send())

    async def stop(self) -> None:
        """Stop sending, and wait for a signal in flight, so that none arrives after the sender's result."""
        self._stopped = True
        await uninterrupted(self._sending)

    async def _send(self) -> None:
        while True:
            await workflow.wait_condition(lambda: self._stopped or self._facts() != self._sent)
            if self._stopped:
                return
            self._sent = self._facts()
            with suppress(FailureError):  # The other workflow has just closed.
                await self._target.signal(self._signal, self._body())


def parse_update(kind: type[W], body: Any) -> W | None:
    """Parse a signal's body. Returns None if it is malformed.

    Raises if a newer release may have sent it, so that the workflow task is retried on a newer worker.
    """
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        if all(each["type"] in ("extra_forbidden", "literal_error") for each in error.errors()):
            raise
        workflow.logger.warning("Ignored a signal: %s", explain(error))
        return None


async def forward(workflow_id: str, signal: str, body: object) -> None:
    with suppress(FailureError):
        await workflow.get_external_workflow_handle(workflow_id).signal(signal, body)
