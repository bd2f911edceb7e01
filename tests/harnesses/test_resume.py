"""The real programs go on exactly where they stopped."""

import pytest

from outlast import Agent, Model
from outlast.agents import prompts
from outlast.testing import harnesses, say
from tests.harnesses.support import completed, made_in_var_tmp, run, shell, told
from tests.support.sandboxes import destroy_sandboxes

pytestmark = pytest.mark.acceptance


def counting(turns):
    return [*(shell(f"echo {n} >> log; cat log").with_reasoning() for n in range(turns)), say("Done.")]


async def test_the_sandbox_is_lost_before_every_reply(deployment, harness):
    """The scripted model refuses thinking whose conversation has changed, as Claude does."""
    turns = counting(3)

    def script(request):
        destroy_sandboxes(deployment.home)
        return turns[request.turn]

    model = deployment.script(script)
    await deployment.serve(Agent("coder", harness=harness()))
    status = await run(deployment)

    assert (status.result, status.warnings) == ("Done.", [])
    assert await deployment.text(status.id, "log") == "0\n1\n2\n"
    assert [request.turn for request in model.requests] == [0, 1, 2, 3]
    assert all(prompts.NEW_SANDBOX in result for result in model.requests[-1].results)
    assert not any(b"Outlast resumed" in request.raw for request in model.requests)
    summaries = [entry.summary for entry in await deployment.client.log(status.id)]
    assert summaries.count(f"resumed {harness.title}") == 4


async def test_the_sandbox_is_lost_around_the_programs_own_compaction(deployment, harness):
    turns = [*(say("A long thought. " * 8000) + shell(f"echo {n} >> log") for n in range(5)), say("Done.")]

    def losing(turn):
        destroy_sandboxes(deployment.home)
        return turn

    model = deployment.script(
        lambda request: losing(turns[request.turn]), summary=lambda _: losing("So far.")
    )
    await deployment.serve(Agent("coder", harness=harness(), model=Model(context_window=120_000)))
    status = await run(deployment)

    # Resumed just after a compaction, Claude Code adds a reminder to its request.
    assert all("Claude Code was resumed, and its request differs" in each for each in status.warnings)
    assert await deployment.text(status.id, "log") == "0\n1\n2\n3\n4\n"
    summaries = [each.turn for each in model.requests if harnesses.asks_for_a_summary(each)]
    assert [each.turn for each in model.requests if not harnesses.asks_for_a_summary(each)] == [*range(6)]
    kinds = [entry.kind for entry in await deployment.client.log(status.id)]
    assert 0 < kinds.count("compaction") == len(summaries) == len(set(summaries))


async def test_the_sandbox_is_lost_again_and_again_under_one_command(deployment, harness):
    waiting = "touch /var/tmp/begun; until [ -e /var/tmp/go ]; do sleep 0.05; done; echo two >> log"
    model = deployment.script([shell("echo one >> log"), shell(waiting), "Done."])
    await deployment.serve(Agent("coder", harness=harness()))
    task = await deployment.client.start("Work.")
    for _ in range(4):
        await made_in_var_tmp(deployment, "begun")
        await deployment.destroy_sandboxes()
    (await made_in_var_tmp(deployment, "begun")).with_name("go").touch()
    status = await completed(deployment, task)

    assert (await deployment.text(task, "log"), status.warnings) == ("one\ntwo\n", [])
    assert [request.turn for request in model.requests] == [0, 1, 2]


async def test_after_a_lost_worker_the_same_process_goes_on(deployment, harness):
    waiting = (
        "echo run >> /var/tmp/runs; until [ -e /var/tmp/go ]; do sleep 0.05; done; cp /var/tmp/runs runs"
    )
    model = deployment.script([shell(waiting), "Done."])
    app = deployment.write_app(
        f"import outlast\ncoder = outlast.Agent('coder', harness=outlast.{harness.__name__}())"
    )
    worker = await deployment.spawn(app)
    task = await deployment.client.start("Work.")
    runs = await made_in_var_tmp(deployment, "runs")
    await deployment.joined(task)
    worker.kill()
    await deployment.spawn(app)
    runs.with_name("go").touch()
    await completed(deployment, task)

    assert await deployment.text(task, "runs") == "run\n"
    assert model.request_count == 2
    assert not any("resumed" in entry.summary for entry in await deployment.client.log(task))


async def test_a_fork_from_the_middle_has_that_steps_files_and_conversation(deployment, harness):
    turns = counting(3)
    model = deployment.script(
        lambda request: (
            turns[request.turn]
            if "Go another way." not in told(request)
            else [shell("echo other >> log"), say("Forked.")]["echo other" in str(request.body)]
        )
    )
    await deployment.serve(Agent("coder", harness=harness()))
    origin = await run(deployment)
    client = deployment.client
    middle = [entry.step for entry in await client.log(origin.id) if entry.kind == "tool"][1]
    fork = await completed(deployment, await client.fork(origin.id, middle, say="Go another way."))

    assert (fork.result, fork.warnings) == ("Forked.", [])
    assert await deployment.text(fork.id, "log") == "0\n1\nother\n"
    assert await deployment.text(origin.id, "log") == "0\n1\n2\n"
    at_the_step, first_of_the_fork = model.requests[2], model.requests[4]
    assert first_of_the_fork.results == at_the_step.results and "Work." in told(first_of_the_fork)
    assert model.request_count == 6


async def test_a_fork_with_another_model_sends_its_first_request_to_that_model(deployment, harness):
    model = deployment.script([shell("echo one >> log"), "Done."])
    await deployment.serve(Agent("coder", harness=harness()))
    origin, client = await run(deployment), deployment.client
    step = next(entry.step for entry in await client.log(origin.id) if entry.kind == "model") - 1
    other = {"codex": "gpt-5.2", "claude": "claude-sonnet-4-5"}[harness.name]
    await completed(deployment, await client.fork(origin.id, step, model=other))

    assert [(request.model, request.turn) for request in model.requests[2:]] == [(other, 0), (other, 1)]


async def test_a_lost_session_and_a_killed_program_are_told_and_the_task_goes_on(deployment, harness):
    model = deployment.script(
        [
            shell("echo one >> log; kill -9 $(ps -o sid= -p $PPID); sleep 5"),
            shell("rm -r ~/.outlast; kill -9 $(ps -o sid= -p $PPID); sleep 5"),
            "Done.",
        ]
    )
    await deployment.serve(Agent("coder", harness=harness()))
    status = await run(deployment, "The first prompt.")

    assert await deployment.text(status.id, "log") == "one\n"
    assert "ended during this call" in told(model.requests[1])
    assert "session is gone" in status.warnings[-1] and "The first prompt." in told(model.requests[2])


async def test_a_step_stores_in_proportion_to_what_it_adds(deployment, harness):
    def stored():
        return sum(
            path.stat().st_size for path in (deployment.directory / "store").rglob("*") if path.is_file()
        )

    sizes = []

    def script(request):
        sizes.append(stored())
        return shell("head -c 6000 /dev/urandom | base64") if request.turn < 40 else "Done."

    deployment.script(script, record=False)
    await deployment.serve(Agent("coder", harness=harness()))
    await run(deployment)

    early, late = sizes[20] - sizes[5], sizes[40] - sizes[25]
    assert late < 2 * early and late / 15 < 100_000
