"""With `review`, a step that changed those paths waits for a decision on its actual diff."""

import json

import pytest

from outlast import Agent, OutlastError, Sandbox, ToolContext, ask_user, tool
from outlast.testing import call
from tests.support.waiting import until_async
from tests.support.web_server import WebServer

MIGRATE = "mkdir -p db; head -c 8 /dev/urandom | od -x > db/1.sql; echo ran >> log; echo ran >> ~/log"


def shell(command):
    return call("shell", command=command)


async def files(deployment, task):
    return [each.path for each in await deployment.client.diff(task, everything=True)]


@pytest.mark.usefixtures("patient_decisions")
async def test_approving_keeps_exactly_those_bytes_though_the_machine_is_lost(deployment):
    deployment.script(
        [shell("touch free"), shell(f"{MIGRATE}; seq 999 > db/2.sql"), shell("cat log"), "Done."]
    )
    app = deployment.write_app("from outlast import Agent\na = Agent('a', review=['db/**'])")
    worker = await deployment.spawn(app)
    task = await deployment.client.start("Go.")
    [approval] = await deployment.approvals(task)
    [in_history] = (await (await deployment.handle(task)).query("status"))["approvals"]

    assert approval.review.paths == ["db/1.sql", "db/2.sql"] and not approval.review.wrote_outside
    assert "+999\n" in approval.review.diff and approval.review.diff.endswith("+ran\n")
    assert in_history["truncated"] and len(json.dumps(in_history)) < 2500
    assert await files(deployment, task) == ["free"]
    details = (await (await deployment.handle(task)).query("__temporal_workflow_metadata")).current_details
    assert "db/1.sql\ndb/2.sql" in details and "+++ b/db/1.sql\n" in details
    with pytest.raises(OutlastError, match="as it is"):
        await deployment.client.approve(task, approval.id, arguments={"command": "true"})
    worker.kill()
    await deployment.destroy_sandboxes()
    await deployment.client.approve(task, approval.id, by="ada")
    await deployment.spawn(app)

    await deployment.client.wait(task)
    assert f"+{(await deployment.text(task, 'db/1.sql')).splitlines()[0]}\n" in approval.review.diff
    assert (await deployment.results(task))[-1].text == "ran\n"
    [kept] = [entry for entry in await deployment.client.log(task) if entry.call and entry.call.decision]
    assert (kept.workspace, kept.call.decision.by) == (approval.review.after, "ada")
    await deployment.replay(task)


async def test_rejecting_undoes_the_step_and_keeps_a_later_calls_approval(deployment):
    ship = tool(lambda: "shipped", name="ship", needs_approval=True)
    deployment.script([call("ship") + shell(MIGRATE) + call("ship"), shell("ls . ~"), "Done."])
    await deployment.serve(Agent("a", tools=[ship], review=["db/**"]))
    task = await deployment.client.start("Go.")
    for approval in reversed(await deployment.approvals(task, 2)):
        await deployment.client.approve(task, approval.id)
    status = await deployment.until(task, lambda status: any(each.review for each in status.approvals))
    await deployment.client.reject(task, status.approvals[0].id, reason="No new tables.")

    await deployment.client.wait(task)
    _, rejected, shipped, listing = await deployment.results(task)
    assert rejected.is_error and "undone" in rejected.full_text and "No new tables." in rejected.full_text
    assert shipped.text == "shipped"
    assert "log" not in listing.text and await files(deployment, task) == []


async def test_a_function_a_sub_agent_and_a_check_are_reviewed_after_a_handoff(deployment):
    @tool
    def write(ctx: ToolContext) -> None:
        ctx.files.write_text("db/function", "x")

    def reply(request):
        if request.prompt == "Help.":
            return "Done." if request.turn else shell("echo y > db/child")
        steps = [
            call("handoff", agent="b"),
            call("write"),
            call("delegate", agent="c", task="Help."),
            "Done.",
        ]
        return steps[request.turn]

    deployment.script(reply)
    b = Agent("b", tools=[write], subagents=["c"], verify="echo z > db/check")
    await deployment.serve(Agent("a", handoffs=["b"], review=["db/**"]), b, Agent("c"))
    task, seen = await deployment.client.start("Go."), []
    for _ in range(3):
        status = await deployment.until(task, lambda s: s.approvals and s.approvals[0].review not in seen)
        seen.append(status.approvals[0].review)
        await deployment.client.approve(task, status.approvals[0].id)

    assert (await deployment.client.wait(task)).result == "Done."
    assert [each.paths for each in seen] == [["db/function"], ["db/child"], ["db/check"]]
    assert {"db/check", "db/child", "db/function"} <= set(await files(deployment, task))


async def test_a_background_jobs_change_is_reviewed_in_the_middle_of_a_wait(deployment):
    deployment.configure(release_after_s=600)
    job = "mkdir db; (until [ -e go ]; do sleep 0.1; done; echo job > db/job; sleep 600) >/dev/null 2>&1 &"
    deployment.script([shell(job), call("ask_user", question="Go on?"), shell("ls db"), "Done."])
    await deployment.serve(Agent("a", tools=[ask_user], review=["db/**"]))
    task = await deployment.client.start("Go.")

    await deployment.until(task, lambda status: status.question)
    [db] = deployment.home.glob("**/workspace/db")
    (db.parent / "go").touch()
    await until_async(lambda: (db / "job").exists() and (db / "job").read_text())
    await deployment.client.pause(task)
    await deployment.until(task, lambda s: s.state == "paused" and s.sandbox.state == "released")
    await deployment.client.resume(task)
    status = await deployment.until(task, lambda status: status.state == "waiting" and status.approvals)
    [approval] = status.approvals
    await deployment.client.approve(task, approval.id)
    await deployment.until(task, lambda status: status.question)
    await deployment.client.say(task, "Yes.")

    assert (await deployment.client.wait(task)).result == "Done."
    assert f"+{await deployment.text(task, 'db/job')}" in approval.review.diff


async def test_a_cancelled_task_lacks_the_change_and_a_resume_asks_again_or_drops_it(deployment):
    deployment.script([shell(MIGRATE), lambda request: request.last_result])
    await deployment.serve(Agent("a", review=["db/**"]))
    task = await deployment.client.start("Go.")
    [first] = await deployment.approvals(task)
    await deployment.client.cancel(task)
    await deployment.client.wait(task)
    assert await deployment.client.diff(task) == []

    fork = await deployment.client.fork(task, first.review.step, say="Leave the database alone.")
    await deployment.client.resume(task)
    [again] = await deployment.approvals(task)
    await deployment.client.approve(task, again.id)

    assert again.review == first.review and again.id != first.id
    assert "nobody approved" in (await deployment.client.wait(fork)).result
    await deployment.client.wait(task)
    assert await files(deployment, fork) == [] and "db/1.sql" in await files(deployment, task)


async def test_a_predicate_sees_the_change_and_a_webhook_the_diff_and_the_outside_write(deployment, tmp_path):
    server = deployment.cleanup.enter_context(WebServer(tmp_path, respond=lambda request: b"ok"))
    deployment.configure(webhook_url=f"{server.url}/hook", webhook_secret="whsec_" + "A" * 44)
    drop = f"curl -s -d x {server.url}/; (seq 999; echo DROP TABLE) > a.sql"
    deployment.script([shell("echo SELECT > a.sql"), shell(drop), "Done."])
    sandbox = Sandbox(network=[server.host])
    await deployment.serve(Agent("a", sandbox=sandbox, review=lambda change: "+DROP" in change.diff))
    await deployment.client.start("Go.")

    [hook] = await until_async(lambda: [each for each in server.received if each.path == "/hook"])
    approval = json.loads(hook.body)["approval"]
    assert approval["review"]["paths"] == ["a.sql"] and "-SELECT\n+1\n" in approval["review"]["diff"]
    assert "+500\n" in approval["review"]["diff"] and not approval["truncated"]
    assert approval["review"]["wrote_outside"] and "outside" in approval["notice"]


async def test_a_predicate_reads_every_file_or_a_person_is_asked(deployment):
    unasked = ["echo out/ > .gitignore", r"mkdir out __pycache__; printf '\0' | tee out/a.o __pycache__/a"]
    asked = {
        r"printf 'DROP caf\xe9\n' > latin.sql": "+DROP caf\ufffd\n",
        r"printf 'D\0R\0O\0P\0' > utf16.sql": "Binary files /dev/null and b/utf16.sql differ\n",
        "echo DROP > out/ignored.sql": "+DROP\n",
    }
    seen = []
    deployment.script([*map(shell, [*unasked, *asked]), "Done."])
    await deployment.serve(Agent("a", review=lambda change: seen.append(change) or "DROP" in change.diff))
    task, decided = await deployment.client.start("Go."), []

    for ending in asked.values():
        status = await deployment.until(task, lambda s: s.approvals and s.approvals[0].id not in decided)
        [approval] = status.approvals
        assert approval.review.diff.endswith(ending)
        decided.append(approval.id)
        await deployment.client.approve(task, approval.id)

    assert (await deployment.client.wait(task)).result == "Done."
    assert seen[1].paths == ["out/a.o"]
