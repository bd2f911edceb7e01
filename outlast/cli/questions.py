"""Asking the person at the terminal. A question ends when it is answered, here or elsewhere."""

import asyncio
import os
import sys
import termios
import tty
from collections.abc import Callable, Coroutine
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from outlast.cli import views
from outlast.cli.options import who
from outlast.cli.terminal import err, keyboard_mode, line, note
from outlast.core.contracts import Approval, Decision, Question, Status
from outlast.core.errors import Outage

if TYPE_CHECKING:
    from outlast.client import Client

T = TypeVar("T")
POLL_S = 0.5
CTRL_D = b"\x04"


async def ask_for_decision(client: "Client", task: str, approval: Approval) -> None:
    def is_open(status: Status) -> bool:
        return any(each.id == approval.id for each in status.approvals)

    if decision := await _while(is_open, client, task, _decision(approval)):
        winner = await client.decide(task, decision)
        if winner and (winner.approved != decision.approved or winner.arguments is not None):
            note(f"     An earlier decision stands: {views.decision(winner)}", "yellow")


async def ask_for_answer(client: "Client", task: str, question: Question) -> None:
    def is_open(status: Status) -> bool:
        return status.question is not None and status.question.id == question.id

    if (text := await _while(is_open, client, task, _answer(question))) is not None:
        await client.say(question.task, text, by=who(None), reply_to=question.id)


async def _decision(approval: Approval) -> Decision:
    # Most tasks need the network once, to install something, so that takes a single key.
    one_key = approval.tool == "request_network"
    while (answer := (await _read("Approve? [y/n]", one_key)).lower()) not in ("y", "yes", "n", "no"):
        pass
    approved = answer.startswith("y")
    reason = "" if approved or one_key else await _read("Why not? The agent will read it:")
    return Decision(approval=approval.id, approved=approved, by=who(None), reason=reason[:4000] or None)


async def _answer(question: Question) -> str:
    if question.kind != "question":
        outcome = "accepts the answer" if question.kind == "accept" else "lets it go on"
        return await _read(f"Your message (none {outcome}):")
    numbered = {str(number): choice for number, choice in enumerate(question.choices, 1)}
    while not (
        text := await _read("Your answer (a number, or your own words):" if numbered else "Your answer:")
    ):
        pass
    return text if text in question.choices else numbered.get(text, text)


async def _while(
    is_open: Callable[[Status], bool], client: "Client", task: str, question: Coroutine[Any, Any, T]
) -> T | None:
    asking = asyncio.create_task(question)
    try:
        while not (await asyncio.wait([asking], timeout=POLL_S))[0]:
            with suppress(Outage):
                if not is_open(await client.status(task)) and not asking.done():
                    note("settled elsewhere", "dim")
                    return None
        return asking.result()
    finally:
        asking.cancel()


async def _read(question: str, one_key: bool = False) -> str:
    """A line, or one key. Raises `EOFError` on Ctrl-D. It takes no thread, so it can be cancelled."""
    loop, keyboard, typed = asyncio.get_running_loop(), sys.stdin.fileno(), asyncio.Event()
    with keyboard_mode(tty.setcbreak) if one_key else nullcontext():
        # What was typed before this question showed is no answer to it.
        termios.tcflush(keyboard, termios.TCIFLUSH)
        err.print(line((f"     {question} ", "bold yellow")), end="")
        loop.add_reader(keyboard, typed.set)
        try:
            await typed.wait()
        finally:
            loop.remove_reader(keyboard)
        data = os.read(keyboard, 2**16)
    if data in (b"", CTRL_D):
        raise EOFError
    text = data.decode(errors="replace").strip()
    if one_key:
        note(text)
    return text
