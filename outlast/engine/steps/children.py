"""What sub-agents and attempts share: each is a task of its own, on a share of its parent's limits."""

from collections.abc import Sequence

from outlast.core.contracts import Child, Limits, Status, Usage
from outlast.core.error_kinds import COLLECTED, LIMIT_REACHED
from outlast.core.errors import OutlastError
from outlast.core.protocol import ChildStart
from outlast.engine.context import StepContext
from outlast.engine.steps import limits
from outlast.storage.checkpoints.children import is_unmerged
from outlast.storage.checkpoints.records import Checkpoint, End, Request
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.uses import Use
from outlast.storage.checkpoints.views import status_at
from outlast.storage.stores.base import Store

MIN_RESERVE = 0.1
"""The share of what a parent had left that it keeps for itself when its children run out."""


def add_request(ctx: StepContext, request: Request) -> None:
    """Blocking. The child points into its parent's files, so `gc` must know of it first."""
    own, child = ctx.head.request, TaskStore(ctx.runtime.store, request.task)
    if child.request() is None:
        ctx.head.task_store.uses.add(Use(kind="fork", of=request.task))
        inherited = {name: getattr(own, name) for name in ("context", "labels", "task_queue")}
        family = {"parent": ctx.task, "root": own.root or ctx.task, "depth": own.depth + 1}
        child.add_request(request.but(**inherited, **family))


def share_of(left: Limits, shares: int) -> Limits:
    """Raises if there is too little left for each share to be of any use."""
    share = {
        name: amount // shares if name in ("turns", "tokens") else amount / shares
        for name, amount in left
        if amount is not None
    }
    if name := next((name for name, amount in share.items() if not amount), None):
        way_on = f"`outlast resume ID --max-{name} N` goes on with a higher one"
        raise OutlastError(
            LIMIT_REACHED[name], f"Too little is left of the task's limit on {name} to share; {way_on}"
        )
    return Limits(**share)


def ended_status(store: Store, child: Child) -> tuple[Status, Checkpoint | None]:
    """Blocking. A child that was terminated has no record of its end, so its parent's word stands."""
    task_store = TaskStore(store, child.id)
    try:
        latest = task_store.latest()
    except OutlastError as error:
        if error.kind != COLLECTED:
            raise
        latest = None
    recorded = task_store.end(latest.step if latest else None) or End(state=child.state)
    return status_at(child.id, latest, recorded.but(state=child.state, error=child.error)), latest


def restart_starved(ctx: StepContext, children: Sequence[Child]) -> list[ChildStart]:
    """Blocking. Children that ran out of their share go on with a share of what the others left over."""
    kinds = {kind: name for name, kind in LIMIT_REACHED.items()}
    if not any(child.error and child.error.kind in kinds for child in children):
        return []
    ended = [(child, *ended_status(ctx.runtime.store, child)) for child in children]
    before = limits.remaining(ctx.agent, ctx.state, Usage())
    left = limits.remaining(ctx.agent, ctx.state, sum((status.usage for _, status, _ in ended), Usage()))
    starved = []
    for child, status, latest in ended:
        if not (child.error and latest and (name := kinds.get(child.error.kind))):
            continue
        agents_own = getattr(ctx.runtime.app.agent(child.agent).limits, name)
        ran_out_of_share = agents_own is None or getattr(status.usage, name) < agents_own
        if ran_out_of_share and (getattr(left, name) or 0) > MIN_RESERVE * (getattr(before, name) or 0):
            starved.append((child, status.usage))
    try:
        share = share_of(left, len(starved) + 1)
    except OutlastError:
        return []
    return [
        ChildStart(
            child=child.model_copy(update={"state": "running", "error": None}),
            limits=limits.lowest(limits.raised(used, share), ctx.runtime.app.agent(child.agent).limits),
        )
        for child, used in starved
    ]


def usage_of_unmerged(store: Store, parent: Checkpoint, children: Sequence[Child]) -> Usage:
    """Blocking. What the children used that no checkpoint of the parent counts yet."""
    cut_off = [child for child in children if is_unmerged(parent, child.id)]
    return sum((ended_status(store, child)[0].usage for child in cut_off), Usage())
