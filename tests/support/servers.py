"""Real MinIO and Temporal servers on loopback, which can be killed and started again on the same data."""

import fcntl
import os
import random
import signal
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from outlast.core import programs
from outlast.temporal import embedded
from tests.support.waiting import until

HOST = "127.0.0.1"
PORTS = range(20_000, 30_000)
"""Below the ephemeral range, so no outgoing connection takes a port while its server is down."""


def free_port():
    """A port that no other test process is given for as long as this one lives."""
    locks = Path(tempfile.gettempdir(), f"outlast-test-ports-{os.getuid()}")
    locks.mkdir(exist_ok=True)
    # The system's generator, since test processes may share a seed.
    for port in random.SystemRandom().sample(PORTS, 100):
        lock = os.open(locks / str(port), os.O_CREAT | os.O_RDWR, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            socket.create_server((HOST, port)).close()
        except OSError:
            os.close(lock)
        else:
            return port
    raise RuntimeError(f"No free port in {PORTS}")


class Server:
    def __init__(self, directory):
        self.directory = Path(directory).absolute()
        self.directory.mkdir(parents=True, exist_ok=True)
        self.log = self.directory / "server.log"
        self.port = free_port()
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """Start, unless already up, and wait until requests are served."""
        if self.process and self.process.poll() is None:
            return
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                self._command(), env=self._environment(), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        try:
            until(lambda: self.process.poll() is not None or self._ready(), timeout=90)
            if self.process.poll() is not None:
                raise RuntimeError(f"{type(self).__name__} did not start:\n{self.log.read_text()}")
        except BaseException:
            self.kill()
            raise

    @contextmanager
    def stalled(self):
        """The server keeps its connections, and answers nothing."""
        process = self.process
        process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            process.send_signal(signal.SIGCONT)

    def kill(self):
        """As `kill -9`."""
        if self.process:
            self.process.kill()
            self.process.wait()


class Minio(Server):
    ACCESS_KEY = "testkey"
    SECRET_KEY = "testsecret"

    @property
    def endpoint(self):
        return f"http://{HOST}:{self.port}"

    @property
    def env(self):
        """The variables that point boto3 at this server."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": self.SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def client(self):
        import boto3

        session = boto3.Session(self.ACCESS_KEY, self.SECRET_KEY, region_name="us-east-1")
        return session.client("s3", endpoint_url=self.endpoint)

    def new_bucket(self):
        name = f"test-{uuid.uuid4().hex[:12]}"
        self.client().create_bucket(Bucket=name)
        return name

    def _command(self):
        return [
            *(programs.find("minio"), "server", "--quiet", "--address", f"{HOST}:{self.port}"),
            *("--certs-dir", self.directory / "certs", self.directory / "data"),
        ]

    def _environment(self):
        return {
            "HOME": str(self.directory),
            "MINIO_ROOT_USER": self.ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": self.SECRET_KEY,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }

    def _ready(self):
        connection = HTTPConnection(HOST, self.port, timeout=5)
        try:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        except (OSError, HTTPException):
            return False
        finally:
            connection.close()


class Temporal(Server):
    """The dev server, with the flags of the embedded one."""

    def __init__(self, directory, extra_args=()):
        super().__init__(directory)
        self.ui_port = free_port()
        self.extra_args = tuple(extra_args)

    @property
    def address(self):
        return f"{HOST}:{self.port}"

    @property
    def ui_url(self):
        return f"http://{HOST}:{self.ui_port}"

    @property
    def env(self):
        """The variables that point Outlast and Temporal's CLI at this server."""
        return {"TEMPORAL_ADDRESS": self.address, "TEMPORAL_NAMESPACE": "default"}

    def _command(self):
        return [*embedded.command(self.directory / "temporal.db", self.port, self.ui_port), *self.extra_args]

    def _environment(self):
        return embedded.environment()

    def _ready(self):
        return embedded.READY_BANNER in self.log.read_text(errors="replace")
