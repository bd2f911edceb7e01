"""Tasks of any length and size keep a small history."""

import itertools

import pytest

from outlast import Agent, Model, tool
from outlast.testing import call, say

STEP_BUDGET_BYTES = 5000


async def history_bytes(deployment, task):
    return sum(event.ByteSize() for history in await deployment.histories(task) for event in history.events)


@pytest.mark.acceptance
@pytest.mark.parametrize(
    "opening", [call("shell", command="true"), call("handoff", agent="b")], ids=["root", "child"]
)
async def test_a_pair_of_steps_adds_little_history_whatever_its_size(deployment, opening, monkeypatch):
    def script(request):
        pairs = int(request.prompt.split()[0])
        big = call("shell", command=f"seq 1000 1999 | tee out-{request.turn} # {'é' * 3000}")
        return opening if request.turn == 0 else big if request.turn <= pairs else "Done."

    deployment.script(script, record=False)
    await deployment.serve(Agent("a", handoffs=["b"]), Agent("b"))
    few = await deployment.client.run("1 pair")
    many = await deployment.client.run("100 pairs " + "filler " * 115_000)

    assert many.state == "completed" and many.usage.turns == 102
    added = await history_bytes(deployment, many.id) - await history_bytes(deployment, few.id)
    assert added / 99 < STEP_BUDGET_BYTES


async def test_megabytes_travel_by_reference(deployment):
    prompt, argument, result, answer = (letter * 5_000_000 for letter in "pare")

    @tool
    def digest(text: str) -> str:
        assert text == argument
        return result

    deployment.script([call("digest", text=argument), say(answer)])
    await deployment.serve(Agent("coder", tools=[digest], model=Model(context_window=10**8)))

    status = await deployment.client.run(prompt)

    last = deployment.model.requests[-1]
    assert (status.result == answer, last.prompt == prompt, last.results == [result]) == (True, True, True)
    assert (await (await deployment.handle(status.id)).result())["result_truncated"]
    assert await history_bytes(deployment, status.id) < 30_000


@pytest.mark.acceptance
@pytest.mark.usefixtures("patient_decisions")
async def test_continue_as_new_between_any_two_steps_loses_nothing(deployment):
    @tool(needs_approval=True)
    def deploy(n: int) -> int:
        return n

    append = call("shell", command="echo x >> f")
    gated = call("deploy", n=1) + call("deploy", n=2)
    deployment.configure(max_history_events=10)
    deployment.script([append, gated, call("handoff", agent="b"), append, gated, append, "Done."])
    await deployment.serve(Agent("a", tools=[deploy], handoffs=["b"]), Agent("b", tools=[deploy]))
    client, numbers = deployment.client, itertools.count()
    task = await client.start("Work.")

    said = []
    for agent in "ab":
        status = await deployment.until(
            task, lambda s, agent=agent: len(s.approvals) == 2 and s.agent == agent
        )
        for _ in range(15):  # Enough to fill the root's history while its child waits.
            said.append(f"message {next(numbers)}")
            await client.say(task, said[-1])
        for approval in reversed(status.approvals):
            assert (await client.approve(task, approval.id)).approved
    status = await client.wait(task)

    last = deployment.model.requests[-1]
    assert (status.result, await deployment.text(task, "f")) == ("Done.", "x\n" * 3)
    assert [text for text in last.user_texts if text.startswith("message")] == said
    assert [result for result in last.results if result.isdigit()] == ["1", "2", "1", "2"]
    assert len(await deployment.histories(task)) > 15
    await deployment.replay(task)


@pytest.mark.parametrize(("window", "refused"), [(8000, False), (10**6, True)], ids=["ahead", "on refusal"])
async def test_a_long_conversation_is_compacted_and_the_log_keeps_all(deployment, window, refused):
    @tool
    def read(n: int) -> str:
        return f"page {n} " + "word " * 600

    deployment.script(
        lambda request: call("read", n=request.turn) if request.turn < 25 else "Done.", context_limit=9000
    )
    agent = Agent("reader", tools=[read], sandbox_tools=False, model=Model(context_window=window))
    await deployment.serve(agent)

    status = await deployment.client.run("Read the book.")

    requests, log = deployment.model.requests, await deployment.client.log(status.id)
    assert status.result == "Done." and requests[-1].prompt == "Read the book."
    assert any(request.tokens > 9000 and not request.is_compaction for request in requests) == refused
    assert sum(entry.kind == "compaction" for entry in log) >= 2
    assert [result.text.split()[1] for result in await deployment.results(status.id)] == [
        str(n) for n in range(25)
    ]

    # A new worker reads the context back from the last compaction on.
    await deployment.client.wait(await deployment.client.fork(status.id, status.step - 1))
    assert requests[-1].body["input"] == requests[-2].body["input"]


async def test_a_result_larger_than_the_context_is_clipped_for_the_model_only(deployment):
    deployment.script([call("dump"), "Done."], context_limit=20_000)
    await deployment.serve(Agent("coder", tools=[tool(lambda: "x" * 2_000_000, name="dump")]))

    status = await deployment.client.run("Dump it.")

    assert status.result == "Done."
    assert len((await deployment.results(status.id))[0].text) == 2_000_000


async def test_a_workspace_past_its_limit_is_undone_and_the_task_goes_on(deployment):
    deployment.configure(max_files=50, max_workspace_bytes=10**7)
    commands = ["echo kept > f", "rm f; touch $(seq 100)", "truncate -s 1T sparse", "ls; cat f"]
    deployment.script([*(call("shell", command=command) for command in commands), "Done."])
    await deployment.serve(Agent("coder"))

    status = await deployment.client.run("Work.")

    _, files, size, after = await deployment.results(status.id)
    assert "50" in files.text and "undone" in files.text and "undone" in size.text
    assert after.text.startswith("f\nkept")
    assert (len(status.warnings), deployment.sandboxes()) == (2, [])
