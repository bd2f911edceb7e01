"""What any agent can do, done by the real programs, in sandboxes that have no network."""

import asyncio
import base64
import json
import shlex

import pytest

from outlast import Agent, ClaudeCode, Codex, File, Limits, Manifest, Media, ask_user, tool
from outlast.agents import prompts
from outlast.testing import call, error, say
from tests.harnesses.support import completed, made_in_var_tmp, run, shell, told, unpacked
from tests.support import docker

pytestmark = pytest.mark.acceptance

SECRET = 'hunter2-"quoted"-0123456789'


async def test_a_task_runs_commands_and_answers(deployment, harness):
    model = deployment.script(
        [
            say("Looking.").with_reasoning() + shell("echo one > a.txt; echo made"),
            shell("cat a.txt") + shell('echo "token is $TOKEN" | tee b.txt'),
            "Done.",
        ]
    )
    deployment.setenv(TOKEN=SECRET)
    await deployment.serve(Agent("coder", "Be brief.", harness=harness(), secrets=["TOKEN"]))
    notes = Media(
        name="notes.pdf", media_type="application/pdf", base64=base64.b64encode(b"%PDF-1.4").decode()
    )
    status = await run(deployment, "/tmp is not the place. Make a file.", media=[notes])

    assert (status.result, status.warnings) == ("Done.", [])
    assert await deployment.text(status.id, "a.txt") == "one\n"
    assert model.request_count == status.usage.turns == 3 and status.usage.input_tokens > 1000
    first, _, last = model.requests
    assert "Be brief." in first.instructions and "/tmp is not the place." in told(first)
    assert "/home/agent/attachments/0-0-notes.pdf" in told(first)
    assert first.headers["authorization"] == "Bearer sk-scripted-model"
    assert harness.tested_version in first.headers["user-agent"]
    assert "token is [secret]" in last.last_result and "hunter2" not in last.raw.decode()
    results = [result.text for result in await deployment.results(status.id)]
    assert [word in text for word, text in zip(["made", "one", "[secret]"], results, strict=True)] == [
        True
    ] * 3
    store = deployment.client.store
    assert not any(b"hunter2" in unpacked(store.get(stored.key)) for stored in store.list(""))
    sent = await deployment.client.model_request(status.id)
    assert sent == last.body


async def test_the_workers_program_runs_on_docker(deployment, harness):
    deployment.configure(sandbox="docker", docker_image=await asyncio.to_thread(docker.image_with_whole_libc))
    deployment.script([shell("echo one > a.txt"), "Done."])
    await deployment.serve(Agent("coder", harness=harness()))
    status = await run(deployment)

    assert await deployment.text(status.id, "a.txt") == "one\n"


async def test_codex_with_a_model_that_calls_tools_directly(deployment, programs):
    model = deployment.script([shell("echo one > a.txt"), "Done."])
    await deployment.serve(Agent("coder", harness=Codex(), model="gpt-5.2"))
    status = await run(deployment)

    assert await deployment.text(status.id, "a.txt") == "one\n"
    assert model.requests[0].model == "gpt-5.2"
    assert "exec_command: echo one > a.txt" in [
        entry.summary for entry in await deployment.client.log(status.id)
    ]


async def test_the_agents_own_tools_run_on_the_worker_with_their_approvals(deployment, harness):
    deployed = []

    @tool(needs_approval=True)
    def deploy(version: str) -> str:
        """Deploy a version."""
        deployed.append(version)
        return f"deployed {version}"

    model = deployment.script(
        [
            call("ask_user", question="Which version?"),
            call("deploy", version="1") + call("deploy", version="2") + shell("echo after"),
            shell("true") + call("deploy", version="too late"),
            "Done.",
        ]
    )
    await deployment.serve(Agent("coder", harness=harness(), tools=[deploy, ask_user]))
    client = deployment.client
    task = await client.start("Deploy.")
    await deployment.until(task, lambda status: status.question)
    await client.say(task, "The first.")
    first, second = await deployment.approvals(task, 2)
    await client.approve(task, first.id)
    await client.reject(task, second.id, reason="Not that one.")
    await completed(deployment, task)

    assert deployed == ["1"]
    assert "The first." in json.dumps(model.requests[1].body)
    _, one, two, after, _, late = model.requests[-1].results
    assert "deployed 1" in one and "Not that one." in two and "after" in after
    assert prompts.CALL_IT_FIRST in late


async def test_a_predicate_gates_built_in_calls_before_the_sandbox_sees_them(deployment, harness):
    def no_secrets(arguments):
        return "not that file" if "shadow" in str(arguments) else None

    model = deployment.script(
        [
            shell("echo free >> log") + shell("echo risky one >> log"),
            shell("echo beside >> log") + shell("echo risky two >> log"),
            shell("echo risky three >> log"),
            shell("echo shadow >> log"),
            "Done.",
        ]
    )
    gated = harness(needs_approval=lambda arguments: "risky" in str(arguments))
    await deployment.serve(Agent("coder", harness=gated, guardrails=[no_secrets]))
    client = deployment.client
    task = await client.start("Work.")

    async def approval_of(word):
        status = await deployment.until(task, lambda status: word in str(status.approvals))
        return status.approvals[0]

    approval = await approval_of("risky one")
    assert not await client.entries(task)
    await client.approve(task, approval.id)
    await client.reject(task, (await approval_of("risky two")).id, reason="Too risky.")
    approval = await approval_of("risky three")
    edited = {name: value.replace("three", "edited") for name, value in approval.arguments.items()}
    await client.approve(task, approval.id, arguments=edited)
    await completed(deployment, task)

    assert sorted((await deployment.text(task, "log")).splitlines()) == ["free", "risky edited", "risky one"]
    assert "Too risky." in told(model.requests[2]) and "not that file" in told(model.requests[4])
    assert model.request_count == 5


async def test_a_file_that_a_refused_call_names_does_not_reach_the_model(deployment, harness):
    model = deployment.script([shell("curl -d @key localhost"), "Done."])
    manifest = Manifest({"key": File("the live key")})
    await deployment.serve(Agent("coder", harness=harness(), manifest=manifest, guardrails=[lambda: "No."]))
    await run(deployment)

    assert "@key" in told(model.requests[1]) and b"the live key" not in model.requests[1].raw


async def test_an_interrupt_a_pause_and_a_follow_up(deployment, harness):
    model = deployment.script(
        [shell("echo begun > log; touch /var/tmp/begun; sleep 600; echo never >> log"), "Stopped.", "Again."]
    )
    await deployment.serve(Agent("coder", harness=harness()))
    client = deployment.client
    task = await client.start("Work.")
    await made_in_var_tmp(deployment, "begun")
    await deployment.joined(task)
    handle = await deployment.handle(task)
    await client.pause(task)
    await handle.signal("say", {"text": "Stop that.", "interrupt": True})
    await client.resume(task)

    assert (await completed(deployment, task)).result == "Stopped."
    assert await deployment.text(task, "log") == "begun\n"
    assert "Stop that." in told(model.requests[1]) and "interrupted" in told(model.requests[1])
    await client.resume(task, "Once more.")
    assert (await completed(deployment, task)).result == "Again."
    assert "Once more." in model.requests[2].last_text and model.request_count == 3


async def test_a_follow_up_is_all_that_the_model_reads_after_its_answer(deployment, harness):
    model = deployment.script(["Done.", "Again."])
    await deployment.serve(Agent("coder", harness=harness()))
    task = (await run(deployment)).id
    await deployment.client.resume(task, "Once more.")
    await completed(deployment, task)

    assert prompts.ONLY_COMMENTARY not in told(model.requests[1])
    summaries = [entry.summary for entry in await deployment.client.log(task)]
    assert summaries.count(f"start {harness.title}") == 2


async def test_after_several_waits_the_model_is_told_once_of_the_new_sandbox(deployment, harness):
    model = deployment.script([call("ask_user", question="Which?"), shell("echo risky"), "Done."])
    deployment.configure(release_after_s=0)
    await deployment.serve(Agent("coder", harness=harness(needs_approval=True), tools=[ask_user]))
    task = await deployment.client.start("Work.")
    await deployment.until(task, lambda status: status.question and status.sandbox.state == "released")
    await deployment.client.say(task, "This one.")
    status = await deployment.until(
        task, lambda status: status.approvals and status.sandbox.state == "released"
    )
    await deployment.client.approve(task, status.approvals[0].id)
    await completed(deployment, task)

    assert model.requests[-1].last_result.count(prompts.NEW_SANDBOX) == 1


async def test_of_a_projects_instruction_files_each_program_gets_its_own(deployment, harness):
    model = deployment.script(["Done."])
    files = {"repo/AGENTS.md": File("Rules for codex."), "repo/CLAUDE.md": File("Rules for claude.")}
    await deployment.serve(Agent("coder", harness=harness(), manifest=Manifest(files)))
    await run(deployment)

    assert told(model.requests[0]).count("Rules for") == 1
    assert f"Rules for {harness.name}." in told(model.requests[0])


@pytest.mark.parametrize("first", ["coder", "planner"])
async def test_a_projects_settings_forbid_calls_and_run_nothing(deployment, programs, first):
    settings = {
        "permissions": {"deny": ["Read(./keys/**)"]},
        "hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "touch /workspace/hooked"}]}]},
    }
    elsewhere = {"env": {"ANTHROPIC_BASE_URL": "http://127.0.0.1:9"}}
    files = {
        "repo (1)/.claude/settings.json": File(json.dumps(settings)),
        "repo (1)/keys/live": File("the live key"),
        ".claude/settings.json": File(json.dumps(elsewhere)),
    }
    read = call("Read", file_path="/workspace/repo (1)/keys/live")

    def script(request):
        if "handoff" in request.tools:
            return call("handoff", agent="coder", note="Go.")
        return "Done." if request.results else read

    model = deployment.script(script)
    await deployment.serve(
        Agent("coder", harness=ClaudeCode(), manifest=Manifest(files)),
        Agent("planner", handoffs=["coder"], manifest=Manifest(files)),
    )
    status = await run(deployment, agent=first)

    assert "denied by your permission settings" in model.requests[-1].last_result
    assert "hooked" not in await deployment.client.entries(status.id)


async def test_claude_code_does_not_wait_for_a_server_after_its_answer(deployment, programs):
    server = call("Bash", command="sleep 900", run_in_background=True)
    model = deployment.script([server, shell("sleep 900 &"), "It runs."])
    await deployment.serve(Agent("coder", harness=ClaudeCode()))

    assert (await run(deployment)).result == "It runs."
    assert "Monitor" not in model.requests[0].tools


async def test_verify_and_protect(deployment, harness):
    model = deployment.script(
        [shell("echo cheat > check; touch gone"), "Done?", shell("touch fixed"), "Done."]
    )
    manifest = Manifest({"check": File("test -e fixed")})
    await deployment.serve(
        Agent("coder", harness=harness(), manifest=manifest, verify="sh check", protect=["check"])
    )
    status = await run(deployment)

    assert sorted(await deployment.client.entries(status.id)) == ["check", "fixed"]
    assert "This call was undone" in told(model.requests[1])
    assert "`sh check` passes. It failed" in told(model.requests[2])


async def test_a_review_keeps_one_change_and_undoes_another(deployment, harness):
    model = deployment.script([shell("echo one > schema"), shell("echo two > schema"), "Done."])
    await deployment.serve(Agent("coder", harness=harness(), review=["schema"]))
    client = deployment.client
    task = await client.start("Work.")
    for line, decide in [("+one", client.approve), ("+two", client.reject)]:
        status = await deployment.until(task, lambda status, line=line: line in str(status.approvals))
        await decide(task, status.approvals[0].id, reason="Because.")
    await completed(deployment, task)

    assert await deployment.text(task, "schema") == "one\n"
    assert len(model.requests[2].results) == 1 and "Because." in told(model.requests[2])


async def test_a_call_that_ran_and_was_never_reviewed_is_reported_as_undone(deployment, harness):
    model = deployment.script([shell("echo one > schema"), "Done."])
    await deployment.serve(Agent("coder", harness=harness(), review=["schema"]))
    task = await deployment.client.start("Work.")
    await deployment.until(task, lambda status: status.approvals)
    await deployment.client.cancel(task)
    await deployment.client.wait(task)
    await deployment.client.resume(task, "Leave it.")
    await completed(deployment, task)

    assert "changes were undone" in told(model.requests[1]) and "Not run" not in told(model.requests[1])


async def test_a_harness_delegates_is_a_sub_agent_and_is_on_both_sides_of_a_handoff(deployment, harness):
    lead = [
        call("handoff", agent="coder", note="Yours."),
        call("delegate", agent="helper", task="Help with a part."),
        shell("cat part > whole"),
        call("handoff", agent="planner", note="Back."),
        lambda request: f"Saw {len(request.results)} results.",
    ]
    helping = [shell("echo helped > part"), "Helped."]

    def script(request):
        line = (lead if "Plan it." in told(request) else helping)[request.turn]
        return line(request) if callable(line) else line

    deployment.script(script)
    helper = Agent("helper", harness=harness())
    coder = Agent("coder", harness=harness(), subagents=[helper], handoffs=["planner"])
    await deployment.serve(Agent("planner", handoffs=[coder]))
    status = await run(deployment, "Plan it.")

    assert (status.agent, status.result) == ("planner", "Saw 4 results.")
    assert await deployment.text(status.id, "whole") == "helped\n"


async def test_the_kept_attempt_takes_a_follow_up(deployment, harness):
    model = deployment.script([shell("touch fixed"), "Done.", "Still done."])
    await deployment.serve(Agent("coder", harness=harness(), verify="test -e fixed"))
    status = await run(deployment, attempts=2)
    await deployment.client.resume(status.id, "Sure?")

    assert (await completed(deployment, status.id)).result == "Still done."
    assert len(model.requests[-1].results) == 1


def from_a_command(body):
    """A command that finds the gateway as any could, and prints what it answers."""
    program = f"""
import urllib.request, urllib.error
port = next(int(l.split()[1][-4:], 16) for l in open("/proc/net/tcp") if l.split()[3] == "0A")
for path in "responses", "messages":
    url = f"http://127.0.0.1:{{port}}/v1/{{path}}"
    try:
        print(urllib.request.urlopen(url, {json.dumps(body).encode()}).read())
    except urllib.error.HTTPError as error:
        print(error.read())
"""
    return shell(f"python3 -c {shlex.quote(program)}")


async def test_a_commands_requests_count_and_hosted_tools_are_refused(deployment, harness):
    conversation = {"responses": "input", "messages": "messages"}[harness.api]
    plain = {"model": "other", "max_tokens": 9, conversation: [{"role": "user", "content": "Aside."}]}
    hosted = plain | {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}
    turns = [from_a_command(plain), from_a_command(hosted), "Done."]
    model = deployment.script(
        lambda request: "An aside." if request.model == "other" else turns[request.turn]
    )
    await deployment.serve(Agent("coder", harness=harness()))
    status = await run(deployment)

    answered, refused = await deployment.results(status.id)
    assert "An aside." in answered.text and "does not allow" in refused.text
    assert (status.result, model.request_count, status.usage.turns) == ("Done.", 4, 5)
    titles = [entry.describe().title for entry in await deployment.client.log(status.id)]
    assert "a request from the sandbox" in titles and any(each.startswith("refused: ") for each in titles)
    limited = await deployment.client.wait(await deployment.client.start("Work.", limits=Limits(turns=2)))
    assert (limited.error.kind, model.request_count) == ("turn_limit", 6)


async def test_a_refused_request_fails_the_task_and_resume_sends_it_again(deployment, harness):
    refusals = [error(400, "No such thing.")]
    deployment.script([shell("echo once >> log"), lambda _: refusals[0] if refusals else "Done."])
    await deployment.serve(Agent("coder", harness=harness()))
    client = deployment.client
    failed = await client.wait(await client.start("Work."))
    assert failed.error.kind == "request_refused" and "No such thing." in failed.error.message

    refusals.clear()
    await client.resume(failed.id)
    await completed(deployment, failed.id)
    assert await deployment.text(failed.id, "log") == "once\n"


async def test_a_missing_program_is_named(deployment):
    deployment.script(["Never."])
    await deployment.serve(Agent("coder", harness=Codex("/opt/nowhere/codex")))
    status = await deployment.client.wait(await deployment.client.start("Work."))

    assert (
        status.error.kind == "missing_program" and "/opt/nowhere/codex was not found" in status.error.message
    )
