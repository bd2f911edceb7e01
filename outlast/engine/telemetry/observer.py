"""A worker's telemetry, as one Temporal interceptor."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from temporalio.exceptions import ApplicationError
from temporalio.worker import (
    ActivityInboundInterceptor,
    ExecuteActivityInput,
    Interceptor,
)

from outlast.core.contracts import Status
from outlast.engine.telemetry.logs import current_task
from outlast.engine.telemetry.metrics import Metrics, MetricsSettings, temporal_runtime

if TYPE_CHECKING:
    from outlast.engine.telemetry.traces import Traces

logger = logging.getLogger(__name__)


class Observer(Interceptor):
    """This must be the first interceptor.

    With metrics and traces off, it only notes the task's id for logs.
    """

    def __init__(self, secrets: Callable[[], Iterable[str]]) -> None:
        address = MetricsSettings.load().metrics_address
        self.temporal_runtime = temporal_runtime(address)
        self.metrics = Metrics(self.temporal_runtime.metric_meter) if address else None
        self.traces = _traces(secrets)

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Observed(next, self)

    async def close(self) -> None:
        if self.traces:
            await asyncio.to_thread(self.traces.close)


class _Observed(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, observer: Observer) -> None:
        super().__init__(next)
        self._metrics, self._traces = observer.metrics, observer.traces

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        argument = input.args[0]
        current_task.set(argument.task)  # Each activity has a context of its own.
        try:
            with (
                self._traces.activity(argument.task, argument, input.headers)
                if self._traces
                else nullcontext()
            ):
                result = await self.next.execute_activity(input)
        except ApplicationError as error:
            if self._metrics and not error.non_retryable:
                self._metrics.retry(error.type or "internal_error")
            raise
        if isinstance(result, Status):  # Only `end_task` returns a status.
            logger.info("Ended: %s%s", result.state, f" ({result.error.kind})" if result.error else "")
            if self._metrics:
                self._metrics.ended(result.state)
        return result


def _traces(secrets: Callable[[], Iterable[str]]) -> "Traces | None":
    if not (
        os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    ):
        return None
    try:
        from outlast.engine.telemetry.traces import Traces
    except ImportError:
        logger.warning("An OTLP endpoint is set, but no traces are sent: install the extra `otel`")
        return None
    return Traces(secrets)
