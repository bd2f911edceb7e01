"""The step that adds an agent's environment to the task's files, before the agent's first command."""

from contextlib import suppress

from outlast.agents import prompts
from outlast.core.errors import Error
from outlast.core.text import mask, warning_line
from outlast.engine.context import StepContext
from outlast.engine.sandboxes.environments import Prepared, needs_environment
from outlast.engine.transitions import with_warnings
from outlast.storage.checkpoints.checkpoint import Checkpoint


def is_due(ctx: StepContext) -> bool:
    return needs_environment(ctx.parent, ctx.sandbox.agent)


async def prepare(ctx: StepContext) -> Checkpoint:
    return _checkpoint(ctx, await ctx.sandbox.environment.get())


async def prepare_if_built(ctx: StepContext) -> Checkpoint | None:
    """Add the environment at a task's start, if it is built.

    The sandbox can then start during the first reply.
    """
    if ctx.state.next == "model" and is_due(ctx):
        with suppress(Error):  # The step before the first command tries again, and says what is wrong.
            if prepared := await ctx.sandbox.environment.if_built():
                return _checkpoint(ctx, prepared)
    return None


def _checkpoint(ctx: StepContext, prepared: Prepared) -> Checkpoint:
    build, summary = prepared.build, "prepared the environment"
    notices, warnings = list(ctx.state.notices), list(prepared.warnings)
    if build.state == "failed":
        summary, failure = "could not prepare the environment", mask(build.failure, ctx.app.secret_values())
        notices.append(prompts.not_prepared(failure))
        warnings.append(warning_line(f"The environment could not be prepared. {failure}"))
    elif build.left_out:
        notices.append(prompts.prepared_in_part(build.left_out))
        warnings.append(warning_line(f"`prepare` keeps only new, ignored files. Not kept: {build.left_out}"))
    if prepared.already_there:
        notices.append(prompts.already_prepared(prepared.already_there))
    state = with_warnings(ctx.state.but(notices=tuple(notices)), warnings)
    return ctx.checkpoint("sandbox", summary, state, **prepared.after._asdict())
