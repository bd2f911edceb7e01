"""What the Messages API demands of a conversation with images or searches."""

import random
from base64 import b64decode, b64encode
from io import BytesIO

import PIL.Image
import pytest

from outlast.core.conversation import Image, Reply, ToolCall, ToolResult, UserMessage
from outlast.core.errors import OutlastError
from outlast.core.media import Media
from outlast.models import images
from tests.models.support import PROMPT, answering, ask, canned, served_by, stored

THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "signed"}
SEARCH = {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {"query": "x"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srv_1", "content": []}
TEXT = {"type": "text", "text": "Done."}


def use(id):
    return {"type": "tool_use", "id": id, "name": "shell", "input": {"command": "ls"}}


def claude(objection, *replies):
    """Refuses a request that `objection` has words for, and gives the replies in turn to the others."""
    replies = list(replies)

    def answer(body):
        if words := objection(body["messages"]):
            return 400, "application/json", {"error": {"type": "invalid_request_error", "message": words}}
        content = replies.pop(0) if replies else [TEXT]
        stop = "pause_turn" if content[-1] == SEARCH else "end_turn"
        return 200, "application/json", {"content": content, "stop_reason": stop}

    return answering(answer)


def about_searches(messages):
    open_searches = set()
    for message in messages:
        for block in message["content"]:
            if block["type"] == "server_tool_use":
                open_searches.add(block["id"])
            elif block["type"] == "web_search_tool_result":
                if block["tool_use_id"] not in open_searches:
                    return "Each result block must have a corresponding `server_tool_use` block before it."
                open_searches.remove(block["tool_use_id"])
            elif open_searches and message["role"] == "user" and block["type"] != "tool_result":
                return "`web_search` tool use was found without a corresponding result block"
    return None


async def test_only_results_stand_between_a_search_and_its_result(models):
    rules = UserMessage(text="Use tabs.", source="project", by="lib/AGENTS.md")
    with claude(about_searches, [THINKING, SEARCH, use("a")], [FOUND, THINKING, use("b")]) as server:
        model, messages = served_by(server, "messages"), [PROMPT]
        for call_id, after in (("a", [rules]), ("b", [UserMessage(text="Hurry.", source="person")])):
            reply = (await ask(models, model, stored(messages), web_search=True)).reply
            messages += [reply, ToolResult(call_id=call_id, text="ok"), *after]
        await ask(models, model, messages, web_search=True)
        await ask(models, model, [PROMPT, *messages[4:]], web_search=True)  # As after a compaction.
        await ask(models, model, messages[:4])  # As after a handoff to an agent that cannot search.

    _, second, third, compacted, handed_off = (body["messages"] for body in server.bodies)
    assert third[:3] == second and third[1]["content"] == [THINKING, SEARCH, use("a")]
    [result] = second[2]["content"]
    assert result["content"][-1]["text"] == "Use tabs."
    assert [block["type"] for block in third[4]["content"]] == ["tool_result", "text"]
    assert compacted[1]["content"] == [THINKING, use("b")] and handed_off[1]["content"] == [use("a")]


async def test_a_person_may_speak_while_a_search_is_paused(models):
    with claude(about_searches, [THINKING, TEXT, SEARCH]) as server:
        model = served_by(server, "messages")
        paused = (await ask(models, model, web_search=True)).reply
        await ask(
            models, model, [PROMPT, paused, UserMessage(text="Stop.", source="person")], web_search=True
        )
    assert [body["messages"][1]["content"] for body in server.bodies[1:]] == [[THINKING, TEXT]]


def encoded(picture, format="png"):
    picture.save(file := BytesIO(), format)
    return Image(media_type=f"image/{format}", base64=b64encode(file.getvalue()).decode())


def blank(width, height=10, mode="RGB", format="png"):
    return encoded(PIL.Image.new(mode, (width, height)), format)


def viewing(*pictures):
    messages = [PROMPT]
    for n, picture in enumerate(pictures):
        messages.append(Reply(calls=[ToolCall(id=f"c{n}", name="view_image", arguments="{}")]))
        messages.append(ToolResult(call_id=f"c{n}", text="", images=[picture]))
    return messages


def widths(messages):
    parts = [part for each in messages for block in each["content"] for part in block.get("content", [block])]
    sources = [part["source"]["data"] for part in parts if part["type"] == "image"]
    return [PIL.Image.open(BytesIO(b64decode(source))).width for source in sources]


async def test_a_large_image_is_shrunk_so_that_many_more_can_follow(models):
    def objection(messages):
        return (
            len(widths(messages)) > 20 and max(widths(messages)) > 2000 and "exceeds for many-image requests"
        )

    messages = viewing(blank(2560), *map(blank, range(1, 25)))
    with claude(objection) as server:
        await ask(models, served_by(server, "messages"), messages[:3])
        await ask(models, served_by(server, "messages"), stored(messages))
    first, last = (body["messages"] for body in server.bodies)
    assert widths(last) == [2000, *range(1, 25)] and last[:3] == first


@pytest.mark.parametrize(("mode", "format"), [("P", "gif"), ("CMYK", "jpeg"), ("RGBA", "webp"), ("1", "png")])
def test_every_kind_of_image_can_be_shrunk(mode, format):
    large = blank(30, 9000, mode, format)
    small = images.fitted(Media(name="page", **large.model_dump()))
    assert PIL.Image.open(BytesIO(b64decode(small.base64))).size == (7, 2000)


def test_a_heavy_image_is_made_lighter_and_a_broken_large_one_is_left_out(monkeypatch):
    noise = encoded(PIL.Image.frombytes("RGB", (200, 200), random.Random(0).randbytes(120_000)))
    monkeypatch.setattr(images, "MAX_BASE64", 100_000)
    assert len(images.fitted(noise).base64) <= 100_000 < len(noise.base64)
    assert images.fitted(Image(media_type="image/png", base64=blank(3000).base64[:80])) is None


async def test_of_too_many_images_the_oldest_are_hidden(models):
    with claude(lambda messages: len(widths(messages)) > 5 and "Too much media: 12 images > 5") as server:
        await ask(models, served_by(server, "messages"), viewing(*map(blank, range(1, 13))))
    assert widths(server.bodies[-1]["messages"]) == [10, 11, 12]


@pytest.mark.parametrize("limit", ["enforced", "contract", "linked_organization"])
async def test_a_spending_limit_is_no_rate_limit(models, limit):
    details = {"error_code": f"{limit}_spend_limit_reached"}
    body = {"type": "error", "error": {"type": "rate_limit_error", "message": "Limited.", "details": details}}
    with canned(body, 429, "application/json") as server, pytest.raises(OutlastError) as failure:
        await ask(models, served_by(server, "messages"))
    assert failure.value.kind == "no_quota"
