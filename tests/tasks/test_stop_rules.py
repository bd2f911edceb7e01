"""Limits, `verify`, code conversations and human input."""

import pytest

from outlast import Agent, CodeConversation, Limits, Model, Prices
from outlast.testing import call, say
from tests.tasks.support import question_at

PRICED = Model(prices=Prices(input=1000, output=1000))


@pytest.mark.parametrize(
    ("options", "kind", "raised"),
    [
        ({"max_turns": 1}, "turn_limit", Limits(turns=10)),
        ({"max_tokens": 10}, "token_limit", Limits(tokens=10**6)),
        ({"max_seconds": 3}, "time_limit", Limits(seconds=1000)),
        ({"max_cost": 0.01, "model": PRICED}, "cost_limit", Limits(cost=1000)),
    ],
)
@pytest.mark.usefixtures("replies_begin_in_time")
async def test_a_limit_ends_the_task_by_name_and_resume_raises_it(deployment, options, kind, raised):
    pause = "; sleep 3" if kind == "time_limit" else ""
    deployment.script([call("shell", command=f"echo once >> log.txt{pause}"), "Done."])
    await deployment.serve(Agent("coder", **options))
    client = deployment.client

    stopped = await client.run("Work.")
    assert (stopped.state, stopped.error.kind, stopped.usage.turns) == ("failed", kind, 1)
    await client.resume(stopped.id)
    assert (await client.wait(stopped.id)).error.kind == kind
    await client.resume(stopped.id, limits=raised)
    status = await client.wait(stopped.id)

    assert (status.result, status.usage.turns, len(deployment.model.requests)) == ("Done.", 2, 2)
    assert await deployment.text(status.id, "log.txt") == "once\n"


async def test_usage_counts_tokens_and_money_but_not_waiting(deployment):
    deployment.script([call("shell", command="true"), "Done."])
    await deployment.serve(Agent("coder", model=Model(prices=Prices(input=2, cached_input=0.5, output=8))))

    usage = (await deployment.client.run("Work.")).usage

    assert usage.input_tokens == sum(request.tokens for request in deployment.model.requests)
    assert usage.cached_tokens > 0 and usage.seconds > 0
    fresh = usage.input_tokens - usage.cached_tokens
    assert usage.cost == pytest.approx(
        (2 * fresh + 0.5 * usage.cached_tokens + 8 * usage.output_tokens) / 1e6
    )


async def test_endless_empty_replies_meet_the_default_turn_limit(deployment, monkeypatch):
    monkeypatch.setattr("outlast.engine.first.DEFAULT_MAX_TURNS", 5)
    deployment.script(say())
    await deployment.serve(Agent("coder"))

    status = await deployment.client.run("Work.")

    assert (status.error.kind, len(deployment.model.requests)) == ("turn_limit", 5)


async def test_verify_must_pass_also_after_a_handoff(deployment):
    deployment.script(
        [call("handoff", agent="b"), "Done, I think.", call("shell", command="touch ok"), "Done."]
    )
    await deployment.serve(Agent("a", handoffs=["b"], verify="ls ok"), Agent("b"))

    status = await deployment.client.run("Make it pass.")

    assert status.result == "Done."
    assert "No such file" in deployment.model.requests[2].last_text


async def test_a_code_conversation_runs_blocks_until_the_stop_word(deployment):
    deployment.script(
        [
            "I will say FINISHED when I am done.",
            "```python\nraise ValueError('first try')\n```\n```sh\ntouch skipped\n```\nFINISHED",
            "```text\nnot code\n```\n```bash\necho 6 > n\n```\n```py\nprint(int(open('n').read()) * 7)\n```",
            "It is 42. **FINISHED**",
        ]
    )
    await deployment.serve(Agent("coder", code=CodeConversation(stop_word="FINISHED")))

    status = await deployment.client.run("Multiply.")

    first, _, failed, ran = deployment.model.requests
    assert "FINISHED" in first.instructions and first.tools == []
    assert "Traceback" in failed.last_text and "raise ValueError('first try')" in failed.last_text
    assert "42" in ran.last_text
    assert (status.result, list(await deployment.client.entries(status.id))) == ("It is 42.", ["n"])


async def test_input_after_every_reply_can_stop_a_call(deployment):
    deployment.script([call("shell", command="touch no"), call("shell", command="touch yes"), "Done."])
    await deployment.serve(Agent("coder", human_input="always"))
    client = deployment.client
    task = await client.start("Work.")

    for turn, answer in enumerate(["Not that one.", "", ""], 1):
        question = await question_at(deployment, task, turn)
        await client.say(task, answer, reply_to=question.id)

    assert (await client.wait(task)).result == "Done."
    assert list(await client.entries(task)) == ["yes"]
    assert deployment.model.requests[1].results == ["Not run: a person stepped in before this call."]
