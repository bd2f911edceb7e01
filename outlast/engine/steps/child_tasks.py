"""What sub-agents and attempts share: each is a task of its own, on a share of its parent's limits."""

from collections.abc import Sequence
from typing import NamedTuple

from outlast.core.contracts import Child, Limits, Usage
from outlast.core.error_kinds import COLLECTED, LIMIT_REACHED
from outlast.core.errors import OutlastError
from outlast.core.protocol import ChildStart
from outlast.engine.context import StepContext
from outlast.engine.steps import limits
from outlast.models.base import Tokens
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.child_ids import is_unmerged, unmerged_key
from outlast.storage.checkpoints.records import End, Request
from outlast.storage.checkpoints.state import TaskState
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.uses import Use
from outlast.storage.checkpoints.views import status_at
from outlast.storage.stores.base import Store

MIN_RESERVE = 0.1
"""When children reach their limits, the parent gives them more only while it has this share left."""
MIN_REQUEST_TOKENS = 1000
"""A model request with tools has at least about this many tokens."""


class ChildProgress(NamedTuple):
    """How far a child has come."""

    latest: Checkpoint | None
    usage: Usage
    warnings: tuple[str, ...] = ()

    @property
    def is_done(self) -> bool:
        return self.latest is not None and self.latest.state.next == "done"


def add_request(ctx: StepContext, request: Request) -> None:
    """Store a child's request. The child uses its parent's files, so `gc` is told of it first. Blocking."""
    own, child = ctx.head.request, TaskStore(ctx.store, request.task)
    if child.request() is None:
        ctx.head.task_store.uses.add(Use(kind="fork", of=request.task))
        inherited = {name: getattr(own, name) for name in ("context", "labels", "task_queue")}
        depth = own.depth if request.forked_from else own.depth + 1  # An attempt stands in for its parent.
        family = {"parent": ctx.task, "root": own.root or ctx.task, "depth": depth}
        child.add_request(request.but(**inherited, **family))


def progress_of(store: Store, child: str) -> ChildProgress:
    """Read how far a child has come. Its usage includes that of its own children. Blocking."""
    task_store = TaskStore(store, child)
    try:
        latest = task_store.latest()
    except OutlastError as error:
        if error.kind != COLLECTED:
            raise
        latest = None
    if latest is None:
        return ChildProgress(None, Usage())
    status = status_at(child, latest, task_store.end(latest.step) or End(state="running"))
    return ChildProgress(latest, status.usage, tuple(status.warnings))


def with_shares(ctx: StepContext, children: Sequence[Child], kept: int) -> list[ChildStart]:
    """Split what is left of the limits evenly, with `kept` more shares for the parent. Blocking.

    After a resume, the children go on from where they were, and what they have used is no longer left.
    """
    found = [(child, progress_of(ctx.store, child.id)) for child in children]
    left = limits.remaining(ctx.agent, ctx.state, sum((progress.usage for _, progress in found), Usage()))
    shares = sum(not progress.is_done for _, progress in found) + kept
    return [
        ChildStart(child=child) if progress.is_done else _start(ctx, child, progress, left, shares)
        for child, progress in found
    ]


def restart_starved(ctx: StepContext, children: Sequence[Child]) -> list[ChildStart]:
    """Give the children that ran out of their share a part of what the others left over. Blocking."""
    names = {kind: name for name, kind in LIMIT_REACHED.items()}
    if not any(child.error and child.error.kind in names for child in children):
        return []
    found = [(child, progress_of(ctx.store, child.id)) for child in children]
    before = limits.remaining(ctx.agent, ctx.state, Usage())
    left = limits.remaining(ctx.agent, ctx.state, sum((progress.usage for _, progress in found), Usage()))
    starved = [
        (child, progress, progress.latest.state, name)
        for child, progress in found
        if child.error and progress.latest and (name := names.get(child.error.kind))
        if (getattr(left, name) or 0) > MIN_RESERVE * (getattr(before, name) or 0)
        if limits.is_the_tasks(ctx.app.agent(progress.latest.state.agent), progress.latest.state, name)
    ]
    starts = []
    for child, progress, state, name in starved:
        try:
            start = _start(ctx, child, progress, left, len(starved) + 1)
        except OutlastError:
            continue
        # A child that got no higher limit would stop again at once, and be restarted for ever.
        if getattr(start.limits, name) > getattr(state.limits, name):
            starts.append(start)
    return starts


def usage_of_unmerged(store: Store, parent: Checkpoint, children: Sequence[Child]) -> Usage:
    """What the children used that no checkpoint of the parent counts yet. Blocking."""
    cut_off = [child for child in children if is_unmerged(parent, child.id)]
    return sum((progress_of(store, child.id).usage for child in cut_off), Usage())


def abandon(ctx: StepContext) -> tuple[TaskState, dict[str, str]]:
    """Give up the children that are not merged yet, and count what they used. Blocking.

    Also returns their ids, by the key of the call. Attempts start anew, from the conversation as it is now.
    """
    state = ctx.state
    if not (state.pending or state.attempts):
        return state, {}
    forks = [use.of for use in ctx.head.task_store.uses.all().values() if use.kind == "fork"]
    cut_off = {key: child for child in forks if (key := unmerged_key(ctx.parent, child))}
    usage = sum((progress_of(ctx.store, child).usage for child in cut_off.values()), state.usage)
    return state.but(usage=usage, attempt_round=state.attempt_round + bool(state.attempts)), cut_off


def _start(ctx: StepContext, child: Child, progress: ChildProgress, left: Limits, shares: int) -> ChildStart:
    """Give the child one of `shares` equal parts of `left`. Raises if that is too little to be of use."""
    agent = ctx.app.agent(child.agent)
    # A limit is checked between requests, so a share below one request would be overspent by every child.
    state = progress.latest.state if progress.latest else ctx.state if child.kind == "attempt" else None
    tokens = Tokens(input=max(MIN_REQUEST_TOKENS, state.context_tokens if state else 0))
    request = ctx.models.listing(agent.model_config).usage(tokens) + Usage(turns=1)
    share = limits.share_of(ctx.agent, ctx.state, left, shares, least=request)
    allowed = limits.raised(progress.usage, share)
    return ChildStart(
        child=child.model_copy(update={"state": "running", "error": None}),
        limits=allowed if child.kind == "attempt" else limits.lowest(allowed, agent.limits),
    )
