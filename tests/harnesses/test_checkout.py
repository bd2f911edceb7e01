"""`outlast run --harness` on a developer's checkout of Flask, while its machine is lost twice."""

import asyncio
import json
import re
import shutil
import threading

import pytest

from outlast.testing import call, raw_call
from tests.acceptance.test_checkouts import check_out, flask, git
from tests.cli.support import outlast
from tests.harnesses.support import completed, shell, told, unpacked
from tests.support.web_server import WebServer

MODEL_KEY = "sk-the-workers-own-0123456789"


def developer(project):
    """It knows the commands only from AGENTS.md, and the host only from the refusal."""

    def follow(verb):
        return lambda request: shell("cd repo && " + re.search(f"{verb} with `(.*?)`", told(request))[1])

    def ask(request):
        hosts = re.findall(r"(?m)^- (\S+): it is not listed", request.last_result)
        return call("request_network", hosts=hosts, reason="To install the dependencies.")

    def edit(request):
        path = f"/workspace/repo/{project.path}"
        if "Edit" in request.tools:
            return call("Read", file_path=path) + call(
                "Edit", file_path=path, old_string=project.wrong_line, new_string=project.right_line
            )
        patch = f"*** Begin Patch\n*** Update File: {path}\n@@\n-{project.wrong_line}+{project.right_line}"
        return raw_call("exec", f"text(await tools.apply_patch({json.dumps(patch + '*** End Patch')}))")

    look_for_the_key = (
        "env; cat /proc/*/environ /proc/*/cmdline | tr '\\0' '\\n'; grep -rh sk-the-w ~ /tmp /run"
    )
    return [
        shell(f"echo begun >> ~/journal; ({look_for_the_key}) 2>/dev/null | grep -c 'sk-the-[w]orkers'"),
        *(follow("Install"), ask),
        *(follow("Install"), follow("Test"), edit, follow("Test")),
        shell("cd repo && git commit -qam 'Fix the failing test' && cat ~/journal"),
        "Fixed.",
    ]


@pytest.mark.acceptance
@pytest.mark.timeout(400)
async def test_fix_the_failing_test_while_the_machine_is_lost(deployment, tmp_path, harness):
    installing, machine_is_lost = threading.Event(), threading.Event()

    def stall_the_download(request):
        if request.path.endswith(".whl"):
            installing.set()
            machine_is_lost.wait(120)

    index = deployment.cleanup.enter_context(
        WebServer(tmp_path / "index", tls=True, respond=stall_the_download)
    )
    repo = tmp_path / "repo"
    project = await asyncio.to_thread(flask, repo, index)
    fixed = check_out(repo, project)
    model = deployment.script(developer(project))
    deployment.setenv(OPENAI_API_KEY=MODEL_KEY, ANTHROPIC_API_KEY=MODEL_KEY, SSL_CERT_FILE=index.ca)
    deployment.configure(heartbeat_timeout_s=3)

    async def new_machine():
        for worker in deployment.workers[-1:]:
            worker.kill()
            await deployment.destroy_sandboxes()
            shutil.rmtree(worker.home)
        await deployment.spawn(
            json.dumps({"harness": harness.name}), home=f"machine-{len(deployment.workers)}"
        )

    await new_machine()
    client = deployment.client
    task = await client.start("Fix the failing test", files=[repo])
    [approval] = (await deployment.until(task, lambda status: status.approvals, 120)).approvals
    await new_machine()
    await client.approve(task, approval.id)
    await deployment.until(task, lambda _: installing.is_set(), 120)
    await new_machine()
    machine_is_lost.set()
    status = await completed(deployment, task)

    assert (status.result, status.warnings) == ("Fixed.", [])
    assert [request.turn for request in model.requests] == [*range(9)]
    assert {request.headers["authorization"] for request in model.requests} == {f"Bearer {MODEL_KEY}"}
    keys, refused, _, installed, failing, *_, passing, journal = await deployment.results(task)
    assert re.search(r"^0$", keys.text, re.MULTILINE), "the sandbox does not have the key"
    assert "No matching distribution" in refused.text and "Successfully installed" in installed.text
    assert "failed" in failing.text and "failed" not in passing.text and journal.text.count("begun") == 1
    assert [entry.summary for entry in await client.log(task)].count(f"resumed {harness.title}") >= 1
    assert harness.name != "codex" or model.requests[0].custom_tools == ["exec"], "as its default model does"

    await outlast("apply", task, "--branch", "fix")
    assert git(repo, "log", "--format=%s", "main..fix") == "Fix the failing test\n"
    assert git(repo, "diff", "--name-only", "main", "fix") == f"{project.path}\n"
    assert git(repo, "show", f"fix:{project.path}") == fixed
    for stored in client.store.list(""):
        assert MODEL_KEY.encode() not in unpacked(client.store.get(stored.key)), stored.key
