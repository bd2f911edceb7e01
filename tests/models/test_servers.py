"""Each server's demands, as its docs and its users report them, made by a loopback stand-in."""

import json
import re
from dataclasses import replace

import pytest

from outlast.core.conversation import Image, Reply, ToolCall, ToolResult, UserMessage, Workarounds
from outlast.core.errors import OutlastError
from outlast.core.settings import Settings
from outlast.models.client import Models
from outlast.models.compaction import compact
from outlast.models.config import Model
from outlast.testing import ScriptedModel, call, error, say
from tests.models.support import (
    PROMPT,
    SHELL,
    answering,
    ask,
    canned,
    chunk,
    events,
    picky,
    request,
    served_by,
    step,
)

HELLO = events(chunk("stop", content="Hi."))
THOUGHTFUL = call("shell", command="ls").with_reasoning()
HANDED_OVER = [
    PROMPT,
    Reply(calls=[ToolCall(id="toolu_01", name="shell", arguments="{}")]),
    ToolResult(call_id="toolu_01", text="ok"),
    UserMessage(text="It is yours now."),
    UserMessage(text="Hurry.", source="person"),
]


def calls_in(body):
    return [(message, call) for message in body["messages"] for call in message.get("tool_calls", ())]


def gemini(body):
    if "prompt_cache_key" in body:
        return [{"error": {"code": 400, "message": 'Unknown name "prompt_cache_key": Cannot find field.'}}]
    if any("extra_content" not in call for _, call in calls_in(body)):
        return [{"error": {"message": "Function call is missing a thought_signature in functionCall parts."}}]
    return None


def groq(body):
    return "prompt_cache_key" in body and {"error": {"message": "property 'prompt_cache_key' is unsupported"}}


def cerebras(body):
    message = "prompt_cache_key: property 'prompt_cache_key' is unsupported"
    return "prompt_cache_key" in body and {"message": message, "param": "validation_error"}


def deepseek(body):
    lacks = any("reasoning_content" not in message for message, _ in calls_in(body))
    return lacks and {"error": {"message": "Missing `reasoning_content` field in the assistant message"}}


def mistral(body):
    if extra := body.keys() & {"prompt_cache_key", "stream_options"}:
        detail = [{"type": "extra_forbidden", "loc": ["body", name]} for name in extra]
        return {"object": "error", "message": {"detail": detail}}
    if not all(re.fullmatch(r"[A-Za-z0-9]{9}", call["id"]) for _, call in calls_in(body)):
        return {"message": "Tool call id was toolu_01 but must be a-z, A-Z, 0-9, with a length of 9."}
    roles = " ".join(message["role"] for message in body["messages"])
    return re.search("(tool|user) user", roles) and {"message": "Unexpected role 'user' after role 'tool'"}


def without_system_role(body):
    message = "Unsupported value: 'messages[0].role' does not support 'system' with this model."
    return body["messages"][0]["role"] == "system" and {"error": {"message": message}}


def reasoning_off_only(body):
    message = "Function tools with reasoning_effort are not supported in /v1/chat/completions."
    return body.get("reasoning_effort") != "none" and {"error": {"message": message}}


def names_nothing(body):
    return "stream_options" in body and {"error": "Unknown parameter in request."}


KNOWN = {
    "https://generativelanguage.googleapis.com/v1beta/openai": gemini,
    "https://api.groq.com/openai/v1": groq,
    "https://api.cerebras.ai/v1": cerebras,
    "https://api.deepseek.com": deepseek,
    "https://api.mistral.ai/v1": mistral,
    "https://openrouter.ai/api/v1": lambda body: "cache_control" not in body and "Claude would cost more.",
}


@pytest.mark.parametrize(("url", "objection"), KNOWN.items())
async def test_a_known_server_takes_the_first_request_with_no_options(url, objection):
    with picky(objection, HELLO) as server:
        models = Models(Settings(script_url=server.url))  # The address only picks the server's entry.
        completion = await ask(models, Model("m", base_url=url), HANDED_OVER)
        await models.close()
    assert (completion.reply.text, len(server.bodies)) == ("Hi.", 1)


@pytest.mark.parametrize(
    "objection",
    [gemini, groq, cerebras, deepseek, mistral, without_system_role, reasoning_off_only, names_nothing],
)
async def test_at_an_unknown_address_the_same_is_learned_and_remembered(models, objection):
    with picky(objection, HELLO) as server:
        learned = (await ask(models, served_by(server, "chat"), HANDED_OVER)).workarounds
        server.bodies.clear()
        again = await ask(models, served_by(server, "chat"), HANDED_OVER, workarounds=learned)
    assert (again.reply.text, again.workarounds, len(server.bodies)) == ("Hi.", learned, 1)
    assert all(text in json.dumps(server.bodies) for text in ("Be brief.", "It is yours now.", "Hurry."))


async def test_a_refused_option_of_the_users_is_not_dropped(models):
    with picky(groq, HELLO) as server, pytest.raises(OutlastError, match="prompt_cache_key"):
        await ask(models, served_by(server, "chat", options={"prompt_cache_key": "mine"}))


async def test_only_the_field_that_the_server_names_stops_going_back(models):
    def objection(body):
        return any("mood" in message for message in body["messages"]) and "property 'mood' is unsupported"

    with picky(objection, events(chunk("stop", content="a", mood="fine", seal="x"))) as server:
        await ask(models, served_by(server, "chat"), await step(models, served_by(server, "chat"), [PROMPT]))
    assert server.bodies[-1]["messages"][2] == {"role": "assistant", "content": "a", "seal": "x"}


async def test_a_server_without_responses_gets_chat_unless_the_api_was_named(models):
    def answer(body):
        return (
            (404, "text/plain", "404 page not found")
            if "input" in body
            else (200, "text/event-stream", HELLO)
        )

    with answering(answer) as server:
        assert (await ask(models, served_by(server, None))).reply.origin.startswith("chat ")
        with pytest.raises(OutlastError, match="name, address and api"):
            await ask(models, served_by(server, "responses"))


async def test_azure_is_asked_for_the_reasoning_that_it_will_want_back(models):
    def azure(body):
        if any(item.get("type") == "reasoning" and "encrypted_content" not in item for item in body["input"]):
            return 400, "application/json", {"error": {"message": "Item with id 'rs_1' not found."}}
        sealed = (
            {"encrypted_content": "x"} if "reasoning.encrypted_content" in body.get("include", ()) else {}
        )
        made = {"type": "function_call", "call_id": "c", "name": "shell", "arguments": "{}"}
        response = {"output": [{"type": "reasoning", "id": "rs_1", **sealed}, made]}
        return 200, "text/event-stream", events({"type": "response.completed", "response": response})

    with answering(azure) as server:
        await ask(models, served_by(server, None), await step(models, served_by(server, None), [PROMPT]))
    assert len(server.bodies) == 2
    assert server.bodies[1]["input"][1]["encrypted_content"] == "x"


async def test_stale_reasoning_is_left_out_and_new_reasoning_still_goes_back(models):
    def script(request):
        is_stale = request.turn >= 2 and b"rs_0_" in request.raw
        return error(400, "Not verified.", code="invalid_encrypted_content") if is_stale else THOUGHTFUL

    with ScriptedModel(script) as server:
        model = served_by(server, "responses")
        messages = await step(models, model, await step(models, model, [PROMPT]))
        third = await ask(models, model, messages)
        messages += [third.reply, ToolResult(call_id=third.reply.calls[0].id, text="ok")]
        await ask(models, model, messages, workarounds=third.workarounds)
    assert [re.findall(rb'"id":"rs_(\d)', each.raw) for each in server.requests[2:]] == [
        [b"0", b"1"],
        [],
        [b"2"],
    ]


@pytest.mark.parametrize("api", ["responses", "messages"])
async def test_a_server_that_takes_no_reasoning_back_refuses_once(models, api):
    with ScriptedModel(THOUGHTFUL, refuse_reasoning=True) as server:
        messages, learned = [PROMPT], Workarounds()
        for _ in range(4):
            completion = await ask(models, served_by(server, api), messages, workarounds=learned)
            reply, learned = completion.reply, completion.workarounds
            messages += [reply, ToolResult(call_id=reply.calls[0].id, text="ok")]
    assert server.request_count == 5


async def test_only_the_refused_image_is_left_out(models, api):
    def script(request):
        return error(400, "No.") if "BBBB" in str(request.images) else THOUGHTFUL

    with ScriptedModel(script) as server:
        messages = [PROMPT]
        for data in ("AAAA", "BBBB"):
            *messages, result = await step(models, served_by(server, api), messages)
            messages.append(
                result.model_copy(update={"images": [Image(media_type="image/png", base64=data)]})
            )
        completion = await ask(models, served_by(server, api), messages)
    assert completion.workarounds == Workarounds(hidden_media=[4])
    assert server.requests[-1].images == ["data:image/png;base64,AAAA"]
    assert "cannot see it" in server.requests[-1].last_result


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (400, {"error": {"code": "tool_use_failed", "message": "Bad call.", "failed_generation": "{x"}}),
        (500, {"error": "error parsing tool call: raw='{x'"}),
        (200, events(chunk("function_call_filter: MALFORMED_FUNCTION_CALL"))),
    ],
)
async def test_a_call_that_the_server_rejects_is_a_reply_that_was_paid_for(models, status, body):
    with canned(body, status) as server:
        completion = await ask(models, served_by(server, "chat"))
    assert "call" in completion.reply.rejection
    assert (completion.reply.calls, len(server.bodies)) == ((), 1)
    assert completion.usage.input_tokens > 0


async def test_claude_needs_only_its_key_and_is_cached(models, monkeypatch):
    model = Model("claude-sonnet-5-6")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant")
    monkeypatch.setenv("OPENAI_BASE_URL", "https://api.openai.com/v1/")  # Only resolved, and no gateway.
    assert models.endpoint(model).origin == "messages https://api.anthropic.com claude-sonnet-5-6"
    with ScriptedModel(THOUGHTFUL) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        assert models.endpoint(model).api == "responses"  # A gateway keeps the models that it had.
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.env["ANTHROPIC_BASE_URL"])
        usage = (await ask(models, model, await step(models, model, [UserMessage(text="x" * 4000)]))).usage
    assert (server.requests[1].api, server.requests[1].headers["x-api-key"]) == ("messages", "sk-ant")
    assert usage.cached_tokens > 1000 and usage.cached_tokens + usage.cache_write_tokens == usage.input_tokens
    assert b"Thinking it over." in server.requests[1].raw


@pytest.mark.parametrize("change", ["instructions", "tools", "compaction"])
async def test_claudes_thinking_is_dropped_unasked_once_its_prefix_changes(models, change):
    with ScriptedModel(THOUGHTFUL) as server:
        model, messages = served_by(server, "messages"), [PROMPT]
        for _ in range(4):
            messages = await step(models, model, messages, "x" * 2000)
        fields = {"instructions": {"instructions": "New."}, "tools": {"tools": [replace(SHELL, name="sh")]}}
        if change == "compaction":
            messages = await compact(models, model, request(messages), refused=False)
        server.requests.clear()
        reply = (await ask(models, model, messages, **fields.get(change, {}))).reply
        messages = [*messages, reply, ToolResult(call_id=reply.calls[0].id, text="ok")]
        await ask(models, model, messages, **fields.get(change, {}))
    assert [each.raw.count(b"Thinking it over.") for each in server.requests] == [0, 1]


async def test_a_paused_search_goes_on_where_it_stopped_or_on_another_model(models):
    with ScriptedModel([say("Searching.").with_reasoning().unfinished(), "Found."]) as server:
        paused = (await ask(models, served_by(server, "messages"))).reply
        for name in ("small", "other"):
            assert (
                await ask(models, served_by(server, "messages", name), [PROMPT, paused])
            ).reply.text == "Found."
    assert paused.unfinished == "paused"
    assert [each.body["messages"][-1]["role"] for each in server.requests[1:]] == ["assistant", "user"]


async def test_an_older_claude_is_asked_for_fewer_tokens(models):
    def script(request):
        most = request.body["max_tokens"]
        return error(400, f"max_tokens: {most} > 8192, which is the maximum") if most > 8192 else "Hi."

    with ScriptedModel(script) as server:
        assert (await ask(models, served_by(server, "messages"))).reply.text == "Hi."


def test_web_search_is_refused_where_the_server_has_none(models, monkeypatch):
    monkeypatch.setenv("CEREBRAS_API_KEY", "key")
    with pytest.raises(OutlastError, match="no hosted search"):
        models.check(Model("m", base_url="https://api.cerebras.ai/v1"), web_search=True)


@pytest.mark.parametrize(("streamed", "requests"), [("", 2), (None, 3)])
async def test_reasoning_that_was_empty_goes_back_to_a_server_that_demands_it(models, streamed, requests):
    piece = {"index": 0, "id": "c1", "function": {"name": "shell", "arguments": "{}"}}
    with picky(
        deepseek, events(chunk("tool_calls", reasoning_content=streamed, tool_calls=[piece]))
    ) as server:
        model = served_by(server, "chat")
        await ask(models, model, await step(models, model, [PROMPT]))
    assert len(server.bodies) == requests and server.bodies[-1]["messages"][2]["reasoning_content"] == ""
