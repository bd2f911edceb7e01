"""The manual's own commands."""

import asyncio
import os
import re
import shutil

import pytest

from outlast.testing import call
from tests.support.deployment import ROOT

MANUAL = (ROOT / "docs/guides/web-desk.md").read_text()


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not on PATH")
async def test_the_curl_example_runs(deployment, desk, tmp_path):
    deployment.script([call("shell", command="wc -l < notes.txt > summary.txt"), "Done."])
    await deployment.serve()
    (tmp_path / "notes.txt").write_text("one\ntwo\n")
    [example] = re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)
    env = {"PATH": os.environ["PATH"], "DESK": desk.url, "TOKEN": desk.token}
    shell = await asyncio.create_subprocess_exec("bash", "-ec", example, cwd=tmp_path, env=env)
    assert await shell.wait() == 0
    assert (tmp_path / "summary.txt").read_text() == "2\n"
