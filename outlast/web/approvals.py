"""Routes for the inbox and its decisions."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Response

from outlast.client import listing
from outlast.core.contracts import Decided, Decision, Name
from outlast.web.board import label_choices
from outlast.web.bodies import (
    AlreadyDecided,
    Answer,
    ApprovalBody,
    ApprovalFate,
    DecisionBody,
    DecisionOutcome,
    Inbox,
    QuestionBody,
)
from outlast.web.context import MAX_AGE_S, Caller, Labels, Outlast, TaskId

MAX_ITEMS = 10_000

router = APIRouter(prefix="/api", tags=["approvals"])


OfTask = Annotated[str | None, Query(alias="id", description="Only this task's, and its sub-agents'.")]


@router.get("/approvals")
async def approvals(client: Outlast, labels: Labels, task: OfTask = None) -> list[ApprovalBody]:
    """Open approvals, oldest first, each with the whole of its arguments."""
    if task is None:
        return [ApprovalBody.of(approval) for approval in await client.approvals(labels=labels)]
    return (await inbox(client, labels, task, MAX_ITEMS)).approvals


@router.get("/inbox")
async def inbox(
    client: Outlast,
    labels: Labels,
    task: OfTask = None,
    limit: Annotated[int, Query(ge=1, le=MAX_ITEMS)] = 100,
) -> Inbox:
    """All that waits for a person, with the oldest `limit` of each kind."""
    if task is None:
        rows = await client.index.open(max_age_s=MAX_AGE_S)
    else:
        rows = [listing.rows.from_status(await client.status(task))]
    approvals, questions = listing.inbox.approvals(rows, labels), listing.inbox.questions(rows, labels)
    whole = await asyncio.to_thread(listing.inbox.with_arguments, client.store, approvals[:limit])
    return Inbox(
        approvals=[ApprovalBody.of(approval) for approval in whole],
        questions=[QuestionBody.of(question) for question in questions[:limit]],
        total=len(approvals) + len(questions),
        labels=label_choices(row.summary for row in rows if row.summary.approvals or row.summary.question),
    )


@router.post("/task/answer", status_code=204)
async def answer(client: Outlast, task: TaskId, body: Answer, by: Caller) -> None:
    """`say`, but only to a question that is open. A token that may decide may do this too."""
    await client.say(task, body.text, by=by, id=body.id, reply_to=body.question)


@router.get("/task/decision")
async def decision(
    client: Outlast,
    task: TaskId,
    approval: Name,
    sent: Annotated[Name, Query(description="The `id` of a decision that was answered with 202.")] = "",
) -> ApprovalFate:
    """What became of an approval: who decided it, and how."""
    verdict = await client.verdict(task, approval, sent)
    return ApprovalFate(decision=verdict.decided, refusal=verdict.refusal)


@router.post(
    "/task/decide",
    response_model=DecisionOutcome,
    responses={
        202: {
            "model": DecisionOutcome,
            "description": "No worker answered. The decision is safe in Temporal.",
        },
        409: {"model": AlreadyDecided, "description": "Another decision came first."},
    },
)
async def decide(client: Outlast, task: TaskId, body: DecisionBody, by: Caller) -> Response:
    """Approve, approve with other arguments, or reject. The first decision wins; repeating it is safe."""
    winner = await client.decide(task, Decision(**dict(body)), by=by)
    answer: DecisionOutcome | AlreadyDecided = DecisionOutcome(decision=winner)
    code = 200 if winner else 202
    if winner and not _is_same(winner, body, by.name):
        answer, code = AlreadyDecided(kind="already_decided", message=_told(winner), decision=winner), 409
    return Response(answer.model_dump_json(), code, media_type="application/json")


def _is_same(winner: Decided, mine: DecisionBody, by: str) -> bool:
    same_call = not mine.approved or winner.arguments == mine.arguments
    return (winner.approved, winner.by, winner.expired) == (mine.approved, by, False) and same_call


def _told(winner: Decided) -> str:
    if winner.expired:
        return "It had expired, which rejects it"
    edited = " with other arguments" if winner.approved and winner.arguments is not None else ""
    who, why = f" by {winner.by}" if winner.by else "", f": {winner.reason}" if winner.reason else ""
    return f"It was already {'approved' if winner.approved else 'rejected'}{edited}{who}{why}"
