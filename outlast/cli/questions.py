"""Asking the person at the terminal. A question ends when it is answered, here or elsewhere."""

import asyncio
import os
import sys
import termios
import tty
from collections.abc import Callable, Coroutine
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from pydantic import TypeAdapter, ValidationError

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
MAX_REASON = 4000
ALWAYS = "Always allowed for this directory."


class Choice(NamedTuple):
    approved: bool
    reason: str = ""
    always: bool = False


class Person(Protocol):
    """Each method returns None if the person has dealt with the matter in another way."""

    async def decide(self, approval: Approval, offer_always: bool) -> Choice | None: ...

    async def answer(self, question: Question) -> str | None: ...


class Asker:
    """Gets a task's decisions and answers from a person, and sends them."""

    def __init__(self, client: "Client", task: str, person: Person, directory: Path | None) -> None:
        """Only with a `directory` can hosts be allowed always."""
        from outlast.agents.allowed_hosts import AllowedHosts

        self._client, self._task, self._person, self._directory = client, task, person, directory
        self._allowed = AllowedHosts(client.settings.home)

    async def approve_if_allowed(self, approval: Approval) -> bool:
        hosts = requested_hosts(approval)
        if not (self._directory and hosts and set(hosts) <= set(self._allowed.of(self._directory))):
            return False
        await self._send(approval, Choice(True, ALWAYS))
        return True

    async def ask_for_decision(self, approval: Approval) -> None:
        def is_open(status: Status) -> bool:
            return any(each.id == approval.id for each in status.approvals)

        hosts = requested_hosts(approval)
        choice = await self._while(is_open, self._person.decide(approval, bool(self._directory and hosts)))
        if choice and choice.always and self._directory:
            self._allowed.allow(self._directory, hosts)
            note(f"     Allowed for {self._directory}. `outlast hosts` lists and withdraws it.", "dim")
        if choice:
            await self._send(approval, choice)

    async def ask_for_answer(self, question: Question) -> None:
        def is_open(status: Status) -> bool:
            return status.question is not None and status.question.id == question.id

        if (text := await self._while(is_open, self._person.answer(question))) is not None:
            await self._client.say(question.task, text, by=who(None), reply_to=question.id)

    async def _send(self, approval: Approval, choice: Choice) -> None:
        reason = choice.reason[:MAX_REASON] or None
        decision = Decision(approval=approval.id, approved=choice.approved, by=who(None), reason=reason)
        winner = await self._client.decide(self._task, decision)
        if winner and (winner.approved != decision.approved or winner.arguments is not None):
            note(f"     An earlier decision stands: {views.decision(winner)}", "yellow")

    async def _while(self, is_open: Callable[[Status], bool], question: Coroutine[Any, Any, T]) -> T | None:
        asking = asyncio.create_task(question)
        try:
            while not (await asyncio.wait([asking], timeout=POLL_S))[0]:
                with suppress(Outage):
                    if not is_open(await self._client.status(self._task)) and not asking.done():
                        note("     settled elsewhere", "dim")
                        return None
            return asking.result()
        finally:
            asking.cancel()


def requested_hosts(approval: Approval) -> list[str]:
    """The normalised hosts of a `request_network` call. Any other approval has none."""
    from outlast.agents.tools.network import Hosts

    if approval.tool == "request_network" and not (approval.truncated or approval.review):
        with suppress(ValidationError):
            return list(TypeAdapter(Hosts).validate_python(approval.arguments.get("hosts")))
    return []


class AtPrompt:
    """The person who runs `run` or `watch`. Both methods raise `EOFError` on Ctrl-D."""

    async def decide(self, approval: Approval, offer_always: bool) -> Choice:
        # Most tasks need the network once, to install something, so that takes a single key.
        one_key = approval.tool == "request_network"
        question = "Approve? [y/n]" + (", or always for this directory? [a]" if offer_always else "")
        answers = ("y", "yes", "n", "no", *(["a"] if offer_always else []))
        while (answer := (await _read(question, one_key)).lower()) not in answers:
            pass
        if answer.startswith("n"):
            return Choice(False, "" if one_key else await _read("Why not? The agent will read it:"))
        return Choice(True, always=answer == "a")

    async def answer(self, question: Question) -> str:
        if question.kind != "question":
            outcome = "accepts the answer" if question.kind == "accept" else "lets it go on"
            return await _read(f"Your message (none {outcome}):")
        how = " (a number, or your own words)" if question.choices else ""
        while not (text := await _read(f"Your answer{how}:")):
            pass
        return chosen(question, text)


def chosen(question: Question, text: str) -> str:
    """The answer that the text means. A number picks that choice, unless it is the text of a choice."""
    numbered = {str(number): choice for number, choice in enumerate(question.choices, 1)}
    return text if text in question.choices else numbered.get(text, text)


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
