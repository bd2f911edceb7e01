"""What a task makes of a model server's errors and quirks."""

import time

import pytest

from outlast import Agent, Model, Outage, WebSearch, running, tool
from outlast.testing import ScriptedModel, call, error, refuse, say
from tests.cli.support import outlast
from tests.support.servers import free_port


async def test_attempts_bound_the_requests_exactly(deployment):
    deployment.script(error(500, headers={"retry-after-ms": "10"}))
    await deployment.serve(Agent("coder", model=Model(attempts=3)))

    status = await deployment.client.run("Work.")

    assert (status.error.kind, len(deployment.model.requests)) == ("model_unavailable", 3)


@pytest.mark.parametrize(
    ("turn", "kind"),
    [
        (error(429, "Out of credit.", code="insufficient_quota"), "no_quota"),
        (error(401, "Wrong key."), "bad_key"),
        (refuse("I will not."), "model_refused"),
    ],
)
async def test_a_fault_that_cannot_mend_is_named_after_one_request(deployment, turn, kind):
    deployment.script(turn)
    await deployment.serve(Agent("coder"))

    status = await deployment.client.run("Work.")

    assert (status.state, status.error.kind, len(deployment.model.requests)) == ("failed", kind, 1)


async def test_an_outage_is_shown_and_retry_after_is_honoured(deployment, gate):
    arrivals = []

    def script(request):
        if request.turn == 0:
            return call("handoff", agent="b")
        arrivals.append(time.monotonic())
        return error(429, "Slow down.", headers={"retry-after": "3"}).times(1, then=say("Done.").after(gate))

    deployment.script(script)
    await deployment.serve(Agent("a", handoffs=["b"]), Agent("b"))
    task = await deployment.client.start("Work.")

    retrying = (await deployment.until(task, lambda status: status.retrying)).retrying
    assert (retrying.what, retrying.attempt) == ("call model", 2) and "Slow down." in retrying.why
    gate.set()
    assert (await deployment.client.wait(task)).result == "Done."
    assert arrivals[1] - arrivals[0] >= 3


@pytest.mark.parametrize("api", ["responses", "chat", "messages"])
async def test_opaque_fields_and_the_cached_prefix_survive_a_wait_and_a_restart(deployment, api):
    deployment.script([call("deploy").with_reasoning().with_opaque_fields(), call("deploy"), "Done."])
    deploy = tool(lambda: "shipped", name="deploy", needs_approval=True)
    agent, client = Agent("coder", tools=[deploy], model=Model(api=api)), deployment.client
    task = await client.start("Ship it.")
    for key in ("1.0", "3.0"):
        async with deployment.serving(agent):
            status = await deployment.until(task, lambda s, key=key: key in [a.call for a in s.approvals])
        await (await deployment.handle(task)).signal(
            "decide", {"approval": status.approvals[0].id, "approved": True}
        )

    async with deployment.serving(agent):
        assert (await client.wait(task)).result == "Done."
    first, second, third = deployment.model.requests
    assert second.raw.startswith(first.raw[:-2]) and third.raw.startswith(second.raw[:-2])


async def test_a_reply_is_paid_for_once_while_its_commit_is_retried(deployment):
    outages = [Outage("policy_down", "The policy server is away.")] * 3

    def guardrail():
        if outages:
            raise outages.pop()

    deployment.script([call("ping"), "Done."])
    await deployment.serve(Agent("coder", tools=[tool(lambda: "pong", name="ping", guardrails=[guardrail])]))

    status = await deployment.client.run("Ping.")

    assert (status.result, outages, len(deployment.model.requests)) == ("Done.", [], 2)


async def test_replies_that_are_no_answer_go_back_to_the_model_on_every_api(deployment):
    model = deployment.script(
        [
            say("I will look.").unfinished(),
            call("handoff", agent="searcher").with_reasoning(),
            say("Searching.").with_reasoning().unfinished(),
            call("handoff", agent="closer").with_reasoning(),
            error(400, "No such argument.", code="tool_use_failed"),
            "Done.",
        ]
    )
    closer = Agent("closer", model=Model(api="chat"), sandbox_tools=False)
    searcher = Agent(
        "searcher", model="claude-sonnet-5-6", tools=[WebSearch()], handoffs=[closer], sandbox_tools=False
    )
    await deployment.serve(Agent("opener", handoffs=[searcher], sandbox_tools=False))

    assert (await deployment.client.run("Work.")).result == "Done."
    assert [each.api for each in model.requests] == ["responses"] * 2 + ["messages"] * 2 + ["chat"] * 2
    assert "web_search" in model.requests[2].tools
    assert "No such argument." in model.requests[-1].last_text


async def test_what_a_server_refused_is_not_sent_again_after_a_resume(deployment):
    def script(request):
        if "prompt_cache_key" in request.body:
            return error(400, "property 'prompt_cache_key' is unsupported")
        if b'"encrypted_content"' in request.raw:
            return error(400, "It could not be verified.", code="invalid_encrypted_content")
        return say("Done.").with_reasoning()

    model = deployment.script(script)
    await deployment.serve(Agent("coder", sandbox_tools=False))
    task = await deployment.client.start("Work.")
    for _ in range(2):
        await deployment.client.wait(task)
        await deployment.client.resume(task, "More.")

    assert (await deployment.client.wait(task)).result == "Done."
    assert [request.turn for request in model.requests] == [0, 0, 1, 1, 2]


@pytest.mark.parametrize("is_overflow", [True, False])
async def test_a_refusal_in_unknown_words_gets_one_compaction(deployment, is_overflow):
    def script(request):
        if request.tokens > 5000 or (request.turn == 6 and not is_overflow):
            return error(400, "Zu lang.")
        return call("read") if request.turn < 6 else "Done."

    deployment.script(script)
    read = tool(lambda: "x" * 3500, name="read")
    await deployment.serve(Agent("coder", tools=[read], sandbox_tools=False, model=Model(api="chat")))

    status = await deployment.client.run("Read.")

    assert status.result == "Done." if is_overflow else "Zu lang." in status.error.message
    assert [entry.kind for entry in await deployment.client.log(status.id)].count("compaction") == 1


async def test_an_agent_that_repeats_a_failing_call_is_told(deployment):
    model = deployment.script([call("absent")] * 2 + [call("ping")] + [call("absent")] * 3 + ["Done."])
    await deployment.serve(Agent("coder", tools=[tool(lambda: "pong", name="ping")], sandbox_tools=False))

    await deployment.client.run("Work.")

    assert ["has failed 3 times" in result for result in model.requests[-1].results] == [False] * 5 + [True]


async def test_an_address_that_never_answered_fails_doctor_and_is_waited_for(deployment):
    port = free_port()
    deployment.setenv(OPENAI_BASE_URL=f"http://127.0.0.1:{port}/v1")
    await deployment.serve()
    task = await deployment.client.start("Work.")

    assert "has never answered" in (await outlast("doctor", code=1)).stdout
    status = await deployment.until(task, lambda status: status.retrying)
    assert "has never answered" in status.retrying.why and "OPENAI_BASE_URL" in status.retrying.why
    with ScriptedModel("Done.", port=port) as model:
        status = await deployment.client.wait(task)
    assert (status.result, status.usage.input_tokens) == ("Done.", model.requests[0].tokens)


async def test_a_script_answers_for_an_agent_with_its_own_server(deployment):
    with ScriptedModel("Real.") as real:
        model = Model("m", base_url=real.url, api_key_env="ABSENT")
        async with running(Agent("coder", model=model, sandbox_tools=False), script="Scripted.") as client:
            assert ((await client.run("Work.")).result, real.request_count) == ("Scripted.", 0)
