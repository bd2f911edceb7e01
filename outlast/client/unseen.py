"""Keeps a second empty message from releasing a reply that nobody here has seen.

An empty message says "go on" and names no question. If it is sent twice and the model is quick, the second
finds the next question open. So a file in `OUTLAST_HOME` notes the question that was last released that way,
until a later one has been shown. It is a file because each `outlast say` is a process of its own.
"""

from contextlib import suppress
from pathlib import Path

from outlast.core.contracts import Question, Say, Status
from outlast.core.errors import OutlastError
from outlast.core.text import digest, preview

NO_QUESTION = "no question"
"""As a message's `reply_to`, it keeps the message from answering any question."""


def note_shown(home: Path, question: Question) -> None:
    with suppress(OSError):
        if (note := _note(home, question)).read_text() != question.id:
            note.unlink()


def addressed(home: Path, say: Say, status: Status) -> Say:
    """The empty message, naming the question that is open now, so that it cannot release a later one."""
    if status.question:
        _release(home, status.question)
        return say.model_copy(update={"reply_to": status.question.id})
    # A task of the first release waits without a question.
    return say if status.awaiting_input else say.model_copy(update={"reply_to": NO_QUESTION})


def _release(home: Path, question: Question) -> None:
    """Raises if an earlier question of the task was released, and this one has not been shown since."""
    note = _note(home, question)
    with suppress(OSError):  # A service may have no home that it can write to.
        if note.exists() and note.read_text() != question.id:
            raise OutlastError(
                "question_unseen",
                f"Task {question.task} has gone on, and now asks: {preview(question.text, 200)}. "
                f"Read that in its status first, or reply to the question {question.id}",
            )
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        note.parent.mkdir(exist_ok=True)
        note.write_text(question.id)


def _note(home: Path, question: Question) -> Path:
    return home / "released" / digest(question.task, 24)
