"""A checkpoint as the workflow and as people see it."""

from pydantic_core import to_json

from outlast.core.contracts import SandboxStatus, Status
from outlast.core.protocol import NextCall, StepResult
from outlast.storage.checkpoints.records import Checkpoint, End, Pending, TaskState

MAX_SIDE_BY_SIDE = 16
MAX_INLINE_RESULT_BYTES = 32_000


def call_key(state: TaskState, pending: Pending) -> str:
    """Names one call of one task, through every retry and resume."""
    return f"{state.reply_step}.{'v' if pending.source == 'verify' else ''}{pending.index}"


def result_at(checkpoint: Checkpoint) -> StepResult:
    state = checkpoint.state
    batch = list(state.pending[:1])
    for pending in state.pending[1:MAX_SIDE_BY_SIDE]:
        if not (batch[0].parallel and pending.parallel):
            break
        batch.append(pending)
    sandbox = checkpoint.sandbox
    is_new = sandbox is not None and sandbox.is_new and sandbox.step == checkpoint.step
    return StepResult(
        step=checkpoint.step,
        agent=state.agent,
        next=state.next,
        usage=state.usage,
        calls=[
            NextCall(
                key=call_key(state, call), summary=call.summary, in_sandbox=call.in_sandbox, gated=call.gated
            )
            for call in batch
        ],
        handoffs=state.handoffs,
        heard=state.messages_read,
        warnings=list(state.warnings),
        failure=state.failure,
        sandbox=SandboxStatus.model_validate(sandbox, from_attributes=True) if is_new else None,
    )


def status_at(task: str, checkpoint: Checkpoint | None, end: End) -> Status:
    status = Status(id=task, state=end.state, error=end.error)
    if checkpoint:
        state = checkpoint.state
        status.agent, status.step = state.agent, checkpoint.step
        status.usage, status.warnings = state.usage, [*state.warnings, *end.warnings]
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
