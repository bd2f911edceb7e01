"""The processes that a benchmark starts, and what they use."""

import asyncio
import ctypes
import os
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar

import psutil

from benchmarks.results import ROOT
from outlast.guest.linux import PR_SET_CHILD_SUBREAPER

T = TypeVar("T")


async def until(condition: Callable[[], object], timeout_s: float = 120, every_s: float = 0.02) -> None:
    async with asyncio.timeout(timeout_s):
        while not condition():
            await asyncio.sleep(every_s)


async def timed(work: Awaitable[object]) -> float:
    began = asyncio.get_running_loop().time()
    await work
    return asyncio.get_running_loop().time() - began


async def shell(script: str, directory: Path) -> None:
    await asyncio.to_thread(
        subprocess.run, ["bash", "-euo", "pipefail", "-c", script], cwd=directory, check=True
    )


class Process:
    def __init__(self, command: Sequence[str | Path], env: Mapping[str, str], log: Path) -> None:
        self._command, self._env, self.log = command, env, log
        self.running: psutil.Popen | None = None

    async def start(self, ready: str = "Serving") -> None:
        """Returns once its log has the text `ready`."""
        with self.log.open("wb") as log:
            self.running = running = psutil.Popen(
                self._command, env=self._env, cwd=ROOT, stdin=subprocess.PIPE, stdout=log, stderr=log
            )
        await until(lambda: ready in self.log.read_text() or running.poll() is not None)
        if running.poll() is not None:
            raise RuntimeError(f"{self._command} did not start:\n{self.log.read_text()[-3000:]}")

    def kill(self) -> None:
        if self.running and self.running.poll() is None:
            self.running.kill()
            self.running.communicate()

    @property
    def has_failed(self) -> bool:
        """It ended by itself, and not by `kill`."""
        return bool(self.running and (self.running.poll() or 0) > 0)

    @property
    def cpu_s(self) -> float:
        assert self.running
        return sum(self.running.cpu_times()[:2])

    @property
    def childrens_cpu_s(self) -> float:
        """Of those that have ended."""
        assert self.running
        return sum(self.running.cpu_times()[2:4])

    @property
    def memory(self) -> int:
        assert self.running
        return self.running.memory_info().rss


@asynccontextmanager
async def sampling(read: Callable[[], T], every_s: float) -> AsyncIterator[list[T]]:
    """The values of `read` while the block runs."""
    samples = [read()]

    async def sample() -> None:
        while True:
            await asyncio.sleep(every_s)
            with suppress(psutil.Error):
                samples.append(read())

    sampler = asyncio.create_task(sample())
    try:
        yield samples
    finally:
        sampler.cancel()


@asynccontextmanager
async def detached_cpu_s() -> AsyncIterator[list[float]]:
    """The CPU time of each process that detaches from its parent in the block, as a sandbox does."""
    prctl, ours, times = ctypes.CDLL(None).prctl, set(psutil.Process().children()), list[float]()

    def all_have_ended() -> bool:
        detached = set(psutil.Process().children()) - ours
        for process in detached:
            pid, _, usage = os.wait4(process.pid, os.WNOHANG)
            times.extend([usage.ru_utime + usage.ru_stime] if pid else [])
        return not detached

    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield times
        await until(all_have_ended)
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
