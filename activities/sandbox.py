"""Starting and releasing the sandbox. A tool step mends a lost one by itself."""

from temporalio import activity

from outlast.activities.base import Activities
from outlast.core.protocol import Step, StepResult
from outlast.engine.runtime import StepContext
from outlast.storage.checkpoints.views import result_at


class SandboxActivities(Activities):
    @activity.defn
    async def start_sandbox(self, step: Step) -> StepResult:
        async def start(ctx: StepContext) -> StepResult:
            sandbox, is_new = await self.runtime.sandboxes.start(ctx.head, ctx.agent)
            has_content = bool(ctx.parent.workspace.files or ctx.agent.sandbox_config.setup)
            update = {"sandbox": sandbox, "needs_restore": is_new and has_content}
            return result_at(ctx.parent).model_copy(update=update)

        return await self.advance(step, start)

    @activity.defn
    async def release_sandbox(self, step: Step) -> StepResult:
        async def release(ctx: StepContext) -> StepResult:
            agent = self.runtime.app.agents.get(ctx.state.agent)
            await self.runtime.sandboxes.remove(ctx.parent, agent, for_good=False)
            self.runtime.checkpoints.forget(step.task)
            return result_at(ctx.parent)

        return await self.advance(step, release)
