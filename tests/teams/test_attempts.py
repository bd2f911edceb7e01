"""Best of N."""

import itertools
import threading

import pytest

from outlast import OutlastError
from outlast.testing import call, say
from tests.support.waiting import until_async
from tests.teams.support import by_prompt, delegating, files_of, member, states, write

VERIFY = "grep -qx right answer"


def each_its_own(*turns):
    """Attempts send the same request, so they are told apart by their order of arrival."""
    numbers = itertools.count()
    return lambda _: turns[next(numbers)]


@pytest.mark.acceptance
async def test_the_first_that_passes_is_kept_and_the_rest_stay_readable(deployment):
    others_are_set = threading.Event()
    first = each_its_own(
        write("answer", "wrong"),
        write("answer", "right").after(others_are_set),
        write("answer", "slow") + call("ship"),
    )
    model = deployment.script([first, "Done.", lambda request: f"Heard: {request.last_text}"])
    await deployment.serve(member(verify=VERIFY, verify_rounds=1))
    client = deployment.client
    task = await client.start("Answer.", attempts=3)
    await deployment.until(task, lambda status: status.approvals and "failed" in states(status))

    await client.say(task, "Thanks.")
    others_are_set.set()

    status = await client.wait(task)
    assert (status.result, await files_of(client, task)) == ("Heard: Thanks.", {"answer": "right"})
    kept = {child.state: await deployment.text(child.id, "answer") for child in status.children}
    assert kept == {"completed": "right", "failed": "wrong", "cancelled": "slow"}
    assert status.usage.turns == model.request_count == 6
    assert deployment.sandboxes() == []


@pytest.mark.acceptance
async def test_attempts_from_any_step_of_a_fork(deployment):
    script = [write("notes", "kept"), write("answer", "wrong"), "Done.", write("answer", "right"), "Mended."]
    deployment.script(script)
    await deployment.serve(member(sandbox_tools=True))
    client = deployment.client
    origin = await client.run("Answer.")

    for step in (3, origin.step):  # Before a call has run, and after the final answer.
        status = await client.wait(await client.fork(origin.id, step, attempts=2, verify=VERIFY))

        assert (status.result, len(status.children)) == ("Mended.", 2)
        assert await files_of(client, status.id) == {"notes": "kept", "answer": "right"}
    assert await deployment.text(origin.id, "answer") == "wrong"


@pytest.mark.acceptance
async def test_when_none_passes_a_message_starts_new_ones(deployment):
    def reply(request):
        if request.turn:
            return "Done."
        return write("answer", "right" if "Try right." in request.user_texts else "wrong")

    model = deployment.script(reply)
    await deployment.serve(member(verify=VERIFY, verify_rounds=1))
    client = deployment.client
    failed = await client.run("Answer.", attempts=2)
    assert (failed.error.kind, failed.usage.turns) == ("attempts_failed", 4)

    await client.resume(failed.id, "Try right.")

    status = await client.wait(failed.id)
    assert (status.state, states(status)[:2], len(status.children)) == ("completed", ["failed"] * 2, 4)
    assert 4 + 2 <= status.usage.turns <= model.request_count
    assert await files_of(client, status.id) == {"answer": "right"}


@pytest.mark.acceptance
async def test_attempts_beyond_the_width_never_start_once_one_has_passed(deployment):
    all_are_running = threading.Event()
    first = each_its_own(say("Done.").after(all_are_running), *[call("ship")] * 9)
    model = deployment.script([first])
    await deployment.serve(member(verify="true"))
    task = await deployment.client.start("Answer.", attempts=10)
    await until_async(lambda: model.request_count == 8, 60)

    all_are_running.set()

    assert sorted(states(await deployment.client.wait(task))) == ["cancelled"] * 9 + ["completed"]
    assert model.request_count == 8


@pytest.mark.acceptance
async def test_the_task_goes_on_as_the_agent_that_its_attempt_ended_with(deployment):
    lead = [call("handoff", agent="coder"), delegating("part"), "Done.", write("more", "1"), "Also done."]
    deployment.script(by_prompt(lead=lead, part=[write("answer", "right")]))
    await deployment.serve(member("first", handoffs=["coder"], verify=VERIFY), member())
    client = deployment.client
    task = (await client.run("lead", attempts=2)).id
    with pytest.raises(OutlastError, match="kept attempt-"):
        await client.model_request(task)

    await client.resume(task, "And more.")

    status = await client.wait(task)
    assert (status.agent, status.result, len(status.children)) == ("coder", "Also done.", 2)
    assert await files_of(client, task) == {"answer": "right", "more": "1"}


async def test_attempts_need_a_check(deployment):
    model = deployment.script([])
    await deployment.serve(member())

    status = await deployment.client.run("Answer.", attempts=2)

    assert (status.error.kind, model.request_count) == ("needs_verify", 0)


@pytest.mark.acceptance
async def test_the_tasks_events_reach_its_attempts_once_and_its_warnings_stay(deployment):
    wait = call("wait_for_event", name="ci")
    deployment.script([wait, wait, "Done.", wait, "Done again."])
    await deployment.serve(member(verify="true", protect=["nothing"]))
    client = deployment.client
    task = await client.start("Wait.", attempts=2)
    await client.send(task, "ci", "early")
    await deployment.until(task, lambda status: states(status) == ["waiting"] * 2)

    await client.send(task, "ci", "late")
    assert "`protect` matches no path" in (await client.wait(task)).warnings[0]
    await client.resume(task, "Once more.")
    await client.send(task, "ci", "last")

    await client.wait(task)
    assert [result.text for result in await deployment.results(task)] == ['"early"', '"late"', '"last"']
