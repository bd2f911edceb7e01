"""The main job, on a real repository: fix a bug in Django, through crashes, a handoff and an approval."""

import asyncio
import difflib
import json
import os
import shutil
import subprocess

import pytest

from outlast.core import programs
from outlast.testing import call
from tests.cli.support import outlast, read_json
from tests.support.django_source import FIXED_FILES, TEST_COMMAND, django_source

APP = '''
from outlast import Agent, tool

@tool(needs_approval=True)
def merge(branch: str) -> str:
    """Merge the fix."""
    return f"merged into {branch}"

coder = Agent("coder", handoffs=["reviewer"])
reviewer = Agent("reviewer", tools=[merge])
'''


def edits(name, before, after):
    """One reply, with an exact edit for each place that differs."""
    old, new = before.splitlines(keepends=True), after.splitlines(keepends=True)
    calls = [
        call(
            "edit_file",
            path=f"django/{name}",
            old="".join(old[group[0][1] : group[-1][2]]),
            new="".join(new[group[0][3] : group[-1][4]]),
        )
        for group in difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(5)
    ]
    return sum(calls[1:], calls[0])


@pytest.mark.acceptance
@pytest.mark.timeout(600)
async def test_fix_ticket_33902(deployment, s3_url, tmp_path):
    source = await asyncio.to_thread(django_source)
    deployment.script(
        [
            call("shell", command=f"cd django && {TEST_COMMAND}"),
            *(edits(name, (source.root / name).read_text(), source.fixed[name]) for name in FIXED_FILES),
            call("shell", command=f"echo testing; sleep 3; cd django && {TEST_COMMAND}"),
            call("handoff", agent="reviewer", note="The test passes."),
            call("merge", branch="stable/4.1.x"),
            "Fixed and merged.",
        ]
    )
    deployment.configure(store=s3_url)
    app = deployment.write_app(APP)
    worker = await deployment.spawn(app)
    task = (await outlast("start", "Fix ticket 33902.", "--file", source.root)).stdout.strip()

    async for update in deployment.client.watch(task):
        if update.type == "output" and update.text.startswith("testing"):
            break
    worker.kill()
    assert len(deployment.sandboxes()) == 1
    await deployment.destroy_sandboxes()
    assert await deployment.client.log(task, first=update.step) == [], "The crash must fall in mid-step"
    await deployment.spawn(app)

    await deployment.until(task, lambda status: status.approvals, timeout=240)
    waiting = await read_json("status", task)
    assert (waiting["state"], waiting["agent"]) == ("waiting", "reviewer")
    decision = json.dumps({"approval": waiting["approvals"][0]["id"], "approved": True, "by": "maintainer"})
    signal = ["workflow", "signal", "--workflow-id", task, "--name", "decide", "--input", decision]
    await asyncio.to_thread(subprocess.run, [programs.find("temporal"), *signal], check=True)
    assert (await outlast("watch", task)).stdout == "Fixed and merged.\n"

    failing, *_, passing, _, merged = await deployment.results(task)
    assert "FAILED (errors=1)" in failing.text
    assert "\nOK" in passing.text
    assert "new sandbox" in passing.full_text
    assert merged.text == "merged into stable/4.1.x"
    assert deployment.model.request_count == 7
    assert deployment.sandboxes() == []

    changed = [change["path"] for change in await read_json("diff", task, "--all")]
    assert changed == [f"django/{name}" for name in FIXED_FILES]
    (tmp_path / "django/django/db/models").mkdir(parents=True)
    for name in FIXED_FILES:
        shutil.copy(source.root / name, tmp_path / "django" / name)
    env = {**os.environ, "GIT_CEILING_DIRECTORIES": str(tmp_path.parent)}
    patch = (await outlast("diff", task)).stdout_bytes
    subprocess.run(["git", "apply"], input=patch, cwd=tmp_path, env=env, check=True)
    assert {name: (tmp_path / "django" / name).read_text() for name in FIXED_FILES} == source.fixed
