"""Passes the trace context of whoever started a task on to its activities and child workflows."""

from collections.abc import Mapping
from typing import Any, NoReturn

from temporalio import worker, workflow
from temporalio.api.common.v1 import Payload

from outlast.core.contracts import TASK_WORKFLOW

TRACE_HEADER = "_tracer-data"
"""The header in which Temporal's OpenTelemetry interceptors put the trace context, in every language."""
CALLER_HEADER = "_outlast-caller"
"""A copy of the starter's context.

An OpenTelemetry interceptor on this worker overwrites the other header.
"""


class PassOnTraceContext(worker.Interceptor):
    def workflow_interceptor_class(
        self, input: worker.WorkflowInterceptorClassInput
    ) -> type[worker.WorkflowInboundInterceptor]:
        return _Inbound


class _Inbound(worker.WorkflowInboundInterceptor):
    def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
        is_ours = outbound.info().workflow_type in (TASK_WORKFLOW, "AgentHandoff", "AgentWebhook")
        super().init(_Outbound(outbound) if is_ours else outbound)


class _Outbound(worker.WorkflowOutboundInterceptor):
    def start_activity(self, input: worker.StartActivityInput) -> workflow.ActivityHandle[Any]:
        input.headers = _with_context(input.headers)
        return super().start_activity(input)

    async def start_child_workflow(
        self, input: worker.StartChildWorkflowInput
    ) -> workflow.ChildWorkflowHandle[Any, Any]:
        input.headers = _with_context(input.headers)
        return await super().start_child_workflow(input)

    def continue_as_new(self, input: worker.ContinueAsNewInput) -> NoReturn:
        input.headers = _with_context(input.headers)
        super().continue_as_new(input)


def _with_context(headers: Mapping[str, Payload]) -> Mapping[str, Payload]:
    given = workflow.info().headers
    context = given.get(CALLER_HEADER) or given.get(TRACE_HEADER)
    return {TRACE_HEADER: context, CALLER_HEADER: context, **headers} if context else headers
