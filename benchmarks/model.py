"""The scripted model, as a process. A task's prompt is a `Job`, which says what the model is to do.

The model notes when each request arrives, so one clock times every contender.
"""

import os
import sys
import time
import uuid
from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from operator import add
from pathlib import Path

from pydantic import BaseModel, Field

from outlast.testing import ModelRequest, ScriptedModel, Turn, call, say

EDIT_AND_PRINT = "echo {n} >> notes.txt; printf '%04095d\\n' {n}"
DEPLOY, ANSWER = "<deploy>", "<answer>"
"""In place of a command: a call that needs approval, and a final answer that a follow-up can continue."""


class Job(BaseModel):
    id: str = Field(default_factory=lambda: uuid.uuid4().hex[:12])
    pairs: int
    commands: list[str] = [EDIT_AND_PRINT]
    """Taken in turn. `{n}` is the number of the pair, from 1."""
    think_s: float = 0
    delegates: list["Job"] = []
    """Given to sub-agents in a reply before the pairs."""
    then_deploy: bool = False
    """End with a call that needs approval."""

    @property
    def prompt(self) -> str:
        return self.model_dump_json()


class Arrivals:
    """Reads the model's notes."""

    def __init__(self, notes: Path) -> None:
        self._notes = notes

    def of(self, job: Job) -> list[float]:
        """The monotonic time of each of the job's requests so far."""
        lines = self._notes.read_text().split("\n")[:-1]
        return [float(line.split()[1]) for line in lines if line.startswith(job.id)]

    def gaps(self, job: Job) -> list[float]:
        """The time from each of the job's requests to the next."""
        return [later - earlier for earlier, later in pairwise(self.of(job))]


def reply(job: Job, request: ModelRequest) -> Turn:
    turn = request.turn - bool(job.delegates)
    if turn < 0:
        return reduce(add, (call("delegate", agent="coder", task=part.prompt) for part in job.delegates))
    if turn < job.pairs:
        command = job.commands[turn % len(job.commands)].replace("{n}", str(turn + 1))
        if command in (DEPLOY, ANSWER):
            return call("deploy") if command == DEPLOY else say("Done.")
        if "exec_command" in request.tools:  # The plugin's shell tool, spared its default login shell.
            return call("exec_command", cmd=command, login=False)
        return call("shell", command=command)
    if turn == job.pairs and job.then_deploy:
        return call("deploy")
    return say(request.last_result.strip().rpartition("\n")[2][-200:] or "Done.")


def noting(notes: str) -> Callable[[ModelRequest], Turn]:
    """The script."""
    descriptor = os.open(notes, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def script(request: ModelRequest) -> Turn:
        job = Job.model_validate_json(request.prompt)
        os.write(descriptor, f"{job.id} {time.monotonic()}\n".encode())
        return reply(job, request).after(job.think_s)

    return script


def main(port: int, notes: str) -> None:
    with ScriptedModel(noting(notes), record=False, port=port):
        print("Serving", flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
