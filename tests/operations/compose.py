"""docker-compose.yml as the real Compose reads it, and its services as processes on this machine."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from outlast.core import programs
from tests.support.deployment import ROOT
from tests.support.servers import free_port
from tests.support.skips import require
from tests.support.waiting import until

FILLED_IN = {
    "OPENAI_API_KEY": "sk-scripted-model",
    "POSTGRES_PASSWORD": "a-database-password",
    "S3_SECRET_KEY": "a-secret-for-the-store",
    "OUTLAST_TOKENS": "ops:0123456789abcdef0123456789abcdef0123456789abcdef",
}


def env_file(**variables):
    """.env.example, filled in as given."""
    text = (ROOT / ".env.example").read_text()
    for name, value in variables.items():
        text, count = re.subn(f"(?m)^#?{name}=.*", f"{name}={value}", text)
        assert count == 1, f".env.example lacks {name}"
    return text


def temporal_settings():
    return dict(re.findall(r"(?m)^([\w.]+):\n  - value: (.*)", (ROOT / "deploy/temporal.yaml").read_text()))


def config(**variables):
    """`docker-compose config` in a copy of the project."""
    with tempfile.TemporaryDirectory() as project:
        Path(project, ".env").write_text(env_file(**variables))
        shutil.copy(ROOT / "docker-compose.yml", project)
        command = [programs.find("docker-compose"), "config", "--format", "json"]
        return subprocess.run(command, cwd=project, env={"HOME": project}, capture_output=True, text=True)


@cache
def services(**variables):
    done = config(**FILLED_IN | variables)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


class Service:
    """Its own command, variables and health check, with each place in `swaps` replaced by a local one."""

    def __init__(self, definition, swaps, directory):
        self._definition, self._directory = definition, directory
        self._swaps = {"0.0.0.0": "127.0.0.1", "/deploy/": f"{ROOT}/deploy/", **swaps}
        path = [Path(sys.executable).parent, *(programs.find(name).parent for name in ("temporal", "bwrap"))]
        self.env = {
            "PATH": os.pathsep.join([*map(str, path), os.environ["PATH"]]),
            "HOME": str(directory),
            "OUTLAST_HOME": os.environ["OUTLAST_HOME"],
            **{name: self._swap(value) for name, value in definition["environment"].items()},
        }
        self.command = [*map(self._swap, definition.get("entrypoint") or definition["command"])]

    def run(self):
        subprocess.run(self.command, env=self.env, cwd=self._directory, check=True, timeout=150)

    def is_healthy(self):
        form, *words = map(self._swap, self._definition["healthcheck"]["test"])
        command = ["sh", "-c", *words] if form == "CMD-SHELL" else words
        return subprocess.run(command, env=self.env, capture_output=True).returncode == 0

    @contextmanager
    def up(self):
        assert not self.is_healthy()
        with subprocess.Popen(self.command, env=self.env, cwd=self._directory) as process:
            try:
                until(lambda: process.poll() is not None or self.is_healthy(), 120, every=0.2)
                assert process.poll() is None
                yield process
            finally:
                process.kill()

    def _swap(self, text):
        return re.sub("|".join(map(re.escape, self._swaps)), lambda found: self._swaps[found[0]], text)


@contextmanager
def s3_server(directory):
    """The version of SeaweedFS that the file names, with its bucket. Gives the swaps that reach it."""
    require("wget")  # The health check's.
    port, version = free_port(), services()["s3"]["image"].rpartition(":")[2]
    swaps = {"s3:8333": f"127.0.0.1:{port}", "18333": str(free_port()), "8333": str(port)}
    swaps["/s3-volume"] = str(directory)
    assert programs.PACKAGES["weed"] == ("seaweedfs", version)
    weed = programs.find("weed")
    server = Service(services()["s3"], {**swaps, "/data": str(directory)}, directory)
    # In a container it has its inner ports to itself.
    inner = [f"{part}.port{grpc}" for part in ("master", "volume", "filer") for grpc in ("", ".grpc")]
    server.command = [weed, *server.command, *(f"-{name}={free_port()}" for name in inner)]
    server.command.append(f"-s3.port.grpc={swaps['18333']}")
    with server.up():
        Service(services()["s3-bucket"], swaps, directory).run()
        yield swaps
