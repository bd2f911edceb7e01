"""A task that loses its worker and its sandbox in mid-step, and still ends with the right files."""

import time
from typing import TYPE_CHECKING

import typer

from outlast.cli import terminal, views
from outlast.cli.follow import Follower
from outlast.cli.running import Exit
from outlast.cli.stack import Services, connected
from outlast.cli.terminal import block, err, show
from outlast.core.contracts import Approval, Status

if TYPE_CHECKING:
    from outlast.client import Update
    from outlast.demo.stage import Stage

TASK = "demo"


async def demo() -> None:
    """Watch a task outlast its worker and its sandbox. Needs no key."""
    from outlast.demo import story
    from outlast.demo.stage import staged

    _narrate(
        "The model in this demo is scripted, so no key is needed. Temporal, the worker, the sandbox and the "
        "store are real. They live in a temporary directory, apart from your own tasks."
    )
    async with staged() as stage:
        with connected() as services:
            director = _Director(stage, services)
            try:
                await director.open()
                await services.client.start(story.PROMPT, id=TASK, files=[stage.directory / "shop"])
                status = await Follower(services, TASK, director.on_update, director.decide).follow()
                problems = await director.review(status)
            finally:
                stage.kill_worker()
    for problem in problems:
        terminal.complain(problem)
    if problems:
        raise typer.Exit(Exit.FAILED)
    _narrate("The worker was killed and the sandbox destroyed in mid-step. Nothing was lost or done twice.")
    terminal.result(f"The task completed, and its {len(story.AFTER)} files are exactly right.")
    terminal.note('Next, with OPENAI_API_KEY set: outlast run "Fix the failing test" --file ./repo', "dim")


class _Director:
    def __init__(self, stage: "Stage", services: Services) -> None:
        self._stage, self._services, self._client = stage, services, services.client
        self._worker = 0
        self._crash: tuple[int, float] | None = None
        """The step in which the worker was killed, and when."""
        self._was_mid_step = False

    async def open(self) -> None:
        assert self._services.server
        self._worker = await self._stage.start_worker()
        _narrate(f"The worker is process {self._worker}. Temporal's UI is at {self._services.server.ui_url}")

    async def on_update(self, update: "Update") -> None:
        from outlast.demo import story

        if update.type == "output" and story.MID_STEP in update.text and not self._crash:
            self._stage.kill_worker()
            self._crash = update.step, time.monotonic()
            destroyed = await self._stage.destroy_sandboxes()
            self._was_mid_step = destroyed > 0 and not await self._client.log(TASK, first=update.step)
            _narrate(
                f"Step {update.step} has written to the changelog, and is half done. "
                f"Now the worker is killed (kill -9 {self._worker}) and the sandbox destroyed. "
                "A new worker starts, and gets the step once Temporal misses the old one's heartbeat.",
                "bold red",
            )
            self._worker = await self._stage.start_worker()
        elif update.type == "step" and self._crash and update.step == self._crash[0]:
            _narrate(
                f"Worker {self._worker} restored step {update.step - 1} into a new sandbox and ran the "
                f"command again, all within {views.duration(time.monotonic() - self._crash[1])} of the kill."
            )

    async def decide(self, approval: Approval) -> None:
        _narrate("Nobody is at a terminal, so the demo sends Temporal the signal `decide` itself.")
        handle = (await self._client.temporal()).get_workflow_handle(TASK)
        await handle.signal("decide", {"approval": approval.id, "approved": True, "by": "the demo"})

    async def review(self, status: Status) -> list[str]:
        """What is wrong with the outcome."""
        from outlast.demo import app, story

        if status.state != "completed":
            return [f"The task is {status.state}" + (f": {status.error.message}" if status.error else "")]
        problems = [] if self._was_mid_step else ["The crash did not fall in mid-step, so nothing was shown"]

        entries = await self._client.entries(TASK)
        paths = [path for path, entry in entries.items() if entry.kind != "dir"]
        found = {path: (await self._client.read_file(TASK, path)).decode() for path in paths}
        for path in sorted(found.keys() | story.AFTER.keys()):
            if found.get(path) != story.AFTER.get(path):
                problems.append(f"{path} holds {found.get(path)!r}, not {story.AFTER.get(path)!r}")

        decisions = [step.call.decision for step in await self._client.log(TASK) if step.call]
        approved = [story.VERSION for decision in decisions if decision and decision.approved]
        releases = self._stage.directory / app.RELEASES
        published = releases.read_text().split() if releases.exists() else []
        if published != approved:
            problems.append(f"{published} was published, but {approved} was approved")
        return problems


def _narrate(text: str, style: str = "magenta") -> None:
    show(err, [terminal.line(), *block(err, "  » ", text, style, words=True), terminal.line()])
