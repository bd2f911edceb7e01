"""One span for each attempt at an activity. Needs the `otel` extra.

A task's trace id is a hash of its id. So every worker adds to the same trace, across handoffs, waits and
resumes, and workflow history carries nothing for it.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace import StatusCode
from temporalio import activity
from temporalio.exceptions import ApplicationError

from outlast.core.error_kinds import HELD_ELSEWHERE
from outlast.core.protocol import Step
from outlast.engine.telemetry.logs import current_task


class _TaskIds(RandomIdGenerator):
    def generate_trace_id(self) -> int:
        return int.from_bytes(hashlib.sha256((current_task.get() or "").encode()).digest()[:16])


class Traces:
    def __init__(self) -> None:
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME") or "outlast"})
        self._provider = TracerProvider(resource=resource, id_generator=_TaskIds(), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("outlast")

    @contextmanager
    def span(self, task: str, argument: object) -> Iterator[None]:
        """Ids, numbers and the kind of a failure. An error's message may quote the conversation."""
        info = activity.info()
        attributes: dict[str, str | int] = {
            "outlast.task": task,
            "temporal.workflow_id": info.workflow_id or "",
            "temporal.attempt": info.attempt,
        }
        if isinstance(argument, Step):
            attributes["outlast.after_step"] = argument.after
        with self._tracer.start_as_current_span(
            info.activity_type, attributes=attributes, record_exception=False, set_status_on_exception=False
        ) as span:
            try:
                yield
            except ApplicationError as error:
                if error.type != HELD_ELSEWHERE:
                    span.set_attribute("error.type", error.type or "internal_error")
                    span.set_status(StatusCode.ERROR)
                raise

    def close(self) -> None:
        """Send what is left. Blocking."""
        self._provider.shutdown()
