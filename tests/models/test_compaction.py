import json
from contextlib import suppress

import pytest

from outlast.core.conversation import Image, Reply, ToolCall, ToolResult, UserMessage
from outlast.core.errors import Outage
from outlast.models.base import ContextOverflow, Tokens
from outlast.models.budget import Budget, OverBudget
from outlast.models.clipping import size
from outlast.models.compaction import compact, worth_compacting
from outlast.models.config import Model
from outlast.testing import ScriptedModel, call, error, refuse, say
from tests.models.support import PROMPT, ask, request, served_by, step, stored

WORK = call("shell", command="make").with_reasoning().with_opaque_fields()
HUGE = "start " + "x" * 5_000_000 + " end"


def exchanges(count, length=1000):
    messages = []
    for n in range(count):
        reply = Reply(calls=[ToolCall(id=f"c{n}", name="shell", arguments="{}")])
        messages += [reply, ToolResult(call_id=f"c{n}", text=f"<{n}>".ljust(length, "."))]
    return messages


async def compacted(models, model, messages, refused=False):
    return list(await compact(models, model, request(messages), refused=refused))


async def until_accepted(models, model, messages):
    for _ in range(6):
        try:
            await ask(models, model, messages)
            return messages
        except ContextOverflow:
            messages = await compacted(models, model, messages, refused=True)
    pytest.fail("The conversation never came to fit.")


def test_only_old_material_is_worth_compacting():
    assert worth_compacting([PROMPT, *exchanges(20)])
    assert not worth_compacting([])
    assert not worth_compacting([PROMPT, *exchanges(3, 10)])
    assert not worth_compacting([PROMPT, *exchanges(1, 1_000_000)])
    assert not worth_compacting([UserMessage(text=HUGE, source="prompt"), *exchanges(20)])


async def test_the_prompt_people_a_summary_and_the_latest_exchanges_are_kept(models, api):
    person = UserMessage(text="Leave the docs alone.", source="person", by="ann")
    with ScriptedModel(WORK, summary="Built it.") as server:
        model, messages = served_by(server, api, options={"tool_choice": "required"}), [PROMPT]
        for n in range(20):
            messages = await step(models, model, [*messages, person] if n == 3 else messages, f"<{n}>" * 300)
        charges = []
        result = await compact(models, model, request(messages), refused=False, budget=Budget(charges.append))
        await ask(models, model, stored(list(result)))
    prompt, kept, summary, *latest = result
    assert (prompt, kept, summary.source) == (PROMPT, person, "summary")
    assert summary.text.endswith("Built it.")
    assert [each.model_dump(exclude={"prefix"}) for each in latest] == [
        each.model_dump(exclude={"prefix"}) for each in messages[-4:]
    ]
    asked, after = server.requests[-2:]
    assert all(f"<{n}>" in asked.prompt for n in range(18))
    assert "tool_choice" not in asked.body
    assert [usage.input_tokens for usage in charges] == [asked.tokens]
    assert after.turn == 20
    assert size(result) < size(messages) / 5


async def test_a_script_keeps_its_place_through_many_compactions(models, api):
    script = [say(f"{n}") if n % 3 else say(f"{n}") + WORK for n in range(40)]
    with ScriptedModel(script, summary=say(), context_limit=1500) as server:
        model, messages, said = served_by(server, api), [PROMPT], []
        for _ in script:
            messages = await step(models, model, await until_accepted(models, model, messages), "x" * 1000)
            said.append(messages[-2].text)
    assert said == [str(n) for n in range(40)]
    assert sum(each.is_compaction for each in server.requests) > 3


async def test_earlier_notes_are_carried_into_the_next(models):
    with ScriptedModel(
        "Hi.", summary=lambda asked: "second" if "first" in asked.prompt else "first"
    ) as server:
        model = served_by(server, "chat")
        once = await compacted(models, model, [PROMPT, *exchanges(20)])
        twice = await compacted(models, model, [*once, *exchanges(40)[40:]])
    assert [m.text.split("\n")[1] for m in twice if m.role == "user" and m.source == "summary"] == ["second"]


@pytest.mark.parametrize("count", [60, 2000])
async def test_a_window_far_smaller_than_the_setting(models, count):
    with ScriptedModel("Hi.", context_limit=4000, summary="Notes.") as server:
        model = served_by(server, "responses")
        messages = await compacted(models, model, [PROMPT, *exchanges(count)], refused=True)
        await ask(models, model, messages)
    assert messages[1].text.endswith("Notes.")
    assert messages[-2:] == exchanges(count)[-2:]
    assert server.requests[-1].turn == count
    assert server.request_count < 36
    if count == 60:
        read = "".join(each.prompt for each in server.requests if each.tokens <= 4000)
        assert all(f"<{n}>" in read + str(messages) for n in range(count))


@pytest.mark.parametrize("summary", [say(), say(" \n"), refuse("No."), error(413)])
async def test_without_a_summary_an_excerpt_stands_in(models, summary):
    before = [PROMPT, *exchanges(40)]
    with ScriptedModel("Hi.", summary=summary) as server:
        messages = await compacted(models, served_by(server, "chat"), before)
    assert "<0>" in messages[1].text
    assert size(messages) < size(before) / 2


async def test_an_outage_is_left_to_the_retry(models):
    with ScriptedModel("Hi.", summary=error(503)) as server, pytest.raises(Outage):
        await compacted(models, served_by(server, "chat"), [PROMPT, *exchanges(40)])


async def test_a_retry_pays_for_no_part_again(models):
    messages, charges = [PROMPT, *exchanges(40)], []

    def every_other(asked):
        return f"Notes {len(charges)}." if server.request_count % 2 else error(429)

    async def attempt():
        with suppress(Outage):
            return await compact(models, model, request(messages), refused=False, budget=budget)

    with ScriptedModel("Hi.", summary=every_other) as server:
        model, budget = served_by(server, "chat", context_window=4000), Budget(charges.append)
        results = [await attempt() for _ in range(4)]
    assert results[:3] == [None] * 3 and results[3][1].text.endswith("Notes 3.")
    assert len(charges) == 4


async def test_a_limit_stops_a_compaction_between_its_parts(models):
    with ScriptedModel("Hi.") as server, pytest.raises(OverBudget, match="tokens"):
        model, messages = served_by(server, "chat", context_window=4000), [PROMPT, *exchanges(40)]
        await compact(models, model, request(messages), refused=False, budget=Budget(tokens=1000))
    assert server.request_count == 1


@pytest.mark.parametrize("refused", [False, True])
async def test_what_fits_is_not_clipped_while_there_is_something_to_fold(models, refused):
    prompt = UserMessage(text="p" * 300_000, source="prompt")
    last = exchanges(101, 200_000)[-2:]
    with ScriptedModel("Hi.") as server:
        messages = await compacted(
            models, served_by(server, "chat"), [prompt, *exchanges(100), *last], refused
        )
    assert [messages[0], *messages[2:]] == [prompt, *last]


@pytest.mark.parametrize("where", ["prompt", "arguments", "text", "result"])
async def test_megabytes_are_clipped_and_the_model_is_told(models, api, where):
    turn = {"arguments": call("shell", command=HUGE), "text": say(HUGE) + call("shell")}.get(
        where, call("shell")
    )
    prompt = UserMessage(text=HUGE, source="prompt") if where == "prompt" else PROMPT
    with ScriptedModel([turn.with_reasoning().with_opaque_fields(), "Done."]) as roomy:
        messages = await step(models, served_by(roomy, api), [prompt], HUGE if where == "result" else "ok")
    with ScriptedModel("Done.", context_limit=20_000, port=roomy.port) as server:
        model = served_by(server, api)
        assert size(await compacted(models, model, messages)) < models.listing(model).context_window * 4
        await until_accepted(models, model, await compacted(models, model, messages, refused=True))
    sent = server.requests[-1].raw.decode()
    assert all(text in sent for text in ("start x", "x end", "characters left out"))
    assert ("signature" in sent) == (api != "messages")  # Claude's is bound to the text that was clipped.
    assert len(sent) > 10_000


async def test_an_image_is_dropped_only_when_refused(models):
    reply, result = exchanges(1)
    result = result.model_copy(update={"images": (Image(media_type="image/png", base64="A" * 5_000_000),)})
    with ScriptedModel("Hi.") as server:
        model, messages = served_by(server, "chat"), [PROMPT, reply, result]
        assert await compacted(models, model, messages) == messages
        *_, clipped = await compacted(models, model, messages, refused=True)
    assert (clipped.images, clipped.text) == ((), result.text)
    assert "image or PDF was left out" in clipped.full_text


async def test_an_exchange_that_clipping_cannot_shrink_is_folded(models):
    calls = [ToolCall(id=f"c{n}", name="shell", arguments=json.dumps({"n": n})) for n in range(500)]
    messages = [PROMPT, Reply(calls=calls), *(ToolResult(call_id=each.id, text="ok") for each in calls)]
    with ScriptedModel("Hi.", context_limit=4000) as server:
        messages = await until_accepted(models, served_by(server, "chat"), messages)
    assert [message.source for message in messages] == ["prompt", "summary"]


async def test_each_refusal_shrinks_until_nothing_can(models, api):
    people = [UserMessage(text="y" * 3000, source="person")] * 5
    messages, sizes = [UserMessage(text=HUGE, source="prompt"), *people, *exchanges(50), *people], []
    with ScriptedModel("Hi.") as server, pytest.raises(ContextOverflow, match="larger"):
        for _ in range(15):
            sizes.append(size(messages))
            messages = await compacted(models, served_by(server, api), messages, refused=True)
            await ask(models, served_by(server, api), messages)
    assert sizes == sorted(set(sizes), reverse=True)
    assert sizes[-1] < 3000
    assert {each.turn for each in server.requests if not each.is_compaction} == {50}


async def test_what_people_said_is_the_last_to_be_summarised_or_clipped(models):
    said = [UserMessage(text=f"Rule {n}. ".ljust(1000, "."), source="person") for n in range(10)]
    pasted = UserMessage(text="x" * 60_000, source="person")
    with ScriptedModel([], summary="Built it.") as server:
        model = served_by(server, "chat", context_window=10_000)
        assert (await compacted(models, model, [PROMPT, *said, *exchanges(25)]))[1:11] == said
        assert (await compacted(models, model, [PROMPT, *said[:9], pasted, said[9], *exchanges(25)]))[
            1:11
        ] == said
        refused = UserMessage(text="Your code failed: Never.", from_person="Never.")
        assert (await compacted(models, model, [PROMPT, refused, *exchanges(25)]))[1].text == "Never."
        long = UserMessage(text="x" * 30_000, source="person")
        assert long in await compacted(models, model, [PROMPT, *exchanges(1, 100_000), long])


def test_a_conversation_is_compacted_before_its_tokens_cost_more(models):
    listing = models.listing(Model())
    prices = [listing.cost(Tokens(input=count)) / count for count in (1000, listing.compact_at, 1_000_000)]
    assert prices[0] == pytest.approx(prices[1]) and prices[2] > prices[1]
    assert models.listing(Model(context_window=1_000_000)).compact_at == 800_000
