"""Asking the person at the terminal. A question ends when it is answered, here or elsewhere."""

import asyncio
import os
import sys
import termios
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from outlast.cli import views
from outlast.cli.options import who
from outlast.cli.terminal import err, line, note
from outlast.core.contracts import Approval, Decision, Status
from outlast.core.errors import Outage

if TYPE_CHECKING:
    from outlast.client import Client

T = TypeVar("T")
LOOK_EVERY_S = 0.5


async def ask_for_decision(client: "Client", task: str, approval: Approval) -> None:
    def is_open(status: Status) -> bool:
        return any(each.id == approval.id for each in status.approvals)

    if decision := await _while(is_open, client, task, _decision(approval)):
        stands = await client.decide(task, decision)
        if stands and (stands.approved != decision.approved or stands.arguments is not None):
            note(f"     An earlier decision stands: {views.decision(stands)}", "yellow")


async def ask_for_message(client: "Client", task: str, step: int) -> None:
    asking = _read_line("Your message (none lets it go on):")
    text = await _while(lambda status: status.awaiting_input and status.step == step, client, task, asking)
    if text is not None:
        await client.say(task, text, by=who(None))


async def _decision(approval: Approval) -> Decision:
    while True:
        answer = (await _read_line("Approve? [y/n]")).lower()
        if answer in ("y", "yes"):
            return Decision(approval=approval.id, approved=True, by=who(None))
        if answer in ("n", "no"):
            reason = (await _read_line("Why not? The agent will read it:"))[:4000]
            return Decision(approval=approval.id, approved=False, by=who(None), reason=reason or None)


async def _while(
    is_open: Callable[[Status], bool], client: "Client", task: str, question: Coroutine[Any, Any, T]
) -> T | None:
    asking = asyncio.create_task(question)
    try:
        while not (await asyncio.wait([asking], timeout=LOOK_EVERY_S))[0]:
            with suppress(Outage):
                if not is_open(await client.status(task)) and not asking.done():
                    note("settled elsewhere", "dim")
                    return None
        return asking.result()
    finally:
        asking.cancel()


async def _read_line(question: str) -> str:
    """Raises `EOFError` on Ctrl-D. It takes no thread, so it can be cancelled."""
    loop, keyboard, typed = asyncio.get_running_loop(), sys.stdin.fileno(), asyncio.Event()
    # What was typed before this question showed is no answer to it.
    termios.tcflush(keyboard, termios.TCIFLUSH)
    err.print(line((f"     {question} ", "bold yellow")), end="")
    loop.add_reader(keyboard, typed.set)
    try:
        await typed.wait()
    finally:
        loop.remove_reader(keyboard)
    if not (data := os.read(keyboard, 2**16)):
        raise EOFError
    return data.decode(errors="replace").strip()
