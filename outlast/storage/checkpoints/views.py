"""A checkpoint as the workflow and as people see it."""

from contextlib import suppress

from pydantic_core import from_json, to_json

from outlast.core.contracts import Question, SandboxStatus, Status, WorkspaceRef
from outlast.core.protocol import NextCall, StepResult
from outlast.core.text import clip, digest, preview
from outlast.storage.checkpoints.checkpoint import Candidate, Checkpoint
from outlast.storage.checkpoints.records import End
from outlast.storage.checkpoints.state import Pending, TaskState

MAX_SIDE_BY_SIDE = 16
MAX_INLINE_RESULT_BYTES = 32_000
MAX_QUESTION_CHARACTERS = 4000


def call_key(state: TaskState, pending: Pending) -> str:
    """Names one call of one task, through every retry and resume."""
    letter = {"verify": "v", "harness": "h"}.get(pending.source, "")
    return f"{state.reply_step}.{letter}{pending.index}"


def review_key(state: TaskState, candidate: Candidate) -> str:
    """The key of a review. The workflow treats a review as a call that comes before the reply's own calls."""
    return f"{state.reply_step}.r{candidate.step}"


def side_by_side(state: TaskState) -> list[Pending]:
    """The next call, and those after it that may run at the same time."""
    batch = list(state.pending[:1])
    for pending in state.pending[1:MAX_SIDE_BY_SIDE]:
        if not (batch[0].parallel and pending.parallel):
            break
        batch.append(pending)
    return batch


def question_id(task: str, call: str) -> str:
    return digest(f"{task}/{call}")[:16]


def input_question(checkpoint: Checkpoint, *, whole: bool = False) -> Question | None:
    """The reply or the answer that `human_input` holds back until a person has seen it."""
    state = checkpoint.state
    if state.next != "input":
        return None
    if state.answer and not state.pending:
        answer = state.answer[0]
        kind, text = "accept", answer if isinstance(answer, str) else to_json(answer).decode()
    else:
        kind, text = "go_on", "\n".join(_whole(checkpoint, call) for call in state.pending) or "Go on?"
    # A task can be stopped twice after one reply, and an answer to the first stop must not end the second.
    key = f"{state.reply_step}.s{state.stopped_at}" if state.stopped_at else str(state.reply_step)
    return Question(
        id=question_id(checkpoint.task, key),
        task=checkpoint.task,
        kind=kind,
        text=text if whole else clip(text, MAX_QUESTION_CHARACTERS),
    )


def _whole(checkpoint: Checkpoint, pending: Pending) -> str:
    """A summary has only the start of one argument, and a person who lets a call run must see all of it."""
    reply = next((message for message in checkpoint.messages if message.role == "assistant"), None)
    if reply is None or pending.source == "verify":
        return pending.summary
    if pending.source == "code":
        return reply.text if pending.index == 0 else ""
    call = reply.calls[pending.index]
    with suppress(ValueError, AttributeError):
        if [f"{call.name}: {value}" for value in from_json(call.arguments).values()] == [pending.summary]:
            return pending.summary
    return f"{call.name}: {call.arguments}"


def result_at(checkpoint: Checkpoint) -> StepResult:
    state, sandbox = checkpoint.state, checkpoint.sandbox
    # A task that an interrupt has stopped must get its next message before it starts attempts, so that every
    # attempt has that message.
    is_stopped = state.next == "input" and not (state.pending or state.answer)
    starts_attempts = state.attempts and not is_stopped
    result = StepResult(
        step=checkpoint.step,
        agent=state.agent,
        next="attempts" if starts_attempts else state.next,
        usage=state.usage,
        handoffs=state.handoffs,
        question=None if starts_attempts else input_question(checkpoint),
        warnings=list(state.warnings),
        failure=state.failure,
    )
    if candidate := checkpoint.candidate:
        result.next, result.question = "tool", None
        summary = preview(f"review: {', '.join(candidate.paths[:5])}")
        result.call = NextCall(key=review_key(state, candidate), summary=summary, gated=True)
    elif state.pending:
        call = state.pending[0]
        result.call = NextCall(
            key=call_key(state, call), summary=call.summary, in_sandbox=call.in_sandbox, gated=call.gated
        )
    if sandbox and sandbox.has_unsaved_state:
        result.unsaved, result.processes_alive = True, sandbox.processes_alive
    if sandbox and sandbox.is_new and sandbox.step == checkpoint.step:
        result.sandbox = SandboxStatus(
            provider=sandbox.provider, name=sandbox.name, started_at=sandbox.started_at
        )
    return result


def status_at(task: str, checkpoint: Checkpoint | None, end: End) -> Status:
    status = Status(id=task, state=end.state, error=end.error, children=list(end.children))
    if checkpoint:
        state = checkpoint.state
        status.agent, status.step = state.agent, checkpoint.step
        status.workspace = WorkspaceRef(task=task, step=checkpoint.step)
        status.usage, status.warnings = state.usage + end.children_usage, [*state.warnings, *end.warnings]
        if state.next == "done" and state.answer:
            status.result = state.answer[0]
    return status


def for_history(status: Status) -> Status:
    """`status`, with no more of its result than Temporal should hold."""
    encoded = status.result.encode() if isinstance(status.result, str) else to_json(status.result)
    if len(encoded) <= MAX_INLINE_RESULT_BYTES:
        return status
    start = encoded[:2000].decode(errors="ignore")
    return status.model_copy(update={"result": f"{start}…", "result_truncated": True})
