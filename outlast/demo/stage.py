"""Where the demo plays: a home of its own, and a worker that can be killed."""

import asyncio
import os
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from outlast.core.errors import Outage, OutlastError
from outlast.core.settings import Settings
from outlast.core.text import preview
from outlast.demo import story
from outlast.sandboxes.config import Sandbox
from outlast.testing import ScriptedModel
from outlast.testing.isolation import destroy_sandboxes, isolated

# Not every machine can have the default sandbox, so this much of the user's setup applies.
_CHOICE_OF_SANDBOX = ("OUTLAST_SANDBOX", "OUTLAST_DOCKER_IMAGE")
WORKER_START_TIMEOUT_S = 120


class Stage:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._settings = Settings.load()
        self._worker: subprocess.Popen[bytes] | None = None

    async def start_worker(self) -> int:
        """Returns its process id, once it serves."""
        log = self.directory / "worker.log"
        with log.open("wb") as output:
            # In a session of its own, so that Ctrl-C reaches only the demo, which then clears up in order.
            self._worker = subprocess.Popen(
                [sys.executable, "-m", "outlast.worker", "outlast.demo.app"],
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        for _ in range(WORKER_START_TIMEOUT_S * 20):
            if b"Serving" in log.read_bytes():
                return self._worker.pid
            if self._worker.poll() is not None:
                break
            await asyncio.sleep(0.05)
        last_words = log.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("error: ")
        raise OutlastError("no_worker", f"The demo's worker did not start: {preview(last_words, 600)}")

    def kill_worker(self) -> None:
        if self._worker:
            self._worker.kill()
            self._worker.wait()

    async def destroy_sandboxes(self) -> int:
        return await destroy_sandboxes(self._settings, [Sandbox()])


@asynccontextmanager
async def staged() -> AsyncIterator[Stage]:
    """Nothing of it is left afterwards, on disk or running."""
    with tempfile.TemporaryDirectory(prefix="outlast-demo-") as name, ScriptedModel(story.SCRIPT) as model:
        directory = Path(name)
        for path, text in story.BEFORE.items():
            (directory / path).parent.mkdir(exist_ok=True)
            (directory / path).write_text(text)
        kept = {name: os.environ[name] for name in _CHOICE_OF_SANDBOX if name in os.environ}
        direct = dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1,localhost")
        with isolated(directory, kept | direct | model.env, without=("OUTLAST_", "OPENAI_")):
            stage = Stage(directory)
            try:
                yield stage
            finally:
                stage.kill_worker()
                with suppress(Outage, OutlastError):  # A provider that cannot be reached has made none.
                    await stage.destroy_sandboxes()
