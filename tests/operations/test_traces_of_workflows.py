"""A task's spans in the trace of the workflow that runs it."""

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from temporalio import workflow
from temporalio.client import Client as Temporal
from temporalio.contrib.opentelemetry import TracingInterceptor
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from outlast import Agent, OutlastPlugin, run_task
from outlast.testing import call
from tests.operations.test_telemetry import collector, spans_in  # noqa: F401


@workflow.defn
class Order:
    @workflow.run
    async def run(self) -> str:
        return (await run_task("Lead.", agent="lead")).output


async def test_agents_go_under_the_workflow_that_ran_their_task(deployment, temporal, collector):  # noqa: F811
    leading = [call("delegate", agent="helper", task="Help."), call("handoff", agent="closer"), "Done."]
    deployment.script(lambda request: leading[request.turn] if "Lead." in request.prompt else "Helped.")
    deployment.setenv(OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{collector.server_port}")
    provider, theirs = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(theirs))
    plugin = OutlastPlugin(
        Agent("lead", subagents=["helper"], handoffs=["closer"], sandbox_tools=False),
        *(Agent(name, sandbox_tools=False) for name in ("helper", "closer")),
    )
    tracing = TracingInterceptor(provider.get_tracer("shop"))
    client = await Temporal.connect(temporal.address, plugins=[plugin], interceptors=[tracing])
    queue = deployment.client.settings.task_queue

    async with Worker(
        client, task_queue=queue, workflows=[Order], workflow_runner=UnsandboxedWorkflowRunner()
    ):
        assert await client.execute_workflow(Order.run, id=queue, task_queue=queue) == "Done."

    started = next(s for s in theirs.get_finished_spans() if s.name == "StartChildWorkflow:AgentTask").context
    spans = spans_in(collector)
    assert {int.from_bytes(span.trace_id) for span in spans} == {started.trace_id}
    agents = {span.span_id: span for span in spans if span.name.startswith("invoke_agent")}
    assert {int.from_bytes(span.parent_span_id) for span in agents.values()} == {started.span_id}
    assert [agents[span.parent_span_id].name for span in spans if span.name.startswith("chat")] == [
        f"invoke_agent {name}" for name in ("lead", "helper", "lead", "closer")
    ]
