"""The guides' files, saved as a reader would save them, pass their own tests."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.cli.support import processes_in
from tests.docs.pages import blocks
from tests.support import docker


def save(directory, *sources):
    """Each under the name in its first line."""
    for source in sources:
        (directory / source.partition("\n")[0].removeprefix("# ")).write_text(source)


def run_pytest(directory, **variables):
    command = [sys.executable, "-m", "pytest", "-q", "--basetemp", directory / "tmp"]
    done = subprocess.run(command, cwd=directory, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.acceptance
def test_testing_your_agents(tmp_path, home):
    save(tmp_path, blocks("README.md", "python")[0], blocks("docs/guides/testing.md", "python")[0])

    output = run_pytest(tmp_path, OUTLAST_STORE="not://a-store", TEMPORAL_NAMESPACE="not-there")

    assert "2 passed" in output
    assert processes_in(tmp_path) == []
    assert list(home.iterdir()) == []


@pytest.mark.acceptance
def test_writing_a_provider(tmp_path):
    image = docker.image()
    (tmp_path / "podman").symlink_to(shutil.which("docker"))
    sources = blocks("docs/guides/providers.md", "python", "Writing a provider")
    save(tmp_path, *(source.replace("python:3.13", image) for source in sources))

    output = run_pytest(tmp_path, PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    assert " passed" in output and "skipped" not in output
