"""Images for Compose where none can be pulled: a Debian made here, and the real Dockerfile on it."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest
from platformdirs import user_cache_path

from outlast.core import programs
from outlast.core.text import digest
from tests.support.deployment import ROOT

BASE, APP = "outlast-test:compose-base", "outlast-test:compose"
DEBIAN, PYTHON = "bookworm", "3.11.2"
CACHE = user_cache_path("outlast") / "test-images"

_BASE_DOCKERFILE = """
FROM outlast-test:debian
COPY wheels /wheels
COPY temporal weed /usr/local/bin/
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels
"""


def build(engine):
    """`BASE` stands in for Python's image and for those of the other services. `APP` is the real one."""
    engine.api.import_image_from_file(str(_debian()), "outlast-test", "debian")
    with tempfile.TemporaryDirectory() as context:
        shutil.copytree(_wheels(), Path(context, "wheels"))
        for name in ("temporal", "weed"):
            shutil.copy(programs.find(name, pinned=True), context)
        Path(context, "Dockerfile").write_text(_BASE_DOCKERFILE)
        _build(engine, context, BASE)
    _build(engine, ROOT, APP, buildargs={"BASE": BASE})


def _build(engine, context, tag, **options):
    events = [*engine.api.build(str(context), tag, decode=True, rm=True, network_mode="none", **options)]
    assert "error" not in events[-1], "".join(each.get("stream") or each.get("error", "") for each in events)


def _cached(kind, inputs, make):
    """The file or directory that `make` writes. It is kept between runs, until `inputs` change."""
    path = CACHE / f"{kind}-{digest(repr(inputs), 12)}"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        for outdated in CACHE.glob(f"{kind}-*"):
            shutil.rmtree(outdated) if outdated.is_dir() else outdated.unlink()
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            make(made := Path(scratch, kind))
            made.rename(path)
    return path


def _debian():
    """It has the Dockerfile's packages and no package sources, so that `apt-get` there needs no network."""
    wanted = re.search(r"--no-install-recommends ([\w .+-]+)", (ROOT / "Dockerfile").read_text())[1].split()
    packages = ",".join([*wanted, "python3", "python3-venv", "netcat-openbsd", "wget"])

    def make(archive):
        if not shutil.which("debootstrap", path="/usr/sbin"):
            pytest.skip("the base image is made with Debian's debootstrap")
        script = f"""
            trap 'rm -rf --one-file-system root' EXIT
            /usr/sbin/debootstrap --variant=minbase --include={packages} {DEBIAN} root >/dev/null
            : > root/etc/apt/sources.list
            rm -rf root/var/cache/apt/archives/*.deb root/var/lib/apt/lists/* root/usr/share/doc
            tar -cf {archive.name} -C root .
        """
        as_root = [] if os.geteuid() == 0 else ["sudo"]
        subprocess.run([*as_root, "sh", "-ec", script], cwd=archive.parent, check=True)

    return _cached("debian", [DEBIAN, packages], make)


def _wheels():
    """All that the Dockerfile's `pip install` takes."""
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = re.search(r"/src\[(.*?)]", (ROOT / "Dockerfile").read_text())[1].split(",")
    needed = [*pyproject["build-system"]["requires"], *pyproject["project"]["dependencies"]]
    needed += [each for extra in extras for each in pyproject["project"]["optional-dependencies"][extra]]
    constraints = ROOT / "constraints.txt"

    def make(directory):
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
        options = ["--only-binary", ":all:", "--python-version", PYTHON, "-c", constraints, "-d", directory]
        done = subprocess.run([*download, *options, *needed], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]

    return _cached("wheels", [PYTHON, needed, constraints.read_text()], make)
