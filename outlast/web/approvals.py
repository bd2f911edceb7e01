"""Routes for the inbox and its decisions."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from outlast.client import OpenApproval
from outlast.core.contracts import Decided, Decision
from outlast.web.bodies import AlreadyDecided, DecisionOutcome, Question, Verdict
from outlast.web.context import Caller, Outlast, TaskId

router = APIRouter(prefix="/api", tags=["approvals"])


@router.get("/approvals")
async def approvals(
    client: Outlast, task: Annotated[str | None, Query(alias="id", description="Only this task's.")] = None
) -> list[Question]:
    """Open approvals, oldest first, each with the whole of its arguments."""
    if task is None:
        return [Question.of(approval) for approval in await client.approvals()]
    status = await client.status(task)
    return [Question.of(OpenApproval(task=task, **dict(approval))) for approval in status.approvals]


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
async def decide(client: Outlast, task: TaskId, body: Verdict, by: Caller) -> Response:
    """Approve, approve with other arguments, or reject. The first decision stands; repeating it is safe."""
    stands = await client.decide(task, Decision(**dict(body), by=by))
    answer: DecisionOutcome | AlreadyDecided = DecisionOutcome(decision=stands)
    code = 200 if stands else 202
    if stands and not _is_same(stands, body, by):
        answer, code = AlreadyDecided(kind="already_decided", message=_told(stands), decision=stands), 409
    return Response(answer.model_dump_json(), code, media_type="application/json")


def _is_same(stands: Decided, mine: Verdict, by: str) -> bool:
    same_call = not mine.approved or stands.arguments == mine.arguments
    return (stands.approved, stands.by, stands.expired) == (mine.approved, by, False) and same_call


def _told(stands: Decided) -> str:
    if stands.expired:
        return "It had expired, which rejects it"
    edited = " with other arguments" if stands.approved and stands.arguments is not None else ""
    who, why = f" by {stands.by}" if stands.by else "", f": {stands.reason}" if stands.reason else ""
    return f"It was already {'approved' if stands.approved else 'rejected'}{edited}{who}{why}"
