"""The ways in which real servers' streams differ."""

from types import SimpleNamespace

import pytest

from outlast.core.errors import Outage
from outlast.models.transport import event_batches
from tests.models.support import PROMPT, ask, canned, chunk, events, served_by, step


def piece(index=0, id=None, name=None, arguments=None, **opaque):
    call = {"index": index, "id": id, "function": {"name": name, "arguments": arguments}, **opaque}
    return chunk(tool_calls=[call])


ONE, TWO = '{"n": 1}', '{"n": 2}'
TWO_CALLS = {
    "both at index 0": [piece(0, "a", "f", ONE), piece(0, "b", "f", TWO)],
    "both at index 0, in pieces": [
        piece(0, "a", "f", ""),
        piece(arguments=ONE),
        piece(0, "b", "f", TWO[:3]),
        piece(arguments=TWO[3:]),
    ],
    "same index and id": [piece(0, "a", "f", ONE), piece(0, "a", "f", TWO)],
    "no index or id": [piece(None, None, "f", ONE), piece(None, None, "f"), piece(None, arguments=TWO)],
    "interleaved": [piece(0, "a", "f"), piece(1, "b", "f"), piece(1, arguments=TWO), piece(0, arguments=ONE)],
    "name and id on every piece": [
        piece(0, "a", "f", ONE[:3]),
        piece(0, "a", "f", ONE[3:]),
        piece(0, "a", "f", ""),
        piece(1, "b", "f", TWO),
    ],
    "a new id on every piece": [piece(0, "a", "f"), piece(0, "b", arguments=ONE), piece(1, "c", "f", TWO)],
    "repeated whole": [piece(0, "a", "f", ONE), piece(0, "a", "f", ONE), piece(1, "b", "f", TWO)],
    "told apart by id alone": [
        piece(0, "a", "f"),
        piece(0, "b", "f"),
        piece(0, "a", None, ONE),
        piece(0, "b", None, TWO),
    ],
    "one id under two indexes": [piece(0, "a", "f"), piece(1, "a", None, ONE), piece(2, "b", "f", TWO)],
    "one id for all": [piece(0, "a", "f", ONE), piece(1, "a", "f"), piece(1, "a", None, TWO)],
    "arguments as objects": [piece(0, "a", "f", {"n": 1}), piece(1, "b", "f", {"n": 2})],
}


@pytest.mark.parametrize("pieces", TWO_CALLS.values(), ids=TWO_CALLS)
async def test_two_streamed_calls_keep_their_own_arguments(models, pieces):
    with canned(events(*pieces, chunk("stop"))) as server:
        calls = (await ask(models, served_by(server, "chat"))).reply.calls
    assert [(call.name, call.arguments) for call in calls] == [("f", ONE), ("f", TWO)]
    assert calls[0].id != calls[1].id


async def test_content_may_come_as_parts(models):
    with canned(events(chunk(content=[{"type": "text", "text": "a"}]), chunk("stop", content="b"))) as server:
        assert (await ask(models, served_by(server, "chat"))).reply.text == "ab"


async def test_unknown_fields_on_a_message_and_a_call_go_back(models):
    stream = events(
        chunk(role="assistant", reasoning="ha", reasoning_details=[{"n": 1}], seal={"a": "x"}),
        chunk(role="assistant", reasoning="ha", reasoning_details=[{"n": 2}], seal={"a": "x", "b": "y"}),
        piece(0, "a", "f", "{}", extra_content={"google": {"thought_signature": "s"}}),
        chunk("tool_calls"),
    )
    with canned(stream) as server:
        await ask(models, served_by(server, "chat"), await step(models, served_by(server, "chat"), [PROMPT]))
    message = server.bodies[1]["messages"][2]
    assert message["reasoning"] == "haha"
    assert message["reasoning_details"] == [{"n": 1}, {"n": 2}]
    assert message["seal"] == {"a": "x", "b": "y"}
    assert message["tool_calls"][0]["extra_content"] == {"google": {"thought_signature": "s"}}


async def test_usage_is_estimated_when_the_server_reports_none(models):
    with canned(events(chunk(content="x" * 400), chunk("stop"))) as server:
        usage = (await ask(models, served_by(server, "chat"))).usage
    assert usage.input_tokens > 50
    assert usage.output_tokens == 100


@pytest.mark.parametrize(("name", "connections"), [("llama.cpp", 3), ("uvicorn", 1)])
async def test_a_connection_that_llama_cpp_is_about_to_close_is_not_reused(models, name, connections):
    stream = events(chunk("stop"), {"choices": [], "usage": {"prompt_tokens": 7}}) + "data: [DONE]\n\n"
    with canned(stream, name=name) as server:
        for _ in range(3):
            assert (await ask(models, served_by(server, "chat"))).usage.input_tokens == 7
    assert len(server.clients) == connections


def message(text, **fields):
    content = [{"type": "output_text", "text": text}]
    return {"type": "message", "role": "assistant", "content": content, **fields}


def delta(text, index=0):
    return {"type": "response.output_text.delta", "output_index": index, "delta": text}


def ending(*output, status="completed"):
    return {"type": f"response.{status}", "response": {"status": status, "output": output}}


@pytest.mark.parametrize(
    ("stream", "text"),
    [
        ([ending(message("a"))], "a"),
        ([{"type": "response.output_item.done", "item": message("a")}, ending()], "a"),
        ([delta("a"), ending(status="incomplete")], "a"),
        ([delta("a"), delta("b", 1), ending(message("a"), message("b"))], "a\n\nb"),
    ],
)
async def test_the_streamed_text_is_the_replys_text(models, stream, text):
    chunks = []
    with canned(events(*stream)) as server:
        reply = (await ask(models, served_by(server, "responses"), on_text=chunks.append)).reply
    assert reply.text == "".join(chunks) == text


@pytest.mark.parametrize(("limit", "cut_off"), [(4, True), (5, False)])
async def test_a_completed_reply_that_used_every_token_was_cut_off(models, limit, cut_off):
    final = ending(message("a"))
    final["response"]["usage"] = {"input_tokens": 9, "output_tokens": 4}
    with canned(events(final)) as server:
        model = served_by(server, "responses", options={"max_output_tokens": limit})
        assert (await ask(models, model)).reply.cut_off == cut_off


@pytest.mark.parametrize(
    "stream",
    ["", events(delta("a"), chunk(content="a")) + "data: [DONE]\n\n", 'data: {"typ\n\n', "data: 7\n\n"],
)
async def test_a_stream_without_its_final_event_is_an_outage(models, api, stream):
    with canned(stream) as server, pytest.raises(Outage):
        await ask(models, served_by(server, api))


async def test_usage_and_done_make_a_reply_without_a_finish_reason(models):
    usage = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 1}}
    with canned(events(chunk(content="a"), usage) + "data: [DONE]\n\n") as server:
        completion = await ask(models, served_by(server, "chat"))
    assert (completion.reply.text, completion.usage.tokens) == ("a", 8)


@pytest.mark.parametrize(
    ("output", "text", "unfinished"),
    [
        ([message("Looking.", phase="commentary"), message("42", phase="final_answer")], "42", None),
        ([message("Looking.", phase="commentary")], "Looking.", "commentary"),
    ],
)
async def test_commentary_is_not_the_answer(models, output, text, unfinished):
    with canned(events(ending(*output))) as server:
        reply = (await ask(models, served_by(server, "responses"))).reply
    assert (reply.text, reply.unfinished, len(reply.items)) == (text, unfinished, len(output))


async def test_reasoning_fragments_go_back_as_one_block_and_stream_only_fields_not_at_all(models):
    block = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
    sealed = {"type": "reasoning.encrypted", "data": "x", "index": 0}
    pieces = [{"text": "", "signature": ""}, {"text": "ha"}, {"text": "ha"}, {"signature": "s"}]
    stream = events(
        *(chunk(reasoning_details=[block | each], channel="analysis") for each in pieces),
        chunk(reasoning_details=[sealed]),
        chunk("stop", content="a", token_id=7),
    )
    with canned(stream) as server:
        await ask(models, served_by(server, "chat"), await step(models, served_by(server, "chat"), [PROMPT]))
    assert server.bodies[1]["messages"][2] == {
        "role": "assistant",
        "content": "a",
        "reasoning_details": [block | {"text": "haha", "signature": "s"}, sealed],
    }


async def test_thinking_that_is_only_in_the_total_is_counted(models):
    usage = {"prompt_tokens": 7, "completion_tokens": 1, "total_tokens": 108}
    with canned(events(chunk("stop", content="a") | {"usage": usage})) as server:
        assert (await ask(models, served_by(server, "chat"))).usage.output_tokens == 101


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("chat", {"choices": [{"message": {"role": "assistant", "content": "a"}}]}),
        ("responses", {"status": "completed", "output": [message("a")]}),
        ("messages", {"content": [{"type": "text", "text": "a"}], "stop_reason": "end_turn"}),
    ],
)
async def test_a_server_that_does_not_stream_is_understood(models, api, body):
    with canned(body, content_type="application/json") as server:
        assert (await ask(models, served_by(server, api))).reply.text == "a"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
async def test_events_are_framed_as_the_standard_says(line_end):
    text = ': hello\nevent: x\ndata: {"a":\ndata: "\u2028é"}\n\ndata:[DONE]'.replace("\n", line_end)

    async def byte_by_byte():
        for byte in text.encode():
            yield bytes([byte])

    batches = event_batches(SimpleNamespace(aiter_bytes=byte_by_byte))
    assert [data async for batch in batches for data in batch] == ['{"a":\n "\u2028é"}', "[DONE]"]
