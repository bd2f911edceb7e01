"""Real servers' responses, replayed over loopback through the real SDKs.

OUTLAST_TEST_RECORDED names an xz file with a JSON object a line: `name`, `host`, `api`, `status`,
`content_type` and `body`.
"""

import json
import lzma
import os

import pytest

from outlast.core.conversation import ToolResult, UserMessage
from outlast.core.errors import Outage, OutlastError
from tests.models.judge import judge
from tests.models.support import PROMPT, answering, ask, served_by, stored

RECORDED = os.environ.get("OUTLAST_TEST_RECORDED")
pytestmark = pytest.mark.skipif(not RECORDED, reason="OUTLAST_TEST_RECORDED is not set")


@pytest.fixture(scope="module")
def records():
    with lzma.open(RECORDED, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


async def test_each_response_gives_the_right_text_calls_and_usage_or_error(models, records, api):
    replayed = [record for record in records if record["api"] == api]
    assert replayed
    with answering(lambda _: (record["status"], record["content_type"], record["body"])) as server:
        for record in replayed:
            expected, name = judge(record), record["name"]
            try:
                completion = await ask(models, served_by(server, api))
            except (Outage, OutlastError) as error:
                assert (error.kind, expected.cause[:200] in error.message) == (expected.error, True), name
                continue
            reply, usage = completion.reply, completion.usage
            if expected.error:
                assert (expected.error, reply.calls) == ("back to the model", ()), name
                assert expected.cause in reply.rejection, name
                continue
            assert reply.text == expected.text, name
            assert [(c.id, c.name, json.loads(c.arguments)) for c in reply.calls] == expected.calls, name
            counted = (usage.input_tokens, usage.cached_tokens, usage.output_tokens)
            assert counted == expected.usage if expected.usage else usage.tokens > 0, name
            assert stored([reply]) == [reply], name


async def test_claudes_blocks_go_back_as_anthropics_own_sdk_assembles_them(models, records):
    from anthropic import AsyncAnthropic

    replayed = [record for record in records if record["api"] == "messages" and record["status"] == 200]
    with answering(lambda _: (200, record["content_type"], record["body"])) as server:
        async with AsyncAnthropic(base_url=server.url, api_key="none") as sdk:
            paused, expected = [], []
            for record in replayed:
                async with sdk.beta.messages.stream(model="m", max_tokens=1, messages=[]) as stream:
                    theirs = [block.to_dict() for block in (await stream.get_final_message()).content]
                reply = (await ask(models, served_by(server, "messages"))).reply
                answers = [ToolResult(call_id=call.id, text="ok") for call in reply.calls]
                # A paused reply is sent back with nothing after it, and the next reply continues it.
                is_paused = reply.unfinished == "paused"
                follow_up = [] if is_paused else [*answers, UserMessage(text="?")]
                await ask(models, served_by(server, "messages"), [PROMPT, *paused, reply, *follow_up])
                expected += [block for block in theirs if block.get("text", "x").strip()]
                ours = server.bodies[-1]["messages"][1]["content"]
                assert list(map(without_nulls, ours)) == list(map(without_nulls, expected)), record["name"]
                paused, expected = ([*paused, reply], expected) if is_paused else ([], [])


def without_nulls(block):
    return {name: value for name, value in block.items() if value is not None}
