"""The commands, against a configured server with a worker."""

import asyncio
import getpass
import json
import os
import re
import shutil
import subprocess

import pytest

from outlast import Agent, Status, tool
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.testing import call, error, say
from tests.cli.support import OUTLAST, AtTerminal, outlast, read_json, refusal
from tests.support.waiting import until_async

HOSTILE = "\x1b]0;title\x07\x1b[2J\rrm\u202e\x9b [red]x[/red] [/oops] :smile:"


@tool(needs_approval=True)
def deploy(target: str) -> str:
    """Ship the build."""
    return f"shipped to {target}"


async def start(*arguments, **options):
    return (await outlast("start", *arguments, **options)).stdout.strip()


async def test_run_puts_the_result_on_stdout_and_progress_on_stderr(deployment, task, tmp_path):
    (tmp_path / "notes.txt").write_text("one\n")
    model = deployment.script([say("Looking.") + call("shell", command="cat notes.txt"), "It says one."])
    await deployment.serve()

    run = await outlast(
        "run", "-", "--file", tmp_path / "notes.txt", "--id", task, input="\ufeffRead\r\nit\r\n"
    )

    assert run.stdout == "It says one.\n"
    assert model.requests[0].prompt == "Read\nit"
    for shown in (
        "Attached 4 bytes",
        "Looking.",
        "shell: cat notes.txt",
        "│ one",
        f"{task} completed  2 turns",
    ):
        assert shown in run.stderr
    assert Status.model_validate(await read_json("status", task)) == await deployment.client.status(task)
    assert (await outlast("watch", task)).stdout == run.stdout
    updates = [json.loads(line) for line in (await outlast("watch", task, "--json")).stdout.splitlines()]
    assert [update.get("step") for update in updates] == [0, 1, 2, 3, None]
    [listed] = await until_async(lambda: read_json("list", "--state", "completed"))
    assert listed["id"] == task
    assert (await outlast("list")).stdout.splitlines()[1].split()[:3] == [task, "completed", "general"]

    assert "No agent is named 'x'" in await refusal("start", "Hello", "--agent", "x")
    assert "give it a message" in await refusal("resume", task)
    assert "0 problems" in (await outlast("check")).stderr
    assert task in (await read_json("gc", "--older-than", "0s", "--dry-run"))["tasks"]


async def test_watch_shows_the_sandbox(deployment):
    deployment.script([call("shell", command="true"), call("deploy", target="prod"), "Done."])
    await deployment.serve(Agent("coder", tools=[deploy]))

    with AtTerminal("watch", await start("Ship it")) as terminal:
        await terminal.shows("sandbox local, ")
        assert re.search(r"sandbox local, (running|released), \d.* old", terminal.text)


@pytest.mark.acceptance
async def test_a_directory_can_be_mounted(deployment, s3_url, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "rows.csv").write_text("1,2\n")
    assert "S3" in await refusal("start", "Count", "--mount", tmp_path / "data")

    deployment.configure(store=s3_url)
    task = await start("Count", "--mount", tmp_path / "data")

    manifest = TaskStore(deployment.client.store, task).request().manifest
    assert ([mount.path for mount in manifest.mounts], manifest.snapshot.files) == (["data"], 0)

    if not (os.access("/dev/fuse", os.W_OK) and shutil.which("fusermount3")):
        pytest.skip("mounts need /dev/fuse and the fuse3 package")
    deployment.script([call("shell", command="cat data/rows.csv; touch data/new"), lambda r: r.last_result])
    await deployment.serve()
    seen = (await outlast("watch", task)).stdout
    assert seen.startswith("1,2\n") and "Read-only file system" in seen


async def test_a_limit_fails_the_run_and_resume_raises_it(deployment, task):
    deployment.script(
        [call("shell", command="echo a >> log"), call("shell", command="echo b >> log"), "Done."]
    )
    await deployment.serve()

    run = await outlast("run", "Go", "--id", task, "--max-turns", 1, "--verify", "grep b log", code=1)
    assert run.stdout == ""
    assert f"`outlast resume {task} --max-turns N`" in run.stderr
    assert "turn_limit" in (await outlast("status", task)).stdout

    resumed = await outlast("resume", task, "--max-turns", 5, "--watch")
    assert resumed.stdout == "Done.\n"
    assert "grep b log" in resumed.stderr
    assert await deployment.text(task, "log") == "a\nb\n"


async def test_decisions_and_their_log(deployment):
    long_target = "prod-" + "x" * 3000 + "-end"
    deployment.script([call("deploy", target=long_target), call("deploy", target="moon"), "Done."])
    await deployment.serve(Agent("coder", tools=[deploy]))
    task = await start("Ship it")

    [first] = await until_async(lambda: read_json("approvals"))
    assert (first["task"], first["arguments"]) == (task, {"target": long_target})
    for listing in (["approvals"], ["status", task]):
        shown = (await outlast(*listing)).stdout
        assert long_target in shown
        assert f"outlast approve {task} {first['id']}" in shown
    assert "no open approval" in await refusal("approve", task, "0000")
    assert "target" in await refusal("approve", task, first["id"], "--arguments", '{"target": []}')

    await outlast("approve", task, first["id"], "--arguments", '{"target": "staging"}', "--reason", "safer")
    assert "An earlier decision stands: approved" in await refusal("reject", task, first["id"], code=1)
    status = await deployment.until(task, lambda s: s.approvals and s.approvals[0].id != first["id"])
    await outlast("reject", task, status.approvals[0].id, "--by", "ops", "--reason", "too far")
    await deployment.client.wait(task)

    log = (await outlast("log", task)).stdout
    in_order = [
        *("Ship it", "→ deploy", long_target, f"approved with edited arguments by {getpass.getuser()} at 2"),
        *(": safer", "ran with:", "target: staging", "shipped to staging", "not run", "rejected by ops"),
        *("too far", "Done."),
    ]
    for text in in_order:
        _, found, log = log.partition(text)
        assert found, text


async def test_say_pause_resume_fork_and_cancel(deployment):
    deployment.script(lambda request: f"Heard {request.last_text}")
    await deployment.serve(Agent("chat", human_input="always"))
    task = await start("one")
    await deployment.until(task, lambda status: status.awaiting_input)
    assert f"outlast say {task} TEXT" in (await outlast("status", task)).stdout

    await outlast("pause", task)
    await deployment.until(task, lambda status: status.state == "paused")
    await outlast("say", task, "two", "--by", "ops")
    await outlast("resume", task)
    await deployment.until(task, lambda status: status.step == 3)
    fork = (await outlast("fork", task, "--step", 1, "--say", "three")).stdout.strip()
    await deployment.until(fork, lambda status: status.step == 4)

    assert "ops: two" in (await outlast("log", task)).stdout
    forked = (await outlast("log", fork)).stdout
    assert "Heard three" in forked
    assert "two" not in forked
    assert "cancelled" in (await outlast("cancel", task)).stderr
    assert (await outlast("watch", task, code=3)).stdout == ""
    assert "has ended" in await refusal("say", task, "four")


async def test_status_shows_the_retry_and_the_sandbox(deployment):
    deployment.script([call("shell", command="true"), error(503, "Overloaded")])
    await deployment.serve()
    task = await start("Go")
    await deployment.until(task, lambda status: status.retrying)

    shown = dict(line.split(maxsplit=1) for line in (await outlast("status", task)).stdout.splitlines())

    assert "Overloaded" in shown["retrying"]
    assert shown["sandbox"].startswith("local, running, ")
    assert shown["usage"].startswith("1 turn, ")
    await outlast("cancel", task)


async def test_diff_is_a_patch_and_files_spares_what_is_there(deployment, task, tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "dos.txt").write_bytes(b"one\r\ntwo")
    commands = [
        r"printf '\r\n\033[31m\tthree' >> work/dos.txt",
        r"printf '\0\377' > 'work/é b.bin'; cd work; mkdir .git __pycache__; touch {.git,__pycache__}/x",
        "head -c 20000000 /dev/zero > big",
    ]
    deployment.script([*(call("shell", command=command) for command in commands), "Done."])
    await deployment.serve()
    await outlast("run", "Go", "--id", task, "--file", tmp_path / "work")

    patch = await outlast("diff", task, "--since", 0, "--step", 4)
    assert "Left out 2 files that git ignores or owns, or that tools made: work/__pycache__;" in patch.stderr
    outside_any_repository = {**os.environ, "GIT_CEILING_DIRECTORIES": str(tmp_path.parent)}
    subprocess.run(
        ["git", "apply"], input=patch.stdout_bytes, cwd=tmp_path, env=outside_any_repository, check=True
    )
    assert (tmp_path / "work" / "dos.txt").read_bytes() == b"one\r\ntwo\r\n\x1b[31m\tthree"
    assert (tmp_path / "work" / "é b.bin").read_bytes() == b"\0\xff"

    assert [change["path"] for change in await read_json("diff", task, "--step", 4)] == ["work/é b.bin"]
    assert len(await read_json("diff", task, "--step", 4, "--all")) == 3
    whole = await outlast("diff", task, code=1)
    assert whole.stdout_bytes == patch.stdout_bytes
    assert "incomplete. Too large for it: big" in whole.stderr
    assert "no step 99" in await refusal("diff", task, "--step", 99)

    assert "--force" in await refusal("files", task, tmp_path, "--step", 0)
    assert (tmp_path / "work" / "dos.txt").read_bytes().endswith(b"three")
    await outlast("files", task, tmp_path, "--step", 0, "--force")
    assert (tmp_path / "work" / "dos.txt").read_bytes() == b"one\r\ntwo"


async def test_text_stays_text_and_a_closed_pipe_is_quiet(deployment):
    echo = say(HOSTILE) + call("write_file", path=HOSTILE.replace("/", ""), content="x")
    deployment.script([echo, call("deploy", target=HOSTILE), HOSTILE + "\nmore" * 20_000])
    await deployment.serve(Agent("coder", tools=[deploy]))
    task = await start(HOSTILE)
    [approval] = await until_async(lambda: read_json("approvals"))
    outputs = [await outlast(*words) for words in (["approvals"], ["status", task], ["list"])]
    outputs.append(await outlast("approve", task, approval["id"], "--by", HOSTILE, "--reason", HOSTILE))
    for words in (["watch", task], ["log", task], ["status", task], ["log", task, "--json"]):
        outputs.append(await outlast(*words))

    assert approval["arguments"] == {"target": HOSTILE}
    for each in outputs:
        assert each.output_bytes.decode().replace("\n", "").isprintable()
        assert "[red]x[/red] [/oops] :smile:" in each.stdout

    with subprocess.Popen([*OUTLAST, "log", task], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as log:
        await asyncio.to_thread(log.stdout.readline)
        log.stdout.close()
        assert (await asyncio.to_thread(log.stderr.read), log.wait()) == (b"", 141)
