"""The demo when it is interrupted or goes wrong. tests/acceptance runs it to its end."""

import os
import signal
import tempfile

import pytest

from outlast.demo import story
from tests.cli.support import WAIT_S, AtTerminal, outlast, processes_in
from tests.support import docker
from tests.support.waiting import until_async


async def test_ctrl_c_leaves_nothing(tmp_path):
    with AtTerminal("demo", env={**os.environ, "TMPDIR": str(tmp_path)}) as terminal:
        await terminal.shows("edit_file")
        # Temporal, the worker and the sandbox. The demo's crash takes the last two away for a while.
        await until_async(lambda: len(processes_in(tmp_path)) >= 3, WAIT_S)
        terminal.type("\x03")
        await until_async(lambda: not any("outlast.worker" in words for words in processes_in(tmp_path)))
        terminal.type("\x03")  # An impatient second one must not cut the clearing up short.
        assert await terminal.exit_code() in (130, -signal.SIGINT)

    assert "Traceback" not in terminal.text
    assert processes_in(tmp_path) == []
    assert list(tmp_path.iterdir()) == []


async def test_it_fails_if_the_files_are_wrong(monkeypatch, tmp_path):
    monkeypatch.setattr(story, "SCRIPT", ["I did nothing."])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    demo = await outlast("demo", code=1)

    assert "shop/BUILD holds None" in demo.stderr
    assert demo.stdout == ""


@pytest.mark.acceptance
async def test_it_runs_on_the_sandbox_that_the_user_chose(monkeypatch, tmp_path):
    monkeypatch.setenv("OUTLAST_SANDBOX", "docker")
    monkeypatch.setenv("OUTLAST_DOCKER_IMAGE", docker.image())
    # Fails as bubblewrap does where user namespaces are barred.
    (tmp_path / "bwrap").write_text('#!/bin/sh\n[ "$1" = --version ] && echo bubblewrap 0.11.1\n')
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    assert "files are exactly right" in (await outlast("demo")).stdout
