"""Routes for the inbox and its decisions."""

import asyncio
import json
import secrets
from typing import Annotated

from fastapi import APIRouter, Query, Response

from outlast.client import listing
from outlast.core.contracts import Decided, Decision, Name
from outlast.core.errors import OutlastError
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.web.answers import first_answer
from outlast.web.board import label_choices
from outlast.web.bodies import (
    AlreadyDecided,
    Answer,
    ApprovalBody,
    ApprovalFate,
    DecisionBody,
    DecisionOutcome,
    GivenAnswer,
    InboxBody,
    QuestionBody,
    edit_json,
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
) -> InboxBody:
    """All that waits for a person, with the oldest `limit` of each kind."""
    if task is None:
        rows = await client.index.open(max_age_s=MAX_AGE_S)
    else:
        rows = [listing.rows.from_status(await client.status(task))]
    approvals, questions = listing.inbox.approvals(rows, labels), listing.inbox.questions(rows, labels)
    whole = await asyncio.to_thread(listing.inbox.with_arguments, client.store, approvals[:limit])
    asked = await asyncio.to_thread(listing.inbox.with_texts, client.store, questions[:limit])
    return InboxBody(
        approvals=[ApprovalBody.of(approval) for approval in whole],
        questions=await asyncio.to_thread(lambda: [*map(QuestionBody.of, asked)]),
        total=len(approvals) + len(questions),
        labels=label_choices(row.summary for row in rows if row.summary.approvals or row.summary.question),
    )


@router.post("/task/answer", status_code=204)
async def answer(client: Outlast, task: TaskId, body: Answer, by: Caller) -> None:
    """`say`, but only to a question that is open. A token that may decide may do this too.

    The first answer counts, and any other gets 409.
    """
    message_id = body.id or secrets.token_hex(8)
    first = await given_answer(client, task, body.question)
    if first and first.id != message_id:
        raise OutlastError("question_closed", f"{first.by or 'Someone'} has answered already")
    await client.say(task, body.text, by=by, id=message_id, reply_to=body.question)
    if (first := await given_answer(client, task, body.question)) and first.id != message_id:
        message = f"{first.by or 'Someone'} answered a moment before. The agent reads yours as a message"
        raise OutlastError("answered_second", message)


@router.get("/task/given-answer")
async def given_answer(client: Outlast, task: TaskId, question: Name) -> GivenAnswer | None:
    """The answer that counts, if the question has one."""
    asked = (await client.status(task)).question
    is_open = bool(asked and asked.id == question)
    task_store = TaskStore(client.store, asked.task if asked and is_open else task)
    found = await asyncio.to_thread(first_answer, task_store, question, is_open=is_open)
    return GivenAnswer(id=found.id, by=found.by, text=found.text) if found else None


@router.get("/task/decision")
async def decision(
    client: Outlast,
    task: TaskId,
    approval: Name,
    sent: Annotated[Name, Query(description="The `id` of a decision that was answered with 202.")] = "",
) -> ApprovalFate:
    """What became of an approval: who decided it, and how."""
    verdict = await client.verdict(task, approval, sent)
    return ApprovalFate(
        decision=verdict.decided, edit_json=edit_json(verdict.decided), refusal=verdict.refusal
    )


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
    # As JSON, since Python takes `1` and `true` for equal.
    theirs, ours = (json.dumps(each.arguments, sort_keys=True) for each in (winner, mine))
    same_words = (winner.approved, winner.by, winner.reason or "") == (mine.approved, by, mine.reason or "")
    return same_words and not winner.expired and (theirs == ours or not mine.approved)


def _told(winner: Decided) -> str:
    if winner.expired:
        return "It had expired, which rejects it"
    edited = " with other arguments" if winner.approved and winner.arguments is not None else ""
    who, why = f" by {winner.by}" if winner.by else "", f": {winner.reason}" if winner.reason else ""
    return f"It was already {'approved' if winner.approved else 'rejected'}{edited}{who}{why}"
