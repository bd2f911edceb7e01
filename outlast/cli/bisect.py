"""`outlast bisect`: finds the step that broke a command, by trying it in throwaway sandboxes."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from os import terminal_size
from typing import Annotated

import typer
from typer import Argument, Option

from outlast.cli import options, terminal
from outlast.cli.conversation import OUTPUT_MARGIN, uncoloured
from outlast.cli.running import Exit
from outlast.cli.shell import AppOfSandbox, StepSandboxes, argv
from outlast.cli.stack import new_client, warnings_only
from outlast.core.errors import OutlastError

KEPT_BYTES = 4000
SHOWN_LINES = 15


async def bisect(
    task: options.Task,
    command: Annotated[list[str], Argument(metavar="-- COMMAND", help="It runs in /workspace.")],
    first: Annotated[int, Option("--from", metavar="STEP", min=0, help="A step at which it passes.")] = 0,
    last: Annotated[int | None, Option("--to", metavar="STEP", min=0, help="One at which it fails.")] = None,
    app: AppOfSandbox = None,
    as_json: options.Json = False,
) -> None:
    """Find the step after which a command began to fail. The task is not changed.

    Exits with 1 if the command passes at the last step, or at none.
    """
    from outlast.client import stored

    sandboxes = StepSandboxes(new_client(), task, app)
    last = stored.checkpoint_at(sandboxes.task_store, last).step
    if first > last:
        raise OutlastError("bad_input", f"--from {first} is after the last step to try, {last}")
    steps = [*_steps_with_new_files(sandboxes, first, last)]
    outputs: dict[int, str] = {}

    async def passes(step: int) -> bool:
        code, outputs[step] = await _run(sandboxes, step, argv(command))
        terminal.note(f"Step {step}: " + (f"fails with exit code {code}" if code else "passes"), "dim")
        return code == 0

    with warnings_only():
        step = await find_break(steps, passes)
    if as_json:
        terminal.result_json({"step": step})
    if step is None:
        terminal.complain(f"The command passes at step {last}, so no step has broken it.")
        raise typer.Exit(Exit.FAILED)
    tail = "\n".join(uncoloured(outputs[step]).rstrip().split("\n")[-SHOWN_LINES:])
    terminal.show(terminal.err, terminal.block(terminal.err, OUTPUT_MARGIN, tail) if tail else ())
    if step == first:
        terminal.complain(f"The command fails at every step from {first} on, so no step has broken it.")
        raise typer.Exit(Exit.FAILED)
    if not as_json:
        terminal.result(f"Step {step} broke it: {sandboxes.task_store.at(step).summary}")
    review = terminal.command("diff", task, options=["--step", str(step)])
    rewind = terminal.command("fork", task, options=["--step", str(step - 1), "--say", "TEXT"])
    terminal.note(f"Review it: {review}    Go back: {rewind}")


async def find_break(steps: Sequence[int], passes: Callable[[int], Awaitable[bool]]) -> int | None:
    """A step that fails where the one before it passes. None if the last passes, and the first if none does.

    The first step may fail too, since a task often begins with a failing test, or without its dependencies.
    """
    if await passes(steps[-1]):
        return None
    failing = {len(steps) - 1}
    for good in _spread_out(len(steps) - 1):
        if await passes(steps[good]):
            break
        failing.add(good)
    else:
        return steps[0]
    bad = min(index for index in failing if index > good)
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if await passes(steps[middle]) else (good, middle)
    return steps[bad]


def _spread_out(count: int) -> Iterator[int]:
    """Each number below `count`: 0, and then always the middle of the widest gap."""
    yield from range(min(count, 1))
    gaps = deque([(0, count)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            yield (middle := (low + high) // 2)
            gaps += [(middle, high), (low, middle)]


def _steps_with_new_files(sandboxes: StepSandboxes, first: int, last: int) -> Iterator[int]:
    before = None
    for checkpoint in sandboxes.task_store.between(first, last):
        if (files := (checkpoint.workspace.id, checkpoint.home.id)) != before:
            yield checkpoint.step
        before = files


async def _run(sandboxes: StepSandboxes, step: int, command: list[str]) -> tuple[int, str]:
    """The command's exit code, and the end of its output."""
    output = bytearray()

    def keep(data: bytes) -> None:
        output[:] = (output + data)[-KEPT_BYTES:]

    async with sandboxes.open(step) as remote:
        await remote.start(command, None, terminal_size((0, 0)))
        await remote.end_input()
        code = await remote.wait(keep, keep)
    return code, output.decode(errors="replace")
