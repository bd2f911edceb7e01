"""Metrics, traces and logs, from a real worker process."""

import asyncio
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlopen

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from temporalio.contrib.opentelemetry import TracingInterceptor

from outlast import Agent
from outlast.core.errors import OutlastError
from outlast.core.settings import Settings
from outlast.engine.telemetry.metrics import temporal_runtime
from outlast.temporal import rpc
from outlast.testing import call, error, say
from outlast.workflows.updates import INBOX_SIGNAL
from tests.support.servers import free_port
from tests.support.waiting import until_async

APP = """
    import logging, os
    from outlast import Agent, tool

    @tool(needs_approval=True)
    def note() -> str:
        "Write to the log."
        try:
            raise ValueError("denied for " + os.environ["PHRASE"])
        except ValueError:
            logging.getLogger("app").exception("In a tool with %s", os.environ["OPENAI_API_KEY"])
        return "CONFIDENTIAL result"

    coder = Agent("coder", handoffs=["reviewer"], secrets=["PHRASE"])
    reviewer = Agent("reviewer", tools=[note], secrets=["PHRASE"])
"""


@pytest.fixture
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def spans_in(collector):
    batches = [ExportTraceServiceRequest.FromString(body).resource_spans for body in collector.bodies]
    return [span for batch in batches for each in batch for scope in each.scope_spans for span in scope.spans]


def attributes_of(span):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in span.attributes}


def scrape(port):
    text = urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
    text = re.sub(r',service_name="[^"]*"|service_name="[^"]*",', "", text)
    return {line.rpartition(" ")[0]: float(line.split()[-1]) for line in text.splitlines() if line[0] != "#"}


async def test_a_task_shows_in_metrics_traces_and_logs(deployment, collector):
    busy = error(500, "CONFIDENTIAL refusal")
    deployment.script(
        [
            busy.times(2, then=call("shell", command="echo CONFIDENTIAL output")),
            call("handoff", agent="reviewer"),
            call("note"),
            say("CONFIDENTIAL answer"),
        ]
    )
    port, client = free_port(), deployment.client
    worker = await deployment.spawn(
        deployment.write_app(APP),
        PHRASE="open sesame",
        OUTLAST_LOG_FORMAT="json",
        OUTLAST_METRICS_ADDRESS=f"127.0.0.1:{port}",
        OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{collector.server_port}",
    )
    task = await client.start("CONFIDENTIAL prompt")
    [approval] = await deployment.approvals(task)
    [child] = (await (await deployment.handle(task)).describe()).raw_description.pending_children
    await (await deployment.handle(child.workflow_id)).signal(INBOX_SIGNAL, "nonsense")
    await (await deployment.handle(task)).signal("decide", "nonsense")
    await client.approve(task, approval.id)
    status = await client.wait(task)
    assert status.state == "completed"

    metrics = scrape(port)
    assert {
        name: value for name, value in metrics.items() if re.match(r"outlast_\w+_(total|count)", name)
    } == {
        'outlast_steps_total{kind="start"}': 1,
        'outlast_steps_total{kind="model"}': 4,
        'outlast_steps_total{kind="tool"}': 3,
        'outlast_step_duration_seconds_count{kind="model"}': 4,
        'outlast_step_duration_seconds_count{kind="tool"}': 3,
        'outlast_tokens_total{kind="input"}': status.usage.input_tokens,
        'outlast_tokens_total{kind="cached"}': status.usage.cached_tokens,
        'outlast_tokens_total{kind="output"}': status.usage.output_tokens,
        'outlast_retries_total{cause="model_unavailable"}': 2,
        'outlast_sandboxes_made_total{provider="local"}': 1,
        'outlast_tasks_ended_total{state="completed"}': 1,
    }
    seconds = [
        value for name, value in metrics.items() if name.startswith("outlast_step_duration_seconds_sum")
    ]
    assert sum(seconds) == pytest.approx(status.usage.seconds, abs=0.02)
    assert 'outlast_step_duration_seconds_bucket{kind="tool",le="3600"}' in metrics
    assert any(name.startswith("temporal_workflow_completed") for name in metrics)
    assert not any(task in name for name in metrics)

    worker.terminate()
    await until_async(lambda: not worker.alive, 60)
    assert worker.process.returncode == 0
    spans = spans_in(collector)
    assert {span.trace_id for span in spans} == {hashlib.sha256(task.encode()).digest()[:16]}
    assert [span.name for span in spans if span.status.code] == ["chat gpt-6-luna", "call_model"] * 2
    agents = {span.span_id: span.name for span in spans if span.name.startswith("invoke_agent")}
    assert [(agents[span.parent_span_id], span.name) for span in spans if "execute_tool" in span.name] == [
        ("invoke_agent coder", "execute_tool shell"),
        ("invoke_agent coder", "execute_tool handoff"),
        ("invoke_agent reviewer", "execute_tool note"),
    ]
    chats = [attributes_of(span) for span in spans if span.name.startswith("chat")]
    assert sum(each.get("gen_ai.usage.input_tokens", 0) for each in chats) == status.usage.input_tokens
    assert {"begin_task", "start_sandbox", "run_tool", "end_task"} < {span.name for span in spans}
    assert b"CONFIDENTIAL" not in b"".join(collector.bodies)

    log = worker.log.read_text()
    assert "open sesame" not in log and os.environ["OPENAI_API_KEY"] not in log
    serving, *lines = map(json.loads, log.splitlines())
    assert "task" not in serving
    assert {line.get("task") for line in lines} == {task}
    [in_tool] = [line for line in lines if line["logger"] == "app"]
    assert in_tool["message"] == "In a tool with [secret]"
    assert in_tool["traceback"].endswith("denied for [secret]")
    counts = {"Retrying": 2, "Ignored a decision": 1, "Ignored a signal": 1, "Ended: completed": 1}
    for part, count in counts.items():
        assert sum(part in line["message"] for line in lines) == count, part


async def test_a_task_joins_its_callers_trace_and_shows_content_when_asked(deployment, collector):
    deployment.script([call("handoff", agent="reviewer"), "It is open sesame."])
    deployment.setenv(
        OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{collector.server_port}",
        OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT="true",
        PHRASE="open sesame",
    )
    tracer = TracerProvider().get_tracer("caller")
    caller = await rpc.connect(Settings.load(), interceptors=[TracingInterceptor(tracer)])
    async with deployment.serving(
        Agent("coder", handoffs=["reviewer"], secrets=["PHRASE"]), Agent("reviewer")
    ):
        with tracer.start_as_current_span("order") as order:
            await caller.execute_workflow(
                "AgentTask", {"prompt": "Work."}, id="traced", task_queue=Settings.load().task_queue
            )

    spans = spans_in(collector)
    assert {int.from_bytes(span.trace_id) for span in spans} == {order.get_span_context().trace_id}
    coder, reviewer = (span for span in spans if span.name.startswith("invoke_agent"))
    assert coder.parent_span_id == reviewer.parent_span_id != b""
    assert coder.start_time_unix_nano < reviewer.start_time_unix_nano < reviewer.end_time_unix_nano
    first, last = (attributes_of(span) for span in spans if span.name.startswith("chat"))
    assert json.loads(first["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "Work."}]}
    ]
    assert "It is [secret]." in last["gen_ai.output.messages"]


def test_text_logs_hold_no_secret_no_control_character_and_no_forged_line():
    program = r"""
import logging, os
from outlast.engine.telemetry import configure_logging, logs
configure_logging(level="DEBUG")
logs.current_task.set("fix\x1b[2J")
log = logging.getLogger("app")
log.debug("limit 100 ü \x1b]0;title\x07\r\n2026 ERROR forged \u202e\x9b")
log.info("%d", os.environ["OUTLAST_TOKENS"])
logging.getLogger("openai._base_client").debug("the whole conversation")
try:
    raise KeyError(os.environ["SIGNING_KEY"]) from ValueError("\x1b[31m\nforged")
except KeyError:
    log.exception("failed")
"""
    secrets = {"SIGNING_KEY": "first half\nsecond half", "OUTLAST_TOKENS": "a:token-of-a,b:token-of-b"}
    env = {**os.environ, **secrets, "MAX_TOKENS": "100"}
    log = subprocess.run(
        [sys.executable, "-c", program], env=env, capture_output=True, check=True
    ).stderr.decode()

    lines = log.removesuffix("\n").split("\n")
    assert all(line.isprintable() for line in lines)
    assert [line.split(" ", 1)[1] for line in lines if not line.startswith("    ")] == [
        r"DEBUG [fix\x1b[2J] limit 100 ü \x1b]0;title\x07\r\n2026 ERROR forged \u202e\x9b",
        r"INFO [fix\x1b[2J] %d ('[secret]',)",
        r"ERROR [fix\x1b[2J] failed",
    ]
    assert lines[-1] == "    KeyError: '[secret]'"


async def test_a_metrics_address_that_cannot_be_served_is_named():
    async with await asyncio.start_server(lambda *_: None, "127.0.0.1", 0) as taken:
        for address in ("9464", "localhost:x", f"127.0.0.1:{taken.sockets[0].getsockname()[1]}"):
            with pytest.raises(OutlastError, match="OUTLAST_METRICS_ADDRESS"):
                temporal_runtime(address)
