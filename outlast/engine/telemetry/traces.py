"""Spans for agents, model requests, tool calls and activities. Needs the `otel` extra.

An agent's work outlasts any worker, so no process can keep its span open. That span's ids are hashes instead.
Every worker puts its spans under those ids, and the worker that sees the agent end sends the span.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import NonRecordingSpan, SpanContext, SpanKind, StatusCode, TraceFlags
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadConverter
from temporalio.exceptions import ApplicationError

from outlast.core.contracts import Usage
from outlast.core.conversation import Reply, ToolCall
from outlast.core.error_kinds import HELD_ELSEWHERE, INTERNAL_ERROR
from outlast.core.errors import Error
from outlast.core.protocol import StepInput
from outlast.core.text import clip, mask, preview
from outlast.engine.telemetry import genai
from outlast.engine.telemetry.genai import Attributes
from outlast.engine.telemetry.logs import current_task
from outlast.engine.telemetry.propagation import CALLER_HEADER, TRACE_HEADER
from outlast.engine.telemetry.tracer import Span, Tracer
from outlast.models.base import CompletionRequest
from outlast.models.endpoint import Endpoint
from outlast.storage.checkpoints.checkpoint import CallResult
from outlast.storage.checkpoints.loaded import LoadedCheckpoint

MAX_CONTENT_CHARACTERS = 16_000

_caller: ContextVar[Context] = ContextVar("caller")
"""The trace context of whoever started the task. An early step inherits it from the activity before."""


class _Ids(RandomIdGenerator):
    next_span_id: int | None = None

    def generate_trace_id(self) -> int:
        return _hashed(current_task.get() or "", 16)

    def generate_span_id(self) -> int:
        chosen, self.next_span_id = self.next_span_id, None
        return chosen or super().generate_span_id()


class Traces(Tracer):
    is_on = True

    def __init__(self, secrets: Callable[[], Iterable[str]]) -> None:
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME") or "outlast"})
        self._ids = _Ids()
        self._provider = TracerProvider(resource=resource, id_generator=self._ids, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("outlast")
        self._secrets = secrets
        self._show = self._masked if genai.wants_content() else None

    @contextmanager
    def activity(self, task: str, argument: object, headers: Mapping[str, Payload]) -> Iterator[None]:
        info = activity.info()
        attributes: Attributes = {
            "outlast.task": task,
            "temporal.workflow_id": info.workflow_id or "",
            "temporal.attempt": info.attempt,
        }
        if isinstance(argument, StepInput):
            attributes["outlast.after_step"] = argument.after
        _caller.set(_context_in(headers.get(CALLER_HEADER)))
        parent = _context_in(headers.get(TRACE_HEADER))
        with _running(self._tracer.start_span(info.activity_type, parent, attributes=attributes)) as span:
            try:
                yield
            except ApplicationError as error:
                if error.type != HELD_ELSEWHERE:
                    _fail(span, error.type or INTERNAL_ERROR)
                raise
            finally:
                span.end()

    @contextmanager
    def chat(self, head: LoadedCheckpoint, endpoint: Endpoint) -> Iterator[Span]:
        with self._in_agent(
            head, "chat", endpoint.model, SpanKind.CLIENT, genai.of_endpoint(endpoint)
        ) as span:
            yield span

    @contextmanager
    def tool(self, head: LoadedCheckpoint, call: ToolCall) -> Iterator[Span]:
        attributes: Attributes = {
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": preview(call.id),
        }
        if self._show:
            attributes["gen_ai.tool.call.arguments"] = self._show(call.arguments)
        with self._in_agent(head, "execute_tool", call.name, SpanKind.INTERNAL, attributes) as span:
            yield span

    def agent_ended(self, head: LoadedCheckpoint, error: str | None = None) -> None:
        state = head.checkpoint.state
        self._ids.next_span_id = _agent_span_id(head)
        span = self._tracer.start_span(
            f"invoke_agent {state.agent}",
            _caller.get(Context()),
            attributes=_common(head, "invoke_agent"),
            start_time=int((state.agent_since or head.request.at).timestamp() * 1e9),
        )
        if error:
            _fail(span, error)
        span.end()

    def close(self) -> None:
        """Send what is left. Blocking."""
        self._provider.shutdown()

    @contextmanager
    def _in_agent(
        self, head: LoadedCheckpoint, operation: str, target: str, kind: SpanKind, attributes: Attributes
    ) -> Iterator[Span]:
        attributes |= _common(head, operation) | {"outlast.after_step": head.checkpoint.step}
        started = self._tracer.start_span(
            f"{operation} {target}", self._agent_context(head), kind, attributes
        )
        span = _Recording(started, self._show, Usage())
        try:
            with _running(started):
                yield span
        except BaseException as error:
            _fail(started, error.kind if isinstance(error, Error) else type(error).__name__)
            raise
        finally:
            if not span.is_waiting:
                started.end()

    def _agent_context(self, head: LoadedCheckpoint) -> Context:
        caller = trace.get_current_span(_caller.get(Context())).get_span_context()
        trace_id, flags = caller.trace_id, caller.trace_flags
        if not caller.is_valid:
            trace_id = self._ids.generate_trace_id()
            sampling = self._provider.sampler.should_sample(Context(), trace_id, "invoke_agent")
            flags = TraceFlags(
                TraceFlags.SAMPLED if sampling.decision is Decision.RECORD_AND_SAMPLE else TraceFlags.DEFAULT
            )
        agent = SpanContext(trace_id, _agent_span_id(head), True, flags, caller.trace_state)
        return trace.set_span_in_context(NonRecordingSpan(agent), Context())

    def _masked(self, text: str) -> str:
        return clip(mask(text, self._secrets()), MAX_CONTENT_CHARACTERS)


@dataclass
class _Recording(Span):
    span: trace.Span
    show: genai.Show | None
    """Prepares a text for the span. None unless the user has asked for content in traces."""
    usage: Usage
    is_waiting: bool = False

    def charged(self, usage: Usage) -> None:
        self.usage += usage
        self.span.set_attributes(genai.of_usage(self.usage))

    def replied(self, request: CompletionRequest, reply: Reply) -> None:
        self.span.set_attribute("gen_ai.response.finish_reasons", [genai.finish_reason(reply)])
        if self.show:
            self.span.set_attributes(genai.of_content(request, reply, self.show))

    def returned(self, result: CallResult | None) -> None:
        self.is_waiting = result is None
        if result and result.is_error:
            _fail(self.span, "tool_error")
        if result and self.show:
            self.span.set_attribute("gen_ai.tool.call.result", self.show(result.text))


@contextmanager
def _running(span: trace.Span) -> Iterator[trace.Span]:
    """Make the span current. Exceptions are not recorded, since their messages may quote the conversation."""
    with trace.use_span(span, record_exception=False, set_status_on_exception=False):
        yield span


def _fail(span: trace.Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


def _common(head: LoadedCheckpoint, operation: str) -> Attributes:
    task, parent = head.task_store.task, head.request.parent
    return {
        "gen_ai.operation.name": operation,
        "gen_ai.agent.name": head.checkpoint.state.agent,
        "gen_ai.conversation.id": task,
        "outlast.task": task,
        **({"outlast.parent": parent} if parent else {}),
    }


def _agent_span_id(head: LoadedCheckpoint) -> int:
    state = head.checkpoint.state
    return _hashed(f"{head.task_store.task}/{state.resumed_at}/{state.handoffs}", 8)


def _hashed(text: str, length: int) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:length])


def _context_in(header: Payload | None) -> Context:
    """The trace context in the header. An unreadable one gives an empty context, so the task goes on."""
    try:
        carrier = PayloadConverter.default.from_payloads([header])[0] if header else {}
        return TraceContextTextMapPropagator().extract(carrier, Context())
    except (LookupError, RuntimeError, TypeError, AttributeError):
        return Context()
