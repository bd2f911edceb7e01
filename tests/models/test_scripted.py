"""The scripted model, seen through the SDK's own typed methods."""

import subprocess
import sys

import anthropic
import openai
import pytest

from outlast.testing import ScriptedModel, call, error, say

USER = {"role": "user", "content": "Hi."}
CALL = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "c", "output": "ok"}
TURN = (say("a", "b") + call("f", name="x")).with_reasoning().with_opaque_fields()


@pytest.fixture(scope="module")
def server():
    with ScriptedModel([TURN, lambda request: f"{request.prompt} {request.last_result}"]) as server:
        yield server


@pytest.fixture(scope="module")
def sdk(server):
    with openai.OpenAI(base_url=server.url, api_key="none", max_retries=0) as sdk:
        yield sdk


def test_responses_plain_and_streamed(sdk):
    plain = sdk.responses.create(model="m", input="Hi.")
    with sdk.responses.stream(model="m", input="Hi.") as stream:
        streamed = stream.get_final_response()
    for response in (plain, streamed):
        assert (response.output_text, response.output[2].arguments) == ("ab", '{"name": "x"}')
    items = [USER, *(item.to_dict() for item in plain.output), OUTPUT | {"call_id": plain.output[2].call_id}]
    assert sdk.responses.create(model="m", input=items).output_text == "Hi. ok"


def test_chat_plain_and_streamed(sdk):
    plain = sdk.chat.completions.create(model="m", messages=[USER])
    with sdk.chat.completions.stream(model="m", messages=[USER]) as stream:
        streamed = stream.get_final_completion()
    for completion in (plain, streamed):
        message = completion.choices[0].message
        assert (message.content, message.tool_calls[0].function.arguments) == ("ab", '{"name": "x"}')


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        ([CALL], "No tool output"),
        ([CALL, USER, OUTPUT], "No tool output"),
        ([OUTPUT], "No tool call"),
        ([CALL, OUTPUT, CALL, OUTPUT], "repeated"),
        ([CALL | {"arguments": "{"}, OUTPUT], "not JSON"),
        ([CALL | {"id": "fc_1"}, OUTPUT], "not found"),
        ([{"type": "reasoning", "id": "rs_1", "encrypted_content": "x"}, CALL, OUTPUT], "verified"),
        ([{"role": "assistant", "content": "a"}, USER] * 2, "The script has 2 turns"),
    ],
)
def test_it_refuses_what_real_servers_refuse(sdk, items, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        sdk.responses.create(model="m", input=[USER, *items])


def test_it_demands_its_reasoning_and_opaque_fields_back(sdk):
    reasoning, _, made = (item.to_dict() for item in sdk.responses.create(model="m", input="Hi.").output)
    output = OUTPUT | {"call_id": made["call_id"]}
    for items, cause in [
        ([made, output], "required reasoning item"),
        ([reasoning], "required following item"),
        ([reasoning, made | {"extra_content": None}, output], "signature"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            sdk.responses.create(model="m", input=[USER, *items])


def test_failures_are_counted_for_each_request_and_a_broken_script_is_named(sdk):
    def script(request):
        return error(503).times(2, then=say(str(1 / len(request.prompt))))

    with ScriptedModel(script, record=False) as server:
        sdk = sdk.with_options(base_url=server.url)
        for prompt in ["a", "bb", "a", "bb"]:
            with pytest.raises(openai.InternalServerError):
                sdk.responses.create(model="m", input=prompt)
        assert sdk.responses.create(model="m", input="bb").output_text == "0.5"
        with pytest.raises(openai.BadRequestError, match="ZeroDivisionError"):
            sdk.responses.create(model="m", input="")
    assert (server.requests, server.request_count) == ([], 6)


def test_importing_loads_no_sdk():
    code = "import sys, outlast.testing, outlast.models.compaction; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"openai", "anthropic", "genai_prices", "temporalio"} & set(loaded)


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.env["ANTHROPIC_BASE_URL"], api_key="none", max_retries=0) as sdk:
        yield sdk.messages


def test_messages_plain_and_streamed_with_thinking_bound_to_what_came_before(claude):
    plain = claude.create(model="m", max_tokens=9, messages=[USER])
    with claude.stream(model="m", max_tokens=9, messages=[USER]) as stream:
        streamed = stream.get_final_message()
    for message in (plain, streamed):
        thinking, text, use = message.content
        assert (thinking.type, text.text, use.input) == ("thinking", "ab", {"name": "x"})
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": "ok"}]}
    messages = [USER, {"role": "assistant", "content": plain.content}, result]
    assert claude.create(model="m", max_tokens=9, messages=messages).content[0].text == "Hi. ok"
    with pytest.raises(anthropic.BadRequestError, match="signature"):
        claude.create(model="m", max_tokens=9, messages=messages, system="New instructions.")


USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [USER, USE, USER]}, "No tool output"),
        ({"messages": [USER, {"role": "assistant", "content": "a"}]}, "prefill"),
        ({"messages": [{"role": "user", "content": " "}]}, "non-whitespace"),
        ({"extra_body": {"max_tokens": None}}, "max_tokens"),
        ({"extra_body": {"prompt_cache_key": "k"}}, "Extra inputs"),
        ({"tools": [{"name": "f", "input_schema": {"type": "object", "anyOf": []}}]}, "anyOf"),
    ],
)
def test_it_refuses_what_anthropic_refuses(claude, fields, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause):
        claude.create(**{"model": "m", "max_tokens": 9, "messages": [USER]} | fields)
