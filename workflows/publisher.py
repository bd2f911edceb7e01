"""What a task shows in Temporal: its details page, its memo and its search attributes."""

import json

from temporalio import workflow
from temporalio.common import SearchAttributeKey

from outlast.core import markdown
from outlast.core.contracts import AGENT_ATTRIBUTE, STATE_ATTRIBUTE, STATUS_MEMO, Review, Status

MAX_APPROVALS_SHOWN = 8

_AGENT = SearchAttributeKey.for_keyword(AGENT_ATTRIBUTE)
_STATE = SearchAttributeKey.for_keyword(STATE_ATTRIBUTE)


class StatusPublisher:
    def __init__(self) -> None:
        self._published: object = None
        self._indexed: object = None

    def publish(self, status: Status, search_attributes: bool) -> None:
        """Update the details and the memo, which lets clients read a task without waking its workflow.

        An ordinary step does not change the memo, since each change adds to history.
        """
        show(status)
        waits = (status.approvals, status.awaiting_input, status.question, status.waiting_for)
        facts = (status.state, status.agent, status.sandbox, status.children, *waits)
        if facts != self._published:
            self._published = facts
            memo = status.model_dump(
                mode="json", exclude_defaults=True, exclude={"result", "answer", "doing"}
            )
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
    if status.waiting_for:
        parts.append(f"It waits for {markdown.code(status.waiting_for)}.")
    if question := status.question:
        how = (
            "with the answer"
            if question.kind == "question"
            else "with a message, or empty text to let it go on"
        )
        parts += [
            "**Input needed**:",
            markdown.block("\n".join([question.text, *(f"- {choice}" for choice in question.choices)])),
            f"{send} `say`, {how}:",
            markdown.block(json.dumps({"text": "", "reply_to": question.id})),
        ]
    for approval in status.approvals[:MAX_APPROVALS_SHOWN]:
        cut = " (cut short here; `outlast approvals` shows all)" if approval.truncated else ""
        parts += [
            f"**Approval needed** for {markdown.code(approval.tool)}{cut}:",
            markdown.block(_visible(json.dumps(approval.arguments, ensure_ascii=False))),
            *(_change(approval.review) if approval.review else []),
            *([markdown.code(approval.notice)] if approval.notice else []),
            f"{send} `decide`, with `true` or `false`:",
            markdown.block(json.dumps({"approval": approval.id, "approved": True})),
        ]
    if len(status.approvals) > MAX_APPROVALS_SHOWN:
        parts.append(f"The query `status` lists all {len(status.approvals)} approvals.")
    workflow.set_current_details("\n\n".join(parts))


def _change(review: Review) -> list[str]:
    paths, diff = "\n".join(map(_visible, review.paths)), "\n".join(map(_visible, review.diff.split("\n")))
    return ["To review:", markdown.block(paths), markdown.block(diff)]


def _visible(line: str) -> str:
    """The line with invisible and reordering characters escaped, so that an approver sees what is there."""
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in line)
