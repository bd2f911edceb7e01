"""Undoes a step that changed protected paths, whether by its call, a merge or a background job."""

import asyncio
import shlex
from collections.abc import Sequence

from outlast.agents import prompts
from outlast.agents.agent import Agent
from outlast.agents.protection import SET_ASIDE, Protection, start_up_files
from outlast.core.text import warning_line
from outlast.engine.context import StepContext
from outlast.engine.sandboxes.overlays import home_key, homes_at
from outlast.engine.sandboxes.profile import setup_of
from outlast.sandboxes.operations import Shell
from outlast.storage.checkpoints.checkpoint import CallResult, Checkpoint
from outlast.storage.checkpoints.state import Check
from outlast.storage.snapshots import Snapshot


def needs_setup_step(ctx: StepContext) -> bool:
    """Whether `setup` needs a step of its own.

    Its changes are usually stored with the first call, and `protect` or `review` would blame that call.
    """
    if not (ctx.state.pending[0].in_sandbox and (ctx.state.protected or reviewers(ctx))):
        return False
    return setup_of(ctx.sandbox.agent) not in ("", *(ctx.parent.sandbox.set_up if ctx.parent.sandbox else ()))


async def violations(ctx: StepContext, workspace: Snapshot | None) -> list[str]:
    before = ctx.parent.newest_workspace
    if not (ctx.state.protected and workspace and workspace.id != before.id):
        return []
    return await asyncio.to_thread(rules(ctx, ctx.state.protected).violations, before, workspace)


async def undo_violations(ctx: StepContext, result: CallResult) -> CallResult:
    if not (paths := await violations(ctx, result.workspace)):
        return result
    result = undone(result, ctx.parent, prompts.step_undone(paths))
    return result.but(warnings=(*result.warnings, warning(ctx, paths)))


def undone(result: CallResult, before: Checkpoint, notice: str) -> CallResult:
    """The result without its changes to files. Its sandbox is retired, which ends its processes too."""
    sandbox = result.sandbox and result.sandbox.retired(workspace=before.workspace.id)
    return result.but(
        is_error=True,
        workspace=None,
        home=sandbox and homes_at(before).get(sandbox.home_key or "", Snapshot()),
        sandbox=sandbox,
        notices=(*result.notices, notice),
    )


def warning(ctx: StepContext, paths: list[str]) -> str:
    return warning_line(f"Step {ctx.step} was undone, since it changed protected paths: {', '.join(paths)}")


async def command_of(ctx: StepContext, check: Check) -> Shell:
    """The operation that runs a `verify` command.

    If files are protected or reviewed, the agent must not get past the check by other means. So the script
    first removes the caches among those files, and renames the start-up files that the agent wrote in its
    home. Programs that the agent installed come last on `PATH`.
    """
    lists = [*ctx.state.protected, *(agent.review_globs for agent in reviewers(ctx))]
    if not any(lists):
        return Shell(script=check.command, timeout_s=check.timeout_s)
    caches = await asyncio.to_thread(rules(ctx, lists).caches, ctx.parent.workspace)
    lines = [f"{shlex.join(['rm', '-rf', '--', path])} || exit" for path in caches]
    # A home's snapshot has only the agent's changes, and not what the image, `prepare` and `setup` put there.
    home = homes_at(ctx.parent).get(home_key(ctx.sandbox.agent), Snapshot())
    for path in await asyncio.to_thread(lambda: start_up_files(ctx.snapshots.tree(home))):
        file, notice = f"~/{shlex.quote(path)}", shlex.quote(prompts.set_aside(f"~/{path}", SET_ASIDE))
        lines.append(
            f"{{ rm -rf {file}{SET_ASIDE} && mv {file} {file}{SET_ASIDE} && echo {notice}; }} || exit"
        )
    return Shell(script="\n".join([*lines, check.command]), timeout_s=check.timeout_s, machine_first=True)


def reviewers(ctx: StepContext) -> list[Agent]:
    """The agents whose `review` applies: the one at work, and those that worked on the task before it."""
    names = dict.fromkeys((*(ctx.state.reviewers or ()), ctx.state.agent))
    return [agent for agent in map(ctx.app.agent, names) if agent.review]


def rules(ctx: StepContext, lists: Sequence[Sequence[str]]) -> Protection:
    return Protection(ctx.snapshots, lists, lambda: ctx.head.task_store.at(0).workspace)
