"""What follows from a run's state, its inbox and its history."""

from temporalio import workflow

from outlast.core.contracts import Approval, Decided, Question, State, Status, WorkspaceRef
from outlast.core.protocol import PROTOCOL_PATCH, Inbox, RunState, Wait


def has_unread(state: RunState, inbox: Inbox) -> bool:
    return inbox.received > state.read


def is_interrupted(state: RunState, inbox: Inbox) -> bool:
    """An interrupt stays in force until its message has been read."""
    return inbox.interrupted > state.read


def is_over(state: RunState, inbox: Inbox) -> bool:
    """A message that comes in during the final answer reopens the task."""
    return state.last.next == "failed" or (state.last.next == "done" and not has_unread(state, inbox))


def has_sandbox(state: RunState) -> bool:
    return state.sandbox is not None and state.sandbox.state == "running"


def history_is_full(max_events: int) -> bool:
    info = workflow.info()
    return info.get_current_history_length() >= max_events or info.is_continue_as_new_suggested()


def require_this_protocol() -> None:
    """Fail the workflow task if an older release began the run. A worker then moves the task to a new run."""
    if not workflow.patched(PROTOCOL_PATCH):
        raise RuntimeError("An older release began this run. A worker moves it to a new run in a moment.")


def all_asked(state: RunState) -> list[Approval]:
    """The approvals whose calls have yet to run, including those of child tasks. Some may be decided."""
    return [*state.asked, *(each for report in state.children.values() for each in report.approvals)]


def decision_on_next_call(state: RunState, inbox: Inbox) -> tuple[Approval | None, Decided | None]:
    key = state.last.call.key if state.last.call else None
    approval = next((approval for approval in state.asked if approval.call == key), None)
    return approval, inbox.decisions.get(approval.id) if approval else None


def open_question(state: RunState) -> Question | None:
    own = state.last.wait.question if state.last.wait else state.last.question
    # Of the children's questions, show the oldest, so that it does not change while a person answers.
    asked = [(report.asked_at, report.question) for report in state.children.values() if report.asked_at]
    return own or min(asked, key=lambda each: each[0], default=(None, None))[1]


def status_of(state: RunState, inbox: Inbox) -> Status:
    last, question = state.last, open_question(state)
    approvals = [approval for approval in all_asked(state) if approval.id not in inbox.decisions]
    awaiting_input = question is not None and inbox.received == inbox.stored
    waiting_for = _waiting_for(state, last.wait) if last.wait else None
    current: State = "waiting" if approvals or awaiting_input or waiting_for else "running"
    return Status(
        id=state.task,
        state="paused" if state.paused and inbox.paused else current,
        agent=last.agent or None,
        step=last.step,
        approvals=approvals,
        awaiting_input=awaiting_input,
        question=question,
        answer=question.text if question and question.kind == "accept" else None,
        waiting_for=waiting_for,
        children=[report.child for report in state.children.values()],
        root=state.root,
        workspace=WorkspaceRef(task=state.task, step=last.step) if last.agent else None,
        labels=state.labels,
        usage=last.usage,
        sandbox=state.sandbox,
        warnings=last.warnings,
        doing=state.doing,
    )


def _waiting_for(state: RunState, wait: Wait) -> str | None:
    until = f"{state.deadline[1]:%Y-%m-%d %H:%M:%S} UTC" if state.deadline else None
    if wait.event:
        return f"the event {wait.event}" + (f", until {until}" if until else "")
    return until
