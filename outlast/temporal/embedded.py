"""The embedded Temporal server: the real dev server, on loopback, with its database in the home."""

import errno
import fcntl
import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from pydantic import BaseModel, ValidationError

from outlast.core import programs
from outlast.core.errors import OutlastError
from outlast.core.text import preview

HOST = "127.0.0.1"
DEFAULT_PORTS = (7233, 8233)
START_TIMEOUT_S = 60
STOP_TIMEOUT_S = 5
POLL_S = 0.01
READY_BANNER = "Metrics:"
"""The last line that the server prints once it serves."""


class EmbeddedServer(BaseModel, frozen=True):
    pid: int
    port: int
    ui_port: int
    stays: bool = False
    """Whether the server was started outside `shared`, so that only `stop` ends it."""

    @property
    def address(self) -> str:
        return f"{HOST}:{self.port}"

    @property
    def ui_url(self) -> str:
        return f"http://{HOST}:{self.ui_port}"


def running(home: Path) -> EmbeddedServer | None:
    """The home's server, if it is up."""
    state = _State(home)
    server = state.recorded()
    return server if server and state.process(server) and state.ready() else None


def ensure(home: Path, while_starting: Callable[[], object] = lambda: None) -> EmbeddedServer:
    """The home's server, started if need be. It outlives this process.

    `while_starting` is work that the caller would do next anyway. It is called only if there is a wait.
    """
    state = _State(home)
    with state.locked():
        return state.ensure(while_starting)


def stop(home: Path) -> None:
    """End the home's server, if it is up. Its tasks go on when it is next started."""
    state = _State(home)
    with state.locked():
        state.stop()


@contextmanager
def shared(
    home: Path,
    while_starting: Callable[[], object] = lambda: None,
    before_stopping: Callable[[], bytes] = bytes,
) -> Iterator[EmbeddedServer]:
    """Use the home's server. The last user to leave stops it, unless it is one that `stays`.

    What `before_stopping` returns is kept for `last_note`.
    """
    state = _State(home)
    # The kernel drops a lock when its holder dies, so a killed user is not counted.
    presence = state.lock("users", fcntl.LOCK_SH)
    try:
        with presence:
            yield ensure(home, while_starting)
    finally:
        with state.locked():
            server = state.recorded()
            if server and not server.stays and not state.has_users():
                try:
                    with suppress(OSError):
                        state.note.write_bytes(before_stopping())
                finally:
                    state.stop()


def last_note(home: Path) -> bytes:
    """What the last user noted as it stopped the server. Empty if the server has been started since."""
    state = _State(home)
    with suppress(OSError):
        if state.note.stat().st_mtime_ns > state.record.stat().st_mtime_ns:  # Each start writes the record.
            return state.note.read_bytes()
    return b""


def command(database: Path, port: int, ui_port: int) -> list[str]:
    """The dev server's command line, tuned so that a step costs milliseconds and survives a power cut."""
    return [
        *(str(programs.find("temporal")), "server", "start-dev", "--db-filename", str(database)),
        *("--ip", HOST, "--port", str(port), "--ui-ip", HOST, "--ui-port", str(ui_port)),
        *("--dynamic-config-value", "history.transferProcessorMaxPollRPS=2000"),
        *("--dynamic-config-value", "system.enableActivityEagerExecution=true"),
        *("--dynamic-config-value", "frontend.enableServerVersionCheck=false"),
        *("--sqlite-pragma", "journal_mode=wal", "--sqlite-pragma", "synchronous=full"),
    ]


def environment() -> dict[str, str]:
    """The dev server's variables: none of the user's keys, and no update checks."""
    kept = {name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR") if name in os.environ}
    # Collecting garbage less often takes about a tenth off a step, for some 100 MB of memory.
    return kept | {"TEMPORAL_VERSION_CHECK_DISABLED": "1", "GOGC": "400"}


class _State:
    """The server's files in one home."""

    def __init__(self, home: Path) -> None:
        self.directory = home.resolve() / "temporal"
        self.database = self.directory / "temporal.db"
        self.record = self.directory / "server.json"
        self.note = self.directory / "note"
        self.log = self.directory / "server.log"

    @contextmanager
    def lock(self, name: str, mode: int) -> Iterator[None]:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self.directory / f"{name}.lock").open("a") as file:
            fcntl.flock(file, mode)
            yield

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Held to start or stop the server."""
        with self.lock("server", fcntl.LOCK_EX):
            yield

    def has_users(self) -> bool:
        try:
            with self.lock("users", fcntl.LOCK_EX | fcntl.LOCK_NB):
                return False
        except BlockingIOError:
            return True

    def recorded(self) -> EmbeddedServer | None:
        """The server that was last started. The record outlives it, to keep its ports."""
        try:
            return EmbeddedServer.model_validate_json(self.record.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def process(self, server: EmbeddedServer) -> psutil.Process | None:
        """The server's process, unless it has ended and its id is free or somebody else's."""
        with suppress(psutil.Error):
            process = psutil.Process(server.pid)
            if str(self.database) in process.cmdline():
                return process
        return None

    def output(self) -> str:
        with suppress(FileNotFoundError), self.log.open(errors="replace") as log:
            return log.read(2**16)
        return ""

    def ready(self) -> bool:
        return READY_BANNER in self.output()

    def ensure(self, while_starting: Callable[[], object]) -> EmbeddedServer:
        server = self.recorded()
        if server and self.process(server) and self.comes_up(server):
            return server
        # Another program may take a port between our look at it and the server's start.
        for _ in range(3):
            server = self.start((server.port, server.ui_port) if server else DEFAULT_PORTS)
            while_starting()
            if self.comes_up(server):
                return server
        last_words = preview(self.output().strip().rpartition("\n")[2], 200)
        raise OutlastError(
            "temporal_not_started",
            f"The embedded Temporal server did not start ({last_words}). See {self.log}.",
        )

    def start(self, preferred: tuple[int, int]) -> EmbeddedServer:
        port, ui_port = _free_ports(preferred)
        with self.log.open("wb") as log:
            process = subprocess.Popen(
                command(self.database, port, ui_port),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.directory,
                env=environment(),
                start_new_session=True,
            )
        threading.Thread(target=process.wait, daemon=True).start()
        server = EmbeddedServer(pid=process.pid, port=port, ui_port=ui_port, stays=not self.has_users())
        draft = self.record.with_suffix(".new")
        draft.write_text(server.model_dump_json())
        draft.replace(self.record)
        return server

    def comes_up(self, server: EmbeddedServer) -> bool:
        """Wait until the server is ready, or has ended."""
        deadline = time.monotonic() + START_TIMEOUT_S
        while not self.ready():
            time.sleep(POLL_S)
            if not self.process(server):
                return False
            if time.monotonic() > deadline:
                self.stop()
                raise OutlastError(
                    "temporal_not_started",
                    f"The embedded Temporal server was not up after {START_TIMEOUT_S} s. See {self.log}.",
                )
        return True

    def stop(self) -> None:
        server = self.recorded()
        if not server or not (process := self.process(server)):
            return
        # Every write is on disk before the server answers, so killing it loses nothing. On SIGTERM it would
        # first sleep for a second, to let load balancers notice.
        with suppress(psutil.NoSuchProcess):
            process.kill()
        deadline = time.monotonic() + STOP_TIMEOUT_S
        while not _has_ended(process) and time.monotonic() < deadline:
            time.sleep(POLL_S)


def _has_ended(process: psutil.Process) -> bool:
    """A dying process loses its command line first, and its ports and files only with its last thread."""
    try:
        return not process.is_running() or (
            process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        )
    except psutil.NoSuchProcess:
        return True


def _free_ports(preferred: tuple[int, int]) -> list[int]:
    """For each preferred port, itself or the next free one, which keeps clear of the ephemeral range."""
    ports: list[int] = []
    with ExitStack() as held:
        for port in preferred:
            while True:
                try:
                    held.enter_context(socket.create_server((HOST, port)))
                    break
                except OSError as error:
                    if error.errno != errno.EADDRINUSE:
                        raise
                    port += 1
            ports.append(port)
    return ports
