"""Package indexes for a `WebServer` to serve, and Flask's source. What is downloaded is cached."""

import base64
import hashlib
import io
import json
import re
import shutil
import subprocess
import sys
import tarfile

from tests.support.cache import cached
from tests.support.docker import PYTHON

FLASK = "3.1.0"
FOR_FLASKS_TESTS = (
    *("werkzeug==3.1.3", "jinja2==3.1.4", "itsdangerous==2.2.0", "click==8.1.7", "blinker==1.9.0"),
    *("markupsafe==3.0.3", "flit_core==3.10.1"),
    *("pytest==8.3.3", "iniconfig==2.0.0", "packaging==24.2", "pluggy==1.5.0"),
)


def downloaded(*requirements, source=False):
    """A directory of wheels, for this Python and the system's, or else of source archives."""
    system = subprocess.check_output(
        [PYTHON, "-c", "import sys; print('%d.%d' % sys.version_info[:2])"], text=True
    )
    versions = sorted({system.strip(), "{}.{}".format(*sys.version_info)})
    name = hashlib.sha256(repr((requirements, source, versions)).encode()).hexdigest()[:12]

    def download(scratch):
        target = scratch / "packages"
        pip = [sys.executable, "-m", "pip", "download", "-q", "--disable-pip-version-check", "--no-deps"]
        sources = [["--no-binary", ",".join(each.partition("==")[0] for each in requirements)]]
        wheels = [["--only-binary", ":all:", "--python-version", version] for version in versions]
        for options in sources if source else wheels:
            subprocess.run([*pip, "--dest", target, *options, *requirements], check=True)
        return target

    return cached(f"packages-{name}", download)


def unpack_flask(target):
    [archive] = downloaded(f"flask=={FLASK}", source=True).iterdir()
    target.mkdir()
    subprocess.run(
        ["tar", "--no-same-owner", "--strip-components=1", "-xzf", archive, "-C", target], check=True
    )


def publish_wheels(server, wheels):
    """A directory's listing is a valid page of a simple index. Returns the index's URL."""
    for wheel in wheels:
        project = server.root / "simple" / wheel.name.partition("-")[0].lower().replace("_", "-")
        project.mkdir(parents=True, exist_ok=True)
        shutil.copy(wheel, project)
    return f"{server.url}/simple/"


def publish_npm_package(server, name, files):
    manifest = {"name": name, "version": "1.0.0"}
    archive = tar_of(
        {f"package/{path}": text for path, text in {"package.json": json.dumps(manifest), **files}.items()}
    )
    (server.root / f"{name}-1.0.0.tgz").write_bytes(archive)
    integrity = "sha512-" + base64.b64encode(hashlib.sha512(archive).digest()).decode()
    release = manifest | {"dist": {"tarball": f"{server.url}/{name}-1.0.0.tgz", "integrity": integrity}}
    document = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": release}}
    (server.root / name).write_text(json.dumps(document))


def npm_project(target, server, *packages):
    """A project that depends on real packages, with a lock file whose archives are on the server."""
    name = hashlib.sha256(repr(packages).encode()).hexdigest()[:12]

    def download(scratch):
        (project := scratch / "project").mkdir()
        (project / "package.json").write_text("{}")
        npm = ["npm", "--silent", "--ignore-scripts", "--no-audit", "--no-update-notifier"]
        npm.append("--prefer-offline")
        subprocess.run([*npm, "install", "--package-lock-only", *packages], cwd=project, check=True)
        lock = json.loads((project / "package-lock.json").read_text())
        wanted = {_npm_release(path, found) for path, found in lock["packages"].items() if path}
        subprocess.run([*npm, "pack", *sorted(wanted)], cwd=project, check=True, stdout=subprocess.DEVNULL)
        return project

    cache = cached(f"npm-{name}", download)
    lock = json.loads((cache / "package-lock.json").read_text())
    for path, found in lock["packages"].items():
        if path:
            archive = re.sub("[@/]", "-", _npm_release(path, found).removeprefix("@")) + ".tgz"
            shutil.copy(cache / archive, server.root)
            found["resolved"] = f"{server.url}/{archive}"
    target.mkdir()
    shutil.copy(cache / "package.json", target)
    (target / "package-lock.json").write_text(json.dumps(lock))
    (target / ".npmrc").write_text("audit=false\nfund=false\nupdate-notifier=false\nfetch-retries=0\n")


def _npm_release(path, found):
    return f"{found.get('name') or path.rpartition('node_modules/')[2]}@{found['version']}"


def tar_of(files):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for path, text in files.items():
            entry = tarfile.TarInfo(path)
            entry.size = len(text.encode())
            tar.addfile(entry, io.BytesIO(text.encode()))
    return archive.getvalue()
