"""One sandbox's directory in the home, and the supervisor process that lives as long as the sandbox does."""

import asyncio
import errno
import fcntl
import marshal
import os
import re
import select
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from pydantic import BaseModel, ValidationError

from outlast.core.errors import Outage, OutlastError
from outlast.sandboxes.provider import Listed
from outlast.sandboxes.providers.host import buckets, files, supervisor
from outlast.sandboxes.providers.host.plan import Plan

_RECORD = "sandbox.json"
_STOP_TIMEOUT_S = 30
_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")

# Removing a large tree takes seconds, so this work has its own pool and leaves the loop's few threads free.
_threads = ThreadPoolExecutor(32, thread_name_prefix="sandboxes")


async def in_thread(work: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
    return await asyncio.get_running_loop().run_in_executor(_threads, work, *arguments)


class StartFailed(Exception):
    """The supervisor gave up on `part`, which printed `output`."""

    def __init__(self, part: str, output: str) -> None:
        super().__init__(part, output)
        self.part = part
        self.output = output


class _Record(BaseModel):
    deployment: str
    task: str
    created_at: datetime


def list_directories(parent: Path, deployment: str) -> list[Listed]:
    found = []
    for path in sorted(parent.glob("*")):
        try:
            record = _Record.model_validate_json((path / _RECORD).read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValidationError):
            _remove_if_empty(path)
            continue
        if record.deployment == deployment:
            found.append(Listed(path.name, record.task, record.created_at))
    return found


def _remove_if_empty(path: Path) -> None:
    """A worker that dies just after making a directory, or just before removing it, leaves no record."""
    with suppress(OSError):
        lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_at(path, lock):
                if os.listdir(path) == [_RECORD] and not (path / _RECORD).stat().st_size:
                    (path / _RECORD).unlink()
                path.rmdir()
        finally:
            os.close(lock)


def _is_at(path: Path, descriptor: int) -> bool:
    """False if the directory was removed before we had its lock."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


class SandboxDirectory:
    """Its methods block. No process id is stored, so a reused one can never be signalled."""

    def __init__(self, parent: Path, name: str) -> None:
        if not re.fullmatch(r"[a-z0-9-]{1,63}", name):
            raise OutlastError(
                "bad_sandbox", f"{name!r} is no sandbox name: use at most 63 of a-z, 0-9 and -"
            )
        self.path = parent / name

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the directory, and keep out other threads and processes that would make or remove it."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        while True:
            with suppress(FileExistsError):
                os.mkdir(self.path, 0o700)
            try:
                lock = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            except FileNotFoundError:
                continue
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if _is_at(self.path, lock):
                    yield
                    return
            finally:
                os.close(lock)

    @contextmanager
    def renewed(self, deployment: str, task: str) -> Iterator[None]:
        """Under the lock: clear away an earlier sandbox, and leave nothing if the new one does not start."""
        self._clear()
        try:
            record = _Record(deployment=deployment, task=task, created_at=datetime.now(UTC))
            (self.path / _RECORD).write_text(record.model_dump_json())
            yield
        except BaseException:
            self.remove()
            raise

    def task(self) -> str | None:
        """The sandbox's task, or None if a crash has left no record."""
        with suppress(FileNotFoundError, ValidationError):
            return _Record.model_validate_json((self.path / _RECORD).read_bytes()).task
        return None

    def remove(self) -> None:
        """Under the lock: remove the sandbox. The record goes last, so a crash leaves it listed."""
        self._clear()
        (self.path / _RECORD).unlink(missing_ok=True)
        self.path.rmdir()

    def stop(self) -> None:
        """Under the lock: end the sandbox's processes and mounts, and leave its files."""
        self._stop_supervisor()
        buckets.unmount(self.path)

    def is_kept(self) -> bool:
        """Whether the supervisor runs, with all that it started."""
        with self._liveness_pipe() as liveness_pipe:
            return liveness_pipe is not None and (self.path / supervisor.READY).exists()

    def start_supervisor(self, plan: Plan, pass_fds: tuple[int, ...] = ()) -> None:
        os.mkfifo(self.path / supervisor.LIVENESS_PIPE, 0o600)
        # The pipe is opened here and not by the supervisor, so that the supervisor can be stopped however
        # early this worker dies.
        liveness_pipe = os.open(self.path / supervisor.LIVENESS_PIPE, os.O_RDWR)
        try:
            done = subprocess.run(
                supervisor.command(liveness_pipe, *pass_fds),
                input=marshal.dumps(dict(plan)),
                capture_output=True,
                cwd=self.path,
                env={"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")},
                pass_fds=(liveness_pipe, *pass_fds),
                start_new_session=True,
            )
        finally:
            os.close(liveness_pipe)
        part = done.stdout.decode()
        if part != supervisor.READY:
            raise StartFailed(part, _last_line(done.stderr) or self.last_logged(part))

    def last_logged(self, part: str) -> str:
        with suppress(FileNotFoundError), open(self.path / f"{part}.log", "rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - 2000))
            return _last_line(log.read(2000))
        return ""

    def _clear(self) -> None:
        self.stop()
        try:
            files.remove_all(str(self.path), but=_RECORD)
        except OSError as error:
            raise Outage("sandbox_stuck", f"cannot remove sandbox {self.path.name}: {error}") from None

    def _stop_supervisor(self) -> None:
        """Return once the supervisor and all that it started are gone."""
        with self._liveness_pipe() as liveness_pipe:
            if liveness_pipe is None:
                return
            with suppress(BrokenPipeError):
                os.write(liveness_pipe, b"x")
            dropped = select.poll()
            dropped.register(liveness_pipe, select.POLLERR)
            if not dropped.poll(_STOP_TIMEOUT_S * 1000):
                raise Outage("sandbox_stuck", f"the processes of sandbox {self.path.name} do not end")

    @contextmanager
    def _liveness_pipe(self) -> Iterator[int | None]:
        """The writing end of a FIFO that only the supervisor reads, or none if there is no supervisor."""
        try:
            liveness_pipe = os.open(self.path / supervisor.LIVENESS_PIPE, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno not in (errno.ENXIO, errno.ENOENT):
                raise
            liveness_pipe = None
        try:
            yield liveness_pipe
        finally:
            if liveness_pipe is not None:
                os.close(liveness_pipe)


def _last_line(output: bytes) -> str:
    lines = output.decode(errors="replace").strip().splitlines()
    causes = [line for line in lines if not line.startswith("WARNING")] or [""]
    return "".join(filter(str.isprintable, causes[-1]))
