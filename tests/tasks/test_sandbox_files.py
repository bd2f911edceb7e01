"""A checkpoint is one instant, and waiting changes nothing but processes."""

import asyncio
import subprocess
import threading
from datetime import timedelta

import pytest

from outlast import Agent, Sandbox, shell
from outlast.engine import end
from outlast.engine.steps import save
from outlast.maintenance import check, gc
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.testing import call, say
from tests.support.waiting import until_async

ASKS = shell.with_options(needs_approval=lambda command: command.startswith("true gated"))


def run(command):
    return call("shell", command=command)


def last_result(request):
    return request.last_result


def in_sandbox(deployment, path):
    [name] = deployment.sandboxes()
    return deployment.home / "sandboxes" / name / path


async def released(deployment, task):
    return await deployment.until(task, lambda status: status.sandbox and status.sandbox.state == "released")


async def test_a_slow_approval_changes_nothing_that_the_command_finds(deployment):
    deployment.configure(release_after_s=0.1)
    deployment.script(
        [
            run("mkdir site /tmp/build ~/.cache; touch site/old; echo new > /tmp/build/page; touch ~/tool"),
            run("true gated; rm -rf site/*; cp -r /tmp/build/. site/; ls ~/tool; echo 2 > /var/tmp/later"),
            run("true gated; cat /tmp/build/page /var/tmp/later; touch ~/.cache/x"),
            "Done.",
        ]
    )
    await deployment.serve(Agent("coder", tools=[ASKS]))
    client = deployment.client
    task = await client.start("Work.")
    for step in (4, 7):
        await deployment.until(task, lambda status, step=step: status.step == step)
        [approval] = (await released(deployment, task)).approvals
        assert deployment.sandboxes() == [] and not approval.notice
        await client.approve(task, approval.id)
    await client.wait(task)

    _, copied, later = await deployment.results(task)
    assert copied.text == "/home/agent/tool\n"
    assert copied.notices[0].endswith("kept: /workspace, your home (less ~/.cache), /tmp.")
    assert later.text.startswith("new\n2\n") and "No such file" in later.text
    assert list(await client.entries(task)) == ["site", "site/page"]
    assert [diff.path for diff in await client.diff(task)] == ["site/page"]


async def test_a_job_that_finishes_during_a_wait_or_the_last_model_call_is_kept(deployment, monkeypatch):
    deployment.configure(release_after_s=0.1, keep_processes_s=0.1)
    was_saved, may_save_again, real_save = asyncio.Event(), asyncio.Event(), save.save

    async def delay_the_second_save(ctx):
        if was_saved.is_set():
            await may_save_again.wait()
        saved = await real_save(ctx)
        was_saved.set()
        return saved

    monkeypatch.setattr(save, "save", delay_the_second_save)
    job = "(until [ -e /tmp/go ]; do sleep 0.02; done; rm /tmp/go; echo done > {}) &"
    last_reply = threading.Event()
    deployment.script(
        [
            run(job.format("during-approval") + " sleep 600 &"),
            run("true gated; " + job.format("during-reply")),
            say("Done.").after(last_reply),
        ]
    )
    await deployment.serve(Agent("coder", tools=[ASKS]))
    client = deployment.client
    task = await client.start("Work.")

    async def finish_job(path):
        in_sandbox(deployment, "tmp/go").touch()
        await until_async(
            lambda: (file := in_sandbox(deployment, f"workspace/{path}")).exists() and file.read_text()
        )

    await until_async(was_saved.is_set)
    assert not (await client.status(task)).approvals[0].notice
    await finish_job("during-approval")
    may_save_again.set()
    [approval] = (await released(deployment, task)).approvals
    assert "processes were stopped" in approval.notice
    await client.approve(task, approval.id)
    await until_async(lambda: len(deployment.model.requests) == 3)
    await finish_job("during-reply")
    last_reply.set()
    await client.wait(task)

    assert "all earlier processes are gone" in deployment.model.requests[-1].last_result
    assert (
        await deployment.text(task, "during-approval")
        == await deployment.text(task, "during-reply")
        == "done\n"
    )


async def test_the_home_survives_a_crash_a_follow_up_a_fork_and_gc_and_reaches_a_sub_agent(deployment):
    crashed, look = threading.Event(), run("cat ~/.local/bin/tool /tmp/scratch")

    def script(request):
        if request.last_text in ("Look.", "Work."):
            install = "mkdir -p ~/.local/bin; echo installed > ~/.local/bin/tool; echo unsaved > /tmp/scratch"
            return look if request.last_text == "Look." else run(install)
        if request.last_result == "[exit code 0]":
            return look.after(crashed)
        if "/tmp/scratch: No such" in request.last_result and len(deployment.model.requests) == 3:
            return call("delegate", agent="helper", task="Look.")
        return request.last_result

    deployment.script(script)
    await deployment.serve(Agent("coder", subagents=["helper"]), Agent("helper"))
    client = deployment.client
    task = await client.start("Work.")
    await until_async(lambda: len(deployment.model.requests) == 2)
    await deployment.destroy_sandboxes()
    crashed.set()

    assert "installed" in (await client.wait(task)).result
    after_crash = (await deployment.results(task))[1]
    assert after_crash.text.startswith("installed\n") and "/tmp" not in after_crash.notices[0]
    await client.resume(task, "Look.")
    assert "\ninstalled\n" in (await client.wait(task)).result
    fork = await client.fork(task, 2, say="Look.")
    assert "\ninstalled\n" in (await client.wait(fork)).result
    assert not await client.entries(fork)

    await gc(client, timedelta(days=1), dry_run=False)
    assert not (await check(client)).problems


async def test_check_finds_what_the_home_and_the_temporary_files_lack(deployment):
    deployment.script([run("for f in ~/tool /tmp/data; do head -c 200000 /dev/urandom > $f; done"), "Done."])
    await deployment.serve(Agent("coder"))
    client = deployment.client
    status = await client.run("Work.")
    latest = TaskStore(client.store, status.id).latest()
    needed = [
        client.snapshots.entry(latest.home, "tool"),
        client.snapshots.entry(latest.sandbox.temporary["tmp"], "data"),
    ]
    keys = [entry.pieces[0].key for entry in needed]

    client.store.delete(keys)

    problems = str((await check(client)).problems)
    assert all(key in problems for key in keys)


async def test_a_secret_reaches_neither_the_store_nor_an_agent_with_other_secrets(deployment):
    token = "made-up-token-1234"
    deployment.setenv(GH_TOKEN=token, OTHER="another-value")
    look = "wc -c < .env; base64 -d ~/.login | wc -c; ls /tmp"
    deployment.script(
        [
            run("printf $GH_TOKEN > .env; printf $GH_TOKEN | base64 | tee /tmp/login > ~/.login"),
            call("handoff", agent="other"),
            run(f"cat .env; echo; {look}; touch ~/theirs"),
            call("handoff", agent="holder"),
            run(f"{look} ~"),
            "Done.",
        ]
    )
    await deployment.serve(
        Agent("holder", secrets=["GH_TOKEN"], handoffs=["other"]),
        Agent("other", secrets=["OTHER"], handoffs=["holder"]),
    )
    client = deployment.client
    task = (await client.run("Work.")).id

    _, _, other, _, holder = await deployment.results(task)
    assert other.text.startswith("[secret:GH_TOKEN:") and ".login: No such file" in other.text
    assert "login\n" not in other.text and other.notices[0].endswith("kept: /workspace.")
    assert holder.text.split()[:2] == [str(len(token))] * 2 and "theirs" not in holder.text
    [diff] = await client.diff(task)
    assert "+[secret:GH_TOKEN:" in diff.patch and token not in await deployment.text(task, ".env")


async def test_temporary_files_past_the_limit_cost_nothing_else(deployment):
    deployment.configure(max_files=20)
    job = "(until [ -e /tmp/go ]; do sleep 0.02; done; touch late) >/dev/null 2>&1 &"
    last_reply = threading.Event()
    deployment.script([run(f"touch /tmp/{{1..30}}; {job}"), say("Done.").after(last_reply)])
    await deployment.serve(Agent("coder"))
    task = await deployment.client.start("Work.")
    await until_async(lambda: len(deployment.model.requests) == 2)
    in_sandbox(deployment, "tmp/go").touch()
    await until_async(in_sandbox(deployment, "workspace/late").exists)
    last_reply.set()

    [warning] = (await deployment.client.wait(task)).warnings
    assert "/tmp holds more than 20 files" in warning
    assert list(await deployment.client.entries(task)) == ["late"]


async def test_a_cancel_does_not_wait_for_a_large_save(deployment, monkeypatch):
    monkeypatch.setattr(end, "SAVE_AT_CANCEL_S", 0.2)
    deployment.configure(release_after_s=600)
    deployment.script([run("truncate -s 40G /tmp/sparse"), run("true gated")])
    await deployment.serve(Agent("coder", tools=[ASKS]))
    task = await deployment.client.start("Work.")
    await deployment.approvals(task)

    await deployment.client.cancel(task)

    status = await deployment.client.wait(task)
    assert (status.state, status.step, deployment.sandboxes()) == ("cancelled", 3, [])


async def test_a_runaway_writer_is_stopped_and_the_task_goes_on(deployment):
    deployment.script([run("yes | head -c 2G > /tmp/log"), run("rm /tmp/log; echo fine"), last_result])
    await deployment.serve(Agent("coder", sandbox=Sandbox(disk_mb=20)))

    status = await deployment.client.run("Work.")

    assert "over its disk limit" in (await deployment.results(status.id))[0].text
    assert status.result == "fine\n"


@pytest.mark.acceptance
async def test_a_repository_that_repacks_in_the_background_is_sound_in_every_checkpoint(deployment, tmp_path):
    files = "for n in range(8000): open(f'file-{n}', 'w').write(os.urandom(500).hex())"
    # Git counts a sample of its loose objects, which misses the default threshold one time in four.
    commit = f'git init -q; python3 -c "import os\n{files}"; git add .; '
    commit += "git -c gc.auto=256 commit -m files > /dev/null"
    deployment.script(
        [run(f"head -c 200000000 /dev/urandom > .big; echo .big > .gitignore; {commit}"), "Done."]
    )
    await deployment.serve(Agent("coder"))
    client = deployment.client
    status = await client.run("Work.")

    # By git's own word: the repack may be over by the time that the checkpoint has been sent.
    [result] = await deployment.results(status.id)
    assert "Auto packing the repository in background" in result.text
    for step in {2, status.step}:
        await client.files(status.id, tmp_path / str(step), step=step)
        git = ["git", "-c", "safe.directory=*", "-C", tmp_path / str(step)]
        await asyncio.to_thread(subprocess.run, [*git, "fsck", "--full"], check=True)
        assert subprocess.check_output([*git, "ls-tree", "HEAD"]).count(b"file-") == 8000
