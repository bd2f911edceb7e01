"""Which of the answers to a question counts. Blocking."""

from outlast.storage.checkpoints.message_log import MessageLog
from outlast.storage.checkpoints.records import StoredMessage
from outlast.storage.checkpoints.task_store import TaskStore


def first_answer(task_store: TaskStore, question: str, *, is_open: bool) -> StoredMessage | None:
    """The first answer to the question.

    After an interrupt, a task may ask again under the same id. Earlier answers then do not count.
    """
    answer, is_asked_again = None, False
    for _, message in MessageLog(task_store).after(0):
        if message.interrupts:
            is_asked_again = True
        elif message.reply_to == question and (answer is None or is_asked_again):
            answer, is_asked_again = message, False
    return None if is_open and is_asked_again else answer
