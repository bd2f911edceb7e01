"""All three APIs against a real llama-server. The model is tiny: this proves the protocol, not a task."""

import json
import socket
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.request import urlopen

import pytest

from outlast.core import programs
from outlast.core.conversation import Reply, ToolCall, ToolResult, UserMessage
from outlast.core.errors import OutlastError
from outlast.models.base import CompletionRequest, ContextOverflow
from outlast.models.budget import Budget
from outlast.models.compaction import compact
from tests.models.support import ask, request, served_by, stored

pytestmark = pytest.mark.llama

KEY = "llama-test-key"
# The model calls a tool correctly only after it has seen it done.
EXAMPLE = [
    UserMessage(text="Run pwd", source="prompt"),
    Reply(calls=[ToolCall(id="example", name="shell", arguments='{"command": "pwd"}')]),
    ToolResult(call_id="example", text="/workspace"),
    Reply(text="It printed /workspace."),
    UserMessage(text="Run whoami", source="person"),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    from tests.models.gguf_file import small_model

    command = [programs.find("llama-server"), "-m", small_model(), "--offline", "--no-webui"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command += [
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--api-key",
        KEY,
        "-c",
        "512",
        "-np",
        "1",
        "-t",
        "1",
    ]
    command += ["--chat-template-file", Path(__file__).with_name("chat_template.jinja")]
    log = tmp_path_factory.mktemp("llama") / "server.log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            while not is_healthy(port):
                assert process.poll() is None, log.read_text()
                time.sleep(0.2)
            yield SimpleNamespace(url=f"http://127.0.0.1:{port}/v1")
        finally:
            process.kill()


def is_healthy(port):
    try:
        with urlopen(f"http://127.0.0.1:{port}/health"):
            return True
    except OSError:
        return False


@pytest.fixture
def llama(server, monkeypatch):
    monkeypatch.setenv("LLAMA_KEY", KEY)

    def model(api, most=40, **options):
        options |= {"temperature": 0, "max_output_tokens" if api == "responses" else "max_tokens": most}
        return served_by(server, api, api_key_env="LLAMA_KEY", options=options)

    return model


async def test_text_is_streamed(models, llama, api):
    chunks, question = [], [UserMessage(text="What is the capital of France?")]
    completion = await models.complete(
        llama(api), CompletionRequest("Be brief.", question, (), "k"), chunks.append
    )
    assert "Paris" in completion.reply.text
    assert len(chunks) > 1
    assert "".join(chunks) == completion.reply.text
    assert completion.usage.output_tokens >= len(chunks)
    assert not completion.reply.cut_off


async def test_a_call_and_its_result_on_any_api(models, llama, api):
    reply = (await ask(models, llama(api), EXAMPLE)).reply
    assert [(call.name, json.loads(call.arguments)) for call in reply.calls] == [
        ("shell", {"command": "whoami"})
    ]
    messages = stored([*EXAMPLE, reply, ToolResult(call_id=reply.calls[0].id, text="marmot")])
    for next_api in ("responses", "chat", "messages"):
        completion = await ask(models, llama(next_api), messages)
        assert "marmot" in completion.reply.text
        assert completion.usage.cached_tokens > 0


async def test_a_reply_that_runs_out_of_tokens_is_marked_and_can_be_sent_back(models, llama, api):
    question = [UserMessage(text="Tell a long story.")]
    reply = (await models.complete(llama(api, most=4), CompletionRequest("", question, (), "k"), id)).reply
    assert reply.cut_off
    going_on = CompletionRequest("", [*question, reply, UserMessage(text="Go on.")], (), "k")
    assert (await models.complete(llama(api, most=4), going_on, id)).reply.text


async def test_a_call_that_is_cut_off_can_be_sent_back(models, llama, api):
    reply = (await ask(models, llama(api, most=19), EXAMPLE)).reply
    assert reply.cut_off
    results = [ToolResult(call_id=call.id, text="The arguments are not JSON.") for call in reply.calls]
    assert results
    assert (await ask(models, llama(api, most=2), [*EXAMPLE, reply, *results])).usage.output_tokens


async def test_overflow_is_named_and_compaction_mends_it(models, llama, api):
    model = llama(api, most=8)
    messages = [*EXAMPLE[:2], ToolResult(call_id="example", text="many words " * 2000), *EXAMPLE[3:]]
    with pytest.raises(ContextOverflow):
        await ask(models, model, messages)
    charges = []
    compacted = await compact(models, model, request(messages), refused=True, budget=Budget(charges.append))
    assert charges[0].output_tokens > 0
    assert (await ask(models, model, compacted)).usage.input_tokens < 512


async def test_calls_follow_each_other_without_an_outage(models, llama, api):
    for _ in range(20):
        assert (await ask(models, llama(api, most=1))).usage.output_tokens


async def test_a_missing_key_is_named(models, server, api):
    with pytest.raises(OutlastError) as raised:
        await ask(models, served_by(server, api))
    assert raised.value.kind == "bad_key"
