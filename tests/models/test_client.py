import asyncio
import json
import threading
from itertools import pairwise

import pytest

from outlast.core.conversation import Image, Reply, ToolCall, ToolResult, UserMessage
from outlast.core.errors import OutlastError
from outlast.core.media import Media
from outlast.core.settings import Settings
from outlast.models.base import CompletionRequest
from outlast.models.client import Models
from outlast.models.config import Model
from outlast.testing import ScriptedModel, call, raw_call, say
from tests.models.support import PROMPT, ask, served_by, step, stored

THOUGHTFUL = (say("Looking.") + call("shell", command="ls é")).with_reasoning().with_opaque_fields()


async def test_text_arrives_before_the_reply_ends(models, api):
    seen, chunks = threading.Event(), []

    def on_text(text):
        chunks.append(text)
        seen.set()

    with ScriptedModel([say("one ", "two").paced(seen)]) as server:
        completion = await ask(models, served_by(server, api), on_text=on_text)
    assert chunks == ["one ", "two"]
    assert completion.reply.text == "one two"
    assert (completion.usage.input_tokens, completion.usage.output_tokens) == (server.requests[0].tokens, 2)


async def test_calls_keep_their_order_and_cached_tokens_are_counted(models, api):
    with ScriptedModel([call("shell", command="a") + call("shell", command="b"), "Done."]) as server:
        model = served_by(server, api)
        messages = await step(models, model, [UserMessage(text="x" * 4000)])
        usage = (await ask(models, model, messages)).usage
    assert [json.loads(each.arguments)["command"] for each in messages[1].calls] == ["a", "b"]
    assert 1000 < usage.cached_tokens < usage.input_tokens


async def test_responses_are_stateless_and_items_go_back_whole(models):
    with ScriptedModel(THOUGHTFUL) as server:
        with pytest.raises(ValueError, match="Outlast sets store"):
            served_by(server, "responses", options={"store": True})
        model = served_by(server, "responses", options={"temperature": 0})
        messages = await step(models, model, [PROMPT])
        await ask(models, model, messages)
    body = server.requests[1].body
    assert (body["store"], body["stream"], body["temperature"]) == (False, True, 0)
    assert body["prompt_cache_key"] == "task-1"
    assert body["input"][1:4] == list(messages[1].items)
    assert body["input"][1]["encrypted_content"]
    assert body["input"][2]["phase"] == "commentary"


async def test_each_request_starts_with_the_last_one_also_after_a_restart(models, api):
    with ScriptedModel([THOUGHTFUL, say(), raw_call("shell", '{"com'), THOUGHTFUL, "Done."]) as server:
        model, messages = served_by(server, api), [PROMPT]
        for _ in range(4):
            messages = await step(models, model, messages)
        restarted = Models(Settings())
        await ask(restarted, model, stored(messages))
        await restarted.close()
    for earlier, later in pairwise(server.requests):
        assert later.raw.startswith(earlier.raw.removesuffix(b"]}"))


@pytest.mark.parametrize("next_api", ["responses", "chat", "messages"])
@pytest.mark.parametrize("same_server", [True, False])
async def test_a_handoff_crosses_models_servers_and_apis(models, api, next_api, same_server):
    script = [THOUGHTFUL, raw_call("shell", "{}", id="x" * 40), "Done."]
    with ScriptedModel(script) as first, ScriptedModel(script, refuse_reasoning=True) as second:
        messages = await step(models, served_by(first, api), [PROMPT])
        messages = await step(models, served_by(first, api), messages)
        other = served_by(first, next_api, "other") if same_server else served_by(second, next_api)
        assert (await ask(models, other, messages)).reply.text == "Done."
    sent = (first if same_server else second).requests[-1].raw
    assert b"Looking." in sent
    assert b"Thinking it over" not in sent
    assert b"signature" not in sent


async def test_foreign_ids_are_shortened_on_calls_and_results_alike(models, api):
    calls = [ToolCall(id="functions.shell:" + "x" * 200 + end, name="shell", arguments="{}") for end in "ab"]
    results = [ToolResult(call_id=each.id, text=each.id[-1]) for each in calls]
    with ScriptedModel(lambda request: "".join(request.results)) as server:
        completion = await ask(models, served_by(server, api), [PROMPT, Reply(calls=calls), *results])
    assert completion.reply.text == "ab"


@pytest.mark.parametrize("call_id", ["", "call_0"])
async def test_repeated_and_missing_ids_become_unique(models, api, call_id):
    twice = raw_call("shell", '{"n": 1}', id=call_id) + raw_call("shell", '{"n": 2}', id=call_id)
    with ScriptedModel(twice) as server:
        messages = [PROMPT]
        for _ in range(3):
            messages = await step(models, served_by(server, api), messages)
    ids = {message.call_id for message in messages if message.role == "tool"}
    assert len(ids) == 6
    assert "" not in ids


@pytest.mark.parametrize("next_model", ["small", "other"])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("shell", '{"command": "l'),
        ("shell", ""),
        ("shell", "[1]"),
        ("shell", '{"a": "\\ud800"}'),
        ("a b.c", "{}"),
    ],
)
async def test_a_broken_call_is_kept_and_does_not_spoil_the_next_request(
    models, api, next_model, name, arguments
):
    with ScriptedModel([raw_call(name, arguments).cut_off(), "Done."]) as server:
        messages = await step(models, served_by(server, api), [PROMPT], result="Bad call.")
        assert (await ask(models, served_by(server, api, next_model), messages)).reply.text == "Done."
    assert messages[1].cut_off
    assert [(each.name, each.arguments) for each in messages[1].calls] == [(name, arguments)]


async def test_no_arguments_mean_an_empty_object(models, api):
    with ScriptedModel(raw_call("shell", "")) as server:
        assert (await ask(models, served_by(server, api))).reply.calls[0].arguments == "{}"


@pytest.mark.parametrize("empty", [say(), say().with_reasoning().cut_off()])
async def test_an_empty_reply_can_be_sent_back(models, api, empty):
    with ScriptedModel([empty, "Done."]) as server:
        messages = await step(models, served_by(server, api), [PROMPT])
        assert (await ask(models, served_by(server, api), messages)).reply.text == "Done."
    assert (messages[1].text, messages[1].calls) == ("", ())


async def test_lone_surrogates_can_be_stored_and_sent(models, api):
    turn = say("a\ud800b ", "\ud83d", "\ude00") + raw_call("shell", '{"c": "\udc00"}').with_reasoning(
        "\ud800"
    )
    chunks = []
    with ScriptedModel(turn) as server:
        model = served_by(server, api)
        reply = (await ask(models, model, [UserMessage(text="file \udcff")], chunks.append)).reply
    assert stored([reply]) == [reply]
    assert reply.text == "a\ufffdb 😀"
    assert "".join(chunks).encode()
    assert server.requests[0].prompt == "file ?"


async def test_images_and_notices_reach_the_model(models, api):
    with ScriptedModel([call("shell") + call("shell"), "Done."]) as server:
        model = served_by(server, api)
        reply = (await ask(models, model)).reply
        first = ToolResult(
            call_id=reply.calls[0].id,
            text="a.png",
            images=[Image(media_type="image/png", base64="AAAA")],
            notices=["New sandbox."],
        )
        await ask(models, model, [PROMPT, reply, first, ToolResult(call_id=reply.calls[1].id, text="b")])
    assert server.requests[1].images == ["data:image/png;base64,AAAA"]
    assert server.requests[1].results == ["[New sandbox.]\na.png", "b"]


async def test_a_long_cache_key_is_shortened_and_an_option_of_none_is_left_out(models):
    with ScriptedModel("Hi.") as server:
        for options in ({}, {"prompt_cache_key": None}):
            await models.complete(
                served_by(server, "chat", options=options), CompletionRequest("", [PROMPT], (), "k" * 99), id
            )
    assert len(server.requests[0].body["prompt_cache_key"]) <= 64
    assert server.requests[1].body.keys() == {"model", "stream", "stream_options", "messages"}


async def test_one_connection_serves_many_calls(models, api):
    with ScriptedModel("Hi.") as server:
        for _ in range(5):
            await ask(models, served_by(server, api))
        assert server.connection_count == 1


async def test_hundreds_of_calls_are_in_flight_at_once(models):
    everyone = threading.Barrier(250, timeout=60)

    def script(request):
        everyone.wait()
        return request.prompt

    with ScriptedModel(script) as server:
        model = served_by(server, "responses")
        done = await asyncio.gather(*(ask(models, model, [UserMessage(text=str(n))]) for n in range(250)))
    assert [each.reply.text for each in done] == [str(n) for n in range(250)]


async def test_a_cancelled_call_leaves_the_client_usable(models, api):
    started = asyncio.Event()
    with ScriptedModel(say("a", "b").paced(threading.Event()).times(1, then=say("Done."))) as server:
        model = served_by(server, api)
        running = asyncio.create_task(ask(models, model, on_text=lambda _: started.set()))
        await started.wait()
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        assert (await ask(models, model)).reply.text == "Done."


async def test_nothing_of_a_vendors_account_goes_to_an_agents_own_server(models, api, monkeypatch):
    for name in ("API_KEY", "AUTH_TOKEN"):
        monkeypatch.setenv(f"ANTHROPIC_{name}", "private")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Gateway: private")
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: private\nAuthorization: Bearer private")
    monkeypatch.setenv("OWN_KEY", " own\n")
    with ScriptedModel("Hi.") as server:
        await ask(models, served_by(server, api))
        await ask(models, served_by(server, api, api_key_env="OWN_KEY"))
        await ask(models, served_by(server, api, headers={"authorization": "Basic x", "X-Team": "a"}))
    keys = [each.headers.get("authorization") or each.headers.get("x-api-key") for each in server.requests]
    assert keys == [None, "Bearer own", "Basic x"]
    assert server.requests[2].headers["x-team"] == "a"
    assert "private" not in str([each.headers for each in server.requests])


async def test_the_default_server_works_with_and_without_a_key(models, monkeypatch):
    with ScriptedModel("Hi.") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        await ask(models, Model())
        monkeypatch.setenv("OPENAI_API_KEY", "sk-one")
        await ask(models, Model())
    assert [each.headers.get("authorization") for each in server.requests] == [None, "Bearer sk-one"]
    assert server.requests[0].model == Settings().model


async def test_the_origin_holds_no_credentials(models):
    with ScriptedModel("Hi.") as server:
        model = Model("small", base_url=server.url.replace("//", "//ann:hunter2@") + "/")
        assert (await ask(models, model)).reply.origin == f"responses {server.url} small"


@pytest.mark.parametrize(
    ("model", "kind", "names"),
    [
        (Model(), "missing_key", "OPENAI_API_KEY"),
        (Model(base_url="https://api.openai.com/v1"), "missing_key", "api_key_env"),
        (Model(base_url="http://127.0.0.1:1", api_key_env="ABSENT"), "missing_key", "ABSENT"),
        (Model("claude-sonnet-5-6"), "missing_key", "ANTHROPIC_API_KEY"),
        (Model(base_url="https://api.groq.com/openai/v1"), "missing_key", "GROQ_API_KEY"),
        (Model(api_key_env="PASTED"), "bad_key", "PASTED"),
        (Model(base_url="localhost:8000"), "bad_setting", "base_url"),
        (Model(base_url="http://localhost:port"), "bad_setting", "base_url"),
    ],
)
def test_check_names_what_is_missing(model, kind, names, monkeypatch):
    monkeypatch.setenv("PASTED", "“sk-one”")
    with pytest.raises(OutlastError, match=names) as raised:
        Models(Settings()).check(model)
    assert raised.value.kind == kind


async def test_a_persons_images_and_pdfs_reach_the_model(models, api):
    media = [Media.of("a.png", b"\x89PNG.."), Media.of("b.pdf", b"%PDF-1")]
    with ScriptedModel("Hi.") as server:
        await ask(models, served_by(server, api), [UserMessage(text="Look.", media=media)])
    (sent,) = server.requests
    assert (sent.prompt, sent.images) == ("Look.", ["data:image/png;base64,iVBORy4u"])
    assert sent.documents == ["data:application/pdf;base64,JVBERi0x"]


async def test_web_search_is_asked_for_in_each_apis_words(models, api):
    with ScriptedModel("Hi.") as server:
        await ask(models, served_by(server, api), web_search=True)
    (sent,) = server.requests
    assert "web_search_options" in sent.body if api == "chat" else sent.tools == ["shell", "web_search"]


def test_a_header_cannot_break_out_of_its_line_and_is_not_shown():
    with pytest.raises(ValueError, match="X-Key") as raised:
        Model(headers={"X-Key": "hunter2\r\nHost: elsewhere"})
    assert "hunter2" not in str(raised.value) + repr(Model(headers={"X-Key": "hunter2"}))
