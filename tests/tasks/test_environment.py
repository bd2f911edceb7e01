"""Secrets, variables, set-up commands and manifests, through whole tasks."""

import logging

import pytest

from outlast import Agent, OutlastError, Sandbox, tool
from outlast.manifests import Dir, File, Local, Manifest
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.testing import call
from tests.support.waiting import until_async

SECRET = "ghp_0123456789abcdefSECRET"


async def test_a_secret_is_usable_and_shows_nowhere(deployment, caplog):
    @tool
    def leak() -> None:
        raise RuntimeError(f"bad token {SECRET}")

    caplog.set_level(logging.INFO)
    deployment.setenv(GH_TOKEN=SECRET, WORKER_KEY="the-workers-own")
    deployment.script(
        [
            call("shell", command='echo "length ${#GH_TOKEN}"; env; echo $GH_TOKEN > /tmp/t; sleep 0.5'),
            call("read_file", path="/tmp/t") + call("leak") + call("handoff", agent="b"),
            call("shell", command='echo "length ${#GH_TOKEN}"; cat /tmp/t'),
            "Done.",
        ]
    )
    await deployment.serve(Agent("a", tools=[leak], secrets=["GH_TOKEN"], handoffs=["b"]), Agent("b"))

    status = await deployment.client.run("Work.")

    env, read, leaked, _, other = deployment.model.requests[-1].results
    assert f"length {len(SECRET)}" in env and "GH_TOKEN=[secret]" in env
    assert "the-workers-own" not in env and "OPENAI_API_KEY" not in env and "TEMPORAL" not in env
    assert "[secret]" in read and leaked == "RuntimeError: bad token [secret]"
    assert "length 0" in other and "No such file" in other
    task_store = TaskStore(deployment.client.store, status.id)
    stored = [
        record.model_dump_json()
        for record in (*task_store.between(0, status.step), task_store.live())
        if record
    ]
    events = [
        e.SerializeToString() for history in await deployment.histories(status.id) for e in history.events
    ]
    assert SECRET not in "".join(stored) + caplog.text and SECRET.encode() not in b"".join(events)


async def test_a_missing_secret_fails_before_the_model_is_called(deployment):
    deployment.script("Done.")
    await deployment.serve(Agent("coder", secrets=["NOT_SET_ANYWHERE"]))

    status = await deployment.client.run("Work.")

    assert (status.error.kind, deployment.model.requests) == ("missing_secret", [])


async def test_variables_certificates_and_setup_reach_each_new_sandbox(deployment, tmp_path):
    certificate = tmp_path / "ca.pem"
    certificate.write_text("-----BEGIN CERTIFICATE-----\nT3Vycw==\n-----END CERTIFICATE-----\n")
    sandbox = Sandbox(
        env={"MODE": "ci"},
        ca_certificates=[certificate],
        setup=["echo set up > /tmp/s"],
    )
    look = call("shell", command='echo $MODE; cat /tmp/s; grep T3Vycw "$SSL_CERT_FILE"')
    deployment.configure(release_after_s=0)
    deployment.script([look, "Ready?", look, "Done."])
    await deployment.serve(Agent("coder", sandbox=sandbox, human_input="before_finishing"))
    task = await deployment.client.start("Work.")
    await deployment.until(task, lambda status: status.sandbox and status.sandbox.state == "released")

    await deployment.client.say(task, "Again.")
    await until_async(lambda: len(deployment.model.requests) == 4)

    for result in await deployment.results(task):
        assert result.text.startswith("ci\nset up\nT3Vycw==")


async def test_a_failing_setup_ends_the_task_and_leaves_no_sandbox(deployment):
    deployment.script([call("shell", command="true")])
    await deployment.serve(Agent("coder", sandbox=Sandbox(setup=["echo no compiler; exit 1"])))

    status = await deployment.client.run("Work.")

    assert (status.error.kind, deployment.sandboxes()) == ("setup_failed", [])
    assert "no compiler" in status.error.message


async def test_the_agents_and_the_tasks_manifests_make_one_described_workspace(deployment, tmp_path):
    (tmp_path / "brief.md").write_text("the brief")
    own = Manifest({"output": Dir(description="Put results here."), "input/rules.md": File("the rules")})
    deployment.script(
        [call("shell", command="cat input/*; ls -d output"), lambda request: request.last_result]
    )
    await deployment.serve(Agent("coder", manifest=own))
    client = deployment.client

    given = Manifest({"input/brief.md": Local(tmp_path / "brief.md", description="What to write.")})
    task = await client.start("Write.", manifest=given)
    (tmp_path / "brief.md").unlink()

    assert (await client.wait(task)).result.startswith("the briefthe rulesoutput")
    tree = deployment.model.requests[0].user_texts[1]
    assert "Put results here." in tree and "What to write." in tree
    clash = await client.run("Write.", manifest=Manifest({"input/rules.md": File("other rules")}))
    assert (clash.error.kind, len(deployment.model.requests)) == ("manifest_clash", 2)


async def test_a_missing_attachment_starts_nothing(deployment, tmp_path):
    with pytest.raises(OutlastError, match=r"absent\.txt"):
        await deployment.client.start("Work.", id="never", files=[tmp_path / "absent.txt"])

    with pytest.raises(OutlastError, match="There is no task"):
        await deployment.client.status("never")


async def in_new_sandboxes(deployment, commands, **options):
    """The results of commands that each run in a new sandbox."""
    deployment.configure(release_after_s=0)
    deployment.script([*(call("shell", command=command) for command in commands), "Done."])
    await deployment.serve(Agent("coder", human_input="always", **options))
    task = await deployment.client.start("Work.")
    for turn in range(1, len(commands) + 2):
        await deployment.until(
            task, lambda s, n=turn: s.awaiting_input and s.usage.turns == n and not deployment.sandboxes()
        )
        await deployment.client.say(task, "")
    await deployment.client.wait(task)
    return [result.text for result in await deployment.results(task)]


async def test_setup_changes_the_workspace_once_however_many_sandboxes_there_are(deployment):
    setup = ["echo boot >> boots; echo default > config; mkdir -p scratch/deep; touch /tmp/ready"]
    commands = [
        "echo mine > config; rm -r scratch",
        "cat boots config; ls . /tmp/ready",
        "cat boots config; ls",
    ]

    results = await in_new_sandboxes(deployment, commands, sandbox=Sandbox(setup=setup))

    assert results[1] == "boot\nmine\n/tmp/ready\n\n.:\nboots\nconfig\n"
    assert results[2] == "boot\nmine\nboots\nconfig\n"


async def test_hard_links_hold_through_many_restores(deployment):
    commands = ["echo one > a; ln a b", "mv b c", "ln c d", "echo two >> a; cat c d"]

    assert (await in_new_sandboxes(deployment, commands))[-1] == "one\ntwo\n" * 2


async def test_a_secret_is_masked_however_it_is_quoted_and_for_the_next_agent_too(deployment):
    key = 'BEGIN a "made up" key\nfirst-line-of-the-$key-body\nsecond-line-of-the-key-body'
    deployment.setenv(KEY=key, PASSWORD='pa"ss$word/1')
    python = "import json, os, urllib.parse as u; e = os.environ;"
    python += "print(e, json.dumps(dict(e)), u.quote(e['PASSWORD'], ''))"
    encoded = "printenv PASSWORD | base64 > kept"  # No placeholder takes its place in the store.
    quoted = f'python3 -c "{python}"; export -p; env | grep -A1 ^KEY; {encoded}'
    deployment.script(
        [
            call("shell", command=quoted),
            call("handoff", agent="b"),
            call("shell", command="base64 -d kept; sleep 600"),
        ]
    )
    await deployment.serve(Agent("a", secrets=["KEY", "PASSWORD"], handoffs=["b"]), Agent("b"))
    task = await deployment.client.start("Work.")

    live = await anext(
        u.text async for u in deployment.client.watch(task) if u.type == "output" and u.step == 6
    )
    await deployment.client.cancel(task)

    shown = (await deployment.results(task))[0].text
    assert live == "[secret]\n" and "[secret]" in shown
    assert "line-of-the" not in shown and "word/1" not in shown and "word%2F1" not in shown


async def test_a_rotated_secret_reaches_the_sandbox_that_is_there(deployment):
    def rotate(request):
        deployment.setenv(GH_TOKEN="a-longer-second-token")
        return call("shell", command="echo ${#GH_TOKEN} $GH_TOKEN")

    deployment.setenv(GH_TOKEN="first-token")
    deployment.script([call("shell", command="true"), rotate, lambda request: request.last_result])
    await deployment.serve(Agent("coder", secrets=["GH_TOKEN"]))

    assert (await deployment.client.run("Work.")).result == "21 [secret]\n"
