import os
import subprocess
import sys

import pytest

from outlast.temporal import embedded
from tests.support.deployment import ROOT
from tests.support.sandboxes import destroy_sandboxes


def python(script, *arguments):
    return [sys.executable, str(ROOT / script), *map(str, arguments)]


@pytest.fixture
def run(tmp_path, home, monkeypatch):
    """Runs a command in a directory of its own, with nothing configured."""
    monkeypatch.chdir(tmp_path)

    def run(script, *arguments, env=None, code=0):
        command, env = python(script, *arguments), os.environ | (env or {})
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        assert embedded.running(home) is None
        return done.stdout + done.stderr

    yield run
    embedded.stop(home)
    destroy_sandboxes(home)
