"""The manual's code runs as it is printed."""

import asyncio
import os
import shutil
import sys
from pathlib import Path

import pytest

from outlast import Agent, tool
from outlast.agents.app import App
from outlast.core import programs
from outlast.testing import call
from tests.docs.pages import blocks
from tests.support.waiting import until_async
from tests.web.support import NAMED_TOKENS, Desk


async def run(*command, cwd, **variables):
    path = os.pathsep.join(
        [str(Path(sys.executable).parent), str(programs.find("temporal").parent), os.environ["PATH"]]
    )
    process = await asyncio.create_subprocess_exec(
        *command,
        cwd=cwd,
        env={**os.environ, "PATH": path, **variables},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        output, _ = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
    assert process.returncode == 0
    return output.decode()


@pytest.fixture
def repo(tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/answer.py").write_text("ANSWER = 41\n")
    return tmp_path / "repo"


FIX = call("edit_file", path="repo/answer.py", old="41", new="42")


async def test_the_readmes_agent_fits_in_15_lines_and_runs(deployment, tmp_path, repo):
    [app], [command] = blocks("README.md", "python"), blocks("README.md", "sh")
    (tmp_path / "agents.py").write_text(app)
    deployment.script(
        [FIX, call("handoff", agent="reviewer"), call("deploy", target="prod"), lambda r: r.last_result]
    )

    running = asyncio.create_task(run("bash", "-c", command, cwd=tmp_path))
    [approval] = await until_async(deployment.client.approvals, 120, every=0.2)
    await deployment.client.approve(approval.task, approval.id)

    assert await running == "Shipped to prod.\n"
    assert await deployment.text(approval.task, "repo/answer.py") == "ANSWER = 42\n"
    assert len(app.splitlines()) <= 15


async def test_the_client_example(deployment, tmp_path, repo):
    deployment.script([FIX, "Fixed."])
    await deployment.serve()

    output = await run(sys.executable, "-c", blocks("docs/reference/client.md", "python")[0], cwd=tmp_path)

    assert "2 edit_file: repo/answer.py" in output and output.endswith("Fixed.\n")
    assert (tmp_path / "fixed/repo/answer.py").read_text() == "ANSWER = 42\n"


@pytest.mark.parametrize("way", ["Outlast's command line", "Temporal's command line", "Python", "HTTP"])
async def test_each_way_to_approve(deployment, tmp_path, way):
    if way == "HTTP" and not shutil.which("curl"):
        pytest.skip("curl is not on PATH")
    deployment.configure(tokens=NAMED_TOKENS)
    deployment.script([call("deploy"), lambda request: request.last_result])
    await deployment.serve(
        Agent("coder", tools=[tool(lambda: "shipped", name="deploy", needs_approval=True)])
    )
    task = await deployment.client.start("Ship it.", id=f"team/{tmp_path.name} {os.getpid()}")
    [approval] = await deployment.approvals(task)
    program, language = (sys.executable, "python") if way == "Python" else ("bash", "sh")

    async with Desk() as desk:
        snippet = blocks("docs/guides/approvals.md", language, way)[0]
        await run(
            program,
            "-c",
            snippet,
            cwd=tmp_path,
            TASK=task,
            APPROVAL=approval.id,
            DESK=desk.url,
            TOKEN=desk.token,
        )

    assert (await deployment.client.wait(task)).result == "shipped"


@pytest.mark.parametrize(
    "source",
    [
        *blocks("docs/guides/agents.md", "python"),
        *blocks("docs/guides/tools.md", "python"),
        *blocks("docs/guides/sandboxes.md", "python"),
        blocks("docs/guides/approvals.md", "python")[0],
    ],
    ids=lambda _: "",
)
def test_the_example_apps_load(source, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "example.py").write_text(source)

    assert App.load(str(tmp_path / "example.py")).agents
