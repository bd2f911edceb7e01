"""Reviews: the files of a step that changed paths under `review` wait until a person has approved them.

The step is committed at once, so it never runs again, but its files are only the checkpoint's `candidate`.
Whoever reads, forks or applies the task gets the files from before. The step that takes the decision then
makes the candidate the workspace, or drops it.
"""

import asyncio
import logging

from outlast.agents import prompts
from outlast.agents.agent import Agent
from outlast.core.contracts import Review
from outlast.core.errors import Outage
from outlast.core.text import clip, mask, preview
from outlast.engine import reviews
from outlast.engine.context import StepContext
from outlast.engine.outcomes import NeedsApproval
from outlast.engine.steps import approvals, protect
from outlast.storage.checkpoints.checkpoint import CallResult, Candidate
from outlast.storage.checkpoints.task_store import TaskStore
from outlast.storage.checkpoints.views import call_key, review_key
from outlast.storage.snapshots import Snapshot

logger = logging.getLogger(__name__)

MAX_INLINE_PATHS = 10
MAX_INLINE_DIFF = 1000
"""An approval is written to workflow history, so its diff is short. `Client` and webhooks give all of it."""


async def candidate_of_call(ctx: StepContext, result: CallResult) -> Candidate | None:
    """The call's changed files, as a candidate for review. None if they need no review."""
    if not (result.workspace and (paths := await _paths_to_review(ctx, result.workspace))):
        return None
    # Every call that may write outside is marked first. A sub-agent's marks are in its own task.
    task_store = TaskStore(ctx.store, result.child) if result.child else ctx.head.task_store
    key = None if result.child else call_key(ctx.state, ctx.state.pending[0])
    return Candidate(
        step=ctx.step,
        since=ctx.parent.step,
        workspace=result.workspace,
        paths=paths,
        result=result.but(workspace=None, home=None, sandbox=None),
        wrote_outside=await asyncio.to_thread(task_store.has_mark, key),
    )


async def candidate_of_jobs(ctx: StepContext, workspace: Snapshot) -> Candidate | None:
    """The candidate for what background jobs have changed. If a review is open, their changes join it."""
    paths, earlier = await _paths_to_review(ctx, workspace), ctx.parent.candidate
    if not paths:
        return earlier and earlier.but(workspace=workspace)
    # The step is part of the approval's key, so a decision on the earlier bytes cannot cover these.
    earlier = earlier or Candidate(step=ctx.step, since=ctx.parent.step, workspace=workspace, paths=())
    return earlier.but(
        step=ctx.step,
        workspace=workspace,
        paths=tuple(sorted({*earlier.paths, *paths})),
        wrote_outside=earlier.wrote_outside or ctx.sandbox.agent.may_use_network,
    )


async def ask(ctx: StepContext, candidate: Candidate) -> NeedsApproval:
    whole = await asyncio.to_thread(reviews.review_at, ctx.snapshots, ctx.head.task_store, candidate.step)
    shown = _for_history(ctx, whole)
    by = ctx.state.pending[0].summary if candidate.result else "background jobs"
    approval = approvals.new(ctx, review_key(ctx.state, candidate), "review", {"changed_by": by})
    approval.review, approval.truncated = shown, shown != whole
    if candidate.wrote_outside:
        approval.notice = "This step may already have written outside the workspace. No decision undoes that."
    return NeedsApproval([approval])


async def decided(ctx: StepContext, candidate: Candidate) -> CallResult:
    """The candidate's result, with its files if it is approved. With no decision, it is dropped."""
    result, decision = candidate.result or CallResult(text=""), ctx.decision
    if (sandbox := ctx.parent.sandbox) and sandbox.step > candidate.since:
        # The sandbox holds the candidate's files, which become this step's or are thrown away with it.
        result = result.but(sandbox=sandbox.but(step=ctx.step, is_new=False))
    if decision and decision.approved:
        return result.but(workspace=candidate.workspace)
    before = await asyncio.to_thread(ctx.head.task_store.at, candidate.since)
    notice = prompts.change_rejected(candidate.paths, decision, by_jobs=not candidate.result)
    return protect.undone(result, before, notice)


async def _paths_to_review(ctx: StepContext, after: Snapshot) -> tuple[str, ...]:
    before, paths = ctx.parent.newest_workspace, set[str]()
    for agent in protect.reviewers(ctx) if after.id != before.id else ():
        if callable(agent.review):
            paths.update(await _ask_predicate(ctx, agent, before, after))
        else:
            rules = protect.rules(ctx, [agent.review_globs])
            paths.update(await asyncio.to_thread(rules.violations, before, after))
    return tuple(sorted(map(reviews.printable, paths)))


async def _ask_predicate(ctx: StepContext, agent: Agent, before: Snapshot, after: Snapshot) -> list[str]:
    """The changed paths, if the agent's `review` predicate wants a review of them or raises an error."""
    assert callable(agent.review)
    change = await asyncio.to_thread(reviews.proposed_change, ctx.snapshots, before, after)
    paths = change.paths
    try:
        given = {"change": change, "ctx": ctx.tool_context()}
        return paths if paths and await ctx.effects.call_hook(agent.review, {}, **given) else []
    except Outage:
        raise
    except Exception as error:
        logger.warning("The `review` predicate of agent %s failed: %s", agent.name, type(error).__name__)
        return paths


def _for_history(ctx: StepContext, review: Review) -> Review:
    diff = clip(mask(review.diff, ctx.app.secret_values()), MAX_INLINE_DIFF)
    paths = [preview(path, 100) for path in review.paths[:MAX_INLINE_PATHS]]
    return review.model_copy(update={"paths": paths, "diff": diff})
