import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from outlast.core import programs
from outlast.core.errors import OutlastError


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(programs, "user_cache_path", lambda name: tmp_path / "cache")


def test_a_program_on_path_is_taken_as_it_is(tmp_path):
    (tmp_path / "temporal").touch(0o755)
    assert programs.find("temporal") == tmp_path / "temporal"
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(("version", "is_taken"), [("0.4.1", False), ("0.8.0", True), ("0.11.0", True)])
def test_a_bwrap_that_is_too_old_gives_way_to_the_pinned_one(tmp_path, monkeypatch, version, is_taken):
    (tmp_path / "bwrap").write_text(f"#!/bin/sh\necho bubblewrap {version}\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setattr(programs, "_install_once", lambda name, prefix: None)

    pinned = tmp_path / "cache/programs/bubblewrap-0.11.1/bin/bwrap"
    assert programs.find("bwrap") == (tmp_path / "bwrap" if is_taken else pinned)


def test_an_unknown_program_is_named():
    with pytest.raises(OutlastError, match="make is not on PATH"):
        programs.find("make")


async def test_an_interrupted_install_is_done_again_and_then_never_more(monkeypatch, capsys):
    async def install(spec, prefix):
        (prefix / "bin").mkdir(parents=True)
        (prefix / "bin" / "rclone").touch(0o755)
        attempts.append(spec)
        if len(attempts) == 1:
            raise ConnectionError("cut\noff")

    attempts = []
    monkeypatch.setattr(programs, "_install", install)
    with pytest.raises(OutlastError, match=r"rclone is not on PATH.*\(cut off\).*put it on PATH"):
        programs.find("rclone")
    with ThreadPoolExecutor() as pool:
        (path,) = set(pool.map(programs.find, ["rclone"] * 4))
    assert path.exists()
    assert len(attempts) == 2
    assert capsys.readouterr().err.count("Installing rclone") == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", programs.PACKAGES)
async def test_each_pinned_program_installs_from_conda_forge_and_runs(name):
    program, ask_version = programs.find(name), {"weed": "version", "sshd": "-V"}.get(name, "--version")
    # Gradle is a shell script, which needs the usual commands and its package's Java.
    env = os.environ | {"PATH": f"{program.parent}:{os.defpath}"}
    subprocess.run([program, ask_version], env=env, check=True, capture_output=True)
