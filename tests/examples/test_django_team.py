"""A lead and three coders change Django, through a crash, an approval, a conflict and gc."""

import asyncio
import runpy
import subprocess
import threading
from datetime import timedelta

import pytest

from outlast import OutlastError
from outlast.maintenance import check, gc
from tests.examples.conftest import python
from tests.support.deployment import ROOT
from tests.support.django_source import django_source
from tests.support.waiting import until_async

EXAMPLE = "examples/django_team"
EDITS = {
    "def slugify(value, allow_unicode=False):": (
        'def slugify(value, allow_unicode=False, separator="-", max_length=None):'
    ),
    '    return re.sub(r"[-\\s]+", "-", value).strip("-_")\n': (
        '    slug = re.sub(r"[-\\s]+", "-", value).strip("-_")\n'
        '    return slug[:max_length].rstrip("-_").replace("-", separator)\n'
    ),
    "def get_valid_filename(name):": 'def get_valid_filename(name, space="_"):',
    '.strip().replace(" ", "_")': '.strip().replace(" ", space)',
}


def contents(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


@pytest.mark.acceptance
@pytest.mark.timeout(600)
async def test_the_team_changes_django(deployment, tmp_path):
    source = (await asyncio.to_thread(django_source)).root
    script, restarted, held = runpy.run_path(ROOT / EXAMPLE / "script.py"), threading.Event(), set()

    def reply(request):
        """Two coders have made their edits, and wait for the model, when the worker dies."""
        if request.prompt in (script["SEPARATOR"], script["MAX_LENGTH"]) and request.turn == 1:
            held.add(request.prompt)
            return script["SCRIPT"](request).after(restarted)
        return script["SCRIPT"](request)

    def start():
        command = python(f"{EXAMPLE}/main.py", source, "--id", task)
        process = subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.DEVNULL)
        deployment.cleanup.callback(lambda: (process.kill(), process.wait()))
        return process

    deployment.script(reply)
    deployment.configure(task_queue="django-team")
    client, task = deployment.client, f"team-{deployment.directory.name}"
    worker = start()
    await until_async(lambda: len(held) == 2 or worker.poll() is not None, 240)
    [approval] = (await deployment.until(task, lambda status: status.approvals, 120)).approvals

    worker.kill()
    worker.wait()
    await deployment.destroy_sandboxes()
    restarted.set()
    worker = start()
    assert not (tmp_path / "tickets.txt").exists()
    await client.approve(task, approval.id, by="maintainer")
    assert await asyncio.to_thread(worker.wait, 300) == 0

    status, log = await client.status(task), await client.log(task)
    coders = [child.id for child in status.children]
    assert (len(coders), approval.task, status.usage.turns) == (3, coders[1], 14)
    assert (tmp_path / "tickets.txt").read_text().count("\n") == 1
    tried = [(await deployment.results(coder))[2].text.split()[0] for coder in coders]
    assert tried == ["a.b", "a-b", "a-b"]
    merges = [result.text for result in (await deployment.results(task))[:3]]
    assert all(f"It changed: {script['FILE']}" in text for text in merges)
    assert ["Merge conflicts" in text for text in merges] == [False, False, True]
    assert [entry.messages[0].text for entry in log if entry.call and entry.call.tool == "verify"] == [
        "`PYTHONPATH=repo:repo/vendor python3 -B check.py` passed."
    ]
    assert deployment.sandboxes() == []
    await deployment.replay(task)

    await client.resume(task, "With no worker, this keeps the lead open, and so from gc.")
    assert (await gc(client, timedelta(0), dry_run=False)).tasks == sorted(coders)
    with pytest.raises(OutlastError, match="removed"):
        await client.log(coders[0])
    assert (await check(client)).problems == []
    await client.files(task, tmp_path / "result")
    await (await deployment.handle(task)).terminate()

    expected = contents(source)
    for old, new in EDITS.items():
        assert expected["django/utils/text.py"].count(old.encode()) == 1
        expected["django/utils/text.py"] = expected["django/utils/text.py"].replace(
            old.encode(), new.encode()
        )
    found = contents(tmp_path / "result/repo")
    assert [path for path in {*found, *expected} if found.get(path) != expected.get(path)] == []
