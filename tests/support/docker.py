"""A real Docker engine, and test images made from this machine's own programs so that none is pulled."""

import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import docker
import pytest
from filelock import FileLock

from outlast.core.programs import find
from outlast.sandboxes.config import Sandbox

PYTHON = Path("/usr/bin/python3")
PROGRAMS = """
bash sh basename cat chmod cmp cp cut date dd diff dirname du echo env false find grep head id kill ln ls
mkdir mkfifo mv nohup printf ps pwd readlink rm rmdir sed seq setsid sha256sum sleep sort stat tail tee test
timeout touch tr true uname wc xargs yes
"""
TOOLS = ["/usr/bin/git", "/usr/bin/curl", "/usr/bin/node"]
TOOL_DATA = ["/usr/bin/npm", "/usr/share/python-wheels"]


def engine():
    """The engine's client. Skips the test if there is none."""
    try:
        return docker.from_env()
    except docker.errors.DockerException:
        pytest.skip("no Docker engine answers: start one, or set DOCKER_HOST")


def image(*, python=True):
    return _built("python" if python else "bare", python)


def image_with_tools():
    """With git, curl, Node, and what `python3 -m venv` needs."""
    missing = [str(path) for path in map(Path, TOOLS + TOOL_DATA) if not path.exists()]
    if missing:
        pytest.skip(f"this Docker test image is made from a Debian machine's {', '.join(missing)}")
    return _built("tools", python=True, tools=True)


def image_with_whole_libc():
    """With the parts of glibc that any real image has, and that Claude Code is linked with."""

    def add(tar):
        packed = {f"/{name}" for name in tar.getnames()}
        libc = Path(next(path for path in packed if path.endswith("/libc.so.6")))
        parts = (libc.with_name(name) for name in ("librt.so.1", "libpthread.so.0", "libdl.so.2"))
        for path in {*map(str, parts)} - packed:
            tar.add(path)

    return _built("whole-libc", python=True, more=add)


def image_with_build_tools():
    """With Java, Maven, Go, ssh, tar and gzip too."""
    image_with_tools()
    return _built("build-tools", python=True, tools=True, more=_add_build_tools)


def _built(tag, python, tools=False, more=lambda tar: None):
    """Built once for each engine."""
    if not PYTHON.exists() or not shutil.which("ldd"):
        pytest.skip(f"the Docker test image is made from a Linux machine's {PYTHON}")
    name = f"outlast-test:{tag}"
    client = engine()
    with FileLock(Path(tempfile.gettempdir(), "outlast-test-image.lock")):
        with suppress(docker.errors.ImageNotFound):
            client.images.get(name)
            return name
        with tempfile.NamedTemporaryFile() as archive:
            _pack(archive, python, tools, more)
            client.api.import_image_from_file(
                archive.name, *name.split(":"), changes=["ENV PATH=/usr/bin:/bin"]
            )
    return name


@contextmanager
def provider_environment(tmp_path, live=False):
    name = image()
    yield {"OUTLAST_SANDBOX": "docker", "OUTLAST_DOCKER_IMAGE": name}, Sandbox(provider="docker", image=name)


def _pack(archive, python, tools, more):
    programs = [path for name in PROGRAMS.split() if (path := shutil.which(name, path="/usr/bin:/bin"))]
    library = PYTHON.resolve().parent.parent / "lib" / PYTHON.resolve().name
    if python:
        programs.append(PYTHON)
    if tools:
        programs += TOOLS
    modules = library.glob("lib-dynload/*.so") if python else ()
    linked = subprocess.run(["ldd", *programs, *modules], capture_output=True, text=True).stdout
    files = {*map(str, programs), *re.findall(r"(/\S+) \(0x", linked)}

    def needed(entry):
        return (
            None
            if re.search(r"/(test|config-3[^/]*|idlelib|lib2to3|pydoc_data|site-packages)$", entry.name)
            else entry
        )

    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        for path in sorted(files):
            tar.add(path)
        for shell in ("sh", "bash"):
            tar.add(f"/bin/{shell}")
        if python:
            tar.add(library, filter=needed)
        if tools:
            _add_node_and_pip(tar)
        more(tar)
        temporary = tarfile.TarInfo("tmp")
        temporary.type, temporary.mode = tarfile.DIRTYPE, 0o1777
        tar.addfile(temporary)
    archive.flush()


def _add_node_and_pip(tar):
    npm = Path("/usr/bin/npm").resolve()
    link = tarfile.TarInfo("usr/bin/npm")
    link.type, link.linkname = tarfile.SYMTYPE, str(npm)
    tar.addfile(link)
    tar.dereference = False
    # Debian's npm has its dependencies beside it, and so has its Node.
    is_debians = npm.is_relative_to("/usr/share/nodejs")
    tar.add("/usr/share/nodejs" if is_debians else npm.parents[1])
    tar.add("/usr/share/python-wheels")


def _add_build_tools(tar):
    java, go, maven = (Path(shutil.which(name)).resolve() for name in ("java", "go", "mvn"))
    programs = [shutil.which(name) for name in ("ssh", "tar", "gzip", "expr", "nproc")]
    libraries = [java.parents[1] / "lib" / name for name in ("server/libjvm.so", "libzip.so")]
    libraries.append(find("uv", pinned=True))  # A test copies uv into the sandbox.
    linked = subprocess.run(["ldd", go, *programs, *libraries], capture_output=True, text=True).stdout
    tar.dereference, packed = True, {f"/{name}" for name in tar.getnames()}
    for path in {*programs, *re.findall(r"\s(/(?:usr/)?lib(?:64)?/(?!jvm)\S+) \(0x", linked)} - packed:
        tar.add(path)
    for tree in (java.parents[1], maven.parents[1], go.parent):
        for folder, _, names in os.walk(tree, followlinks=True):
            if not re.search(r"/(jmods|man|docs|legal|include)(/|$)", folder):
                for path in filter(os.path.isfile, (os.path.join(folder, name) for name in names)):
                    tar.add(path)
    (tools := tarfile.TarInfo(f"{go.parents[1]}/pkg/tool".lstrip("/"))).type = tarfile.DIRTYPE
    tools.mode = 0o755
    tar.addfile(tools)
    for program in (java, go, maven):
        link = tarfile.TarInfo(f"usr/bin/{program.name}")
        link.type, link.linkname = tarfile.SYMTYPE, str(program)
        tar.addfile(link)
