"""What a task shows in Temporal: its details page, its memo and its search attributes."""

import json

from temporalio import workflow
from temporalio.common import SearchAttributeKey

from outlast.core import markdown
from outlast.core.contracts import AGENT_ATTRIBUTE, STATE_ATTRIBUTE, STATUS_MEMO, State, Status
from outlast.core.protocol import Inbox, RunState
from outlast.workflows.loop import awaits_input

MAX_APPROVALS_SHOWN = 8

_AGENT = SearchAttributeKey.for_keyword(AGENT_ATTRIBUTE)
_STATE = SearchAttributeKey.for_keyword(STATE_ATTRIBUTE)


def status_of(progress: RunState, inbox: Inbox) -> Status:
    position = progress.position
    approvals = [approval for approval in progress.asked if approval.id not in inbox.decisions]
    awaiting_input = awaits_input(progress, inbox)
    state: State = "waiting" if approvals or awaiting_input else "running"
    return Status(
        id=progress.task,
        state="paused" if progress.paused and inbox.paused else state,
        agent=position.agent or None,
        step=position.step,
        approvals=approvals,
        awaiting_input=awaiting_input,
        usage=position.usage,
        sandbox=progress.sandbox,
        warnings=position.warnings,
        doing=progress.doing,
    )


class StatusPublisher:
    def __init__(self) -> None:
        self._published: object = None
        self._indexed: object = None

    def publish(self, status: Status, search_attributes: bool) -> None:
        """The memo lets clients read a task without waking it. An ordinary step leaves it alone."""
        show(status)
        facts = (status.state, status.agent, status.approvals, status.awaiting_input, status.sandbox)
        if facts != self._published:
            self._published = facts
            memo = status.model_dump(mode="json", exclude_defaults=True, exclude={"result", "doing"})
            workflow.upsert_memo({STATUS_MEMO: memo})
        if search_attributes and (status.state, status.agent) != self._indexed:
            self._indexed = (status.state, status.agent)
            workflow.upsert_search_attributes(
                [_STATE.value_set(status.state), _AGENT.value_set(status.agent or "")]
            )


def show(status: Status) -> None:
    """Set the workflow's details, which cost no history."""
    parts = [
        f"**{status.state.capitalize()}** at step {status.step}, with {markdown.code(status.agent or '?')}."
    ]
    if status.doing and status.state == "running":
        parts.append(f"Now: {markdown.code(status.doing)}")
    if status.error:
        parts.append(f"{markdown.code(status.error.kind)}: {markdown.code(status.error.message)}")
    parts += [f"Warning: {markdown.code(warning)}" for warning in status.warnings]
    send = f"Send workflow {markdown.code(status.id)} the signal"
    if status.awaiting_input:
        parts += [
            f"It waits for input. {send} `say`; empty text lets it go on:",
            markdown.block('{"text": ""}'),
        ]
    for approval in status.approvals[:MAX_APPROVALS_SHOWN]:
        cut = " (cut short here; `outlast approvals` shows all)" if approval.truncated else ""
        parts += [
            f"**Approval needed** for {markdown.code(approval.tool)}{cut}:",
            markdown.block(_visible_json(approval.arguments)),
            f"{send} `decide`, with `true` or `false`:",
            markdown.block(json.dumps({"approval": approval.id, "approved": True})),
        ]
    if len(status.approvals) > MAX_APPROVALS_SHOWN:
        parts.append(f"The query `status` lists all {len(status.approvals)} approvals.")
    workflow.set_current_details("\n\n".join(parts))


def _visible_json(value: object) -> str:
    """With invisible and reordering characters spelt out, so that an approver reads what will run."""
    return "".join(
        c if c.isprintable() else json.dumps(c)[1:-1] for c in json.dumps(value, ensure_ascii=False)
    )
