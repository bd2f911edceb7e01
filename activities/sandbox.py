"""Starting and releasing the sandbox. A tool step mends a lost one by itself."""

from temporalio import activity

from outlast.activities.base import Activities
from outlast.core.protocol import Position, Step
from outlast.engine.runtime import Frame
from outlast.storage.checkpoints.views import position_at


class SandboxActivities(Activities):
    @activity.defn
    async def start_sandbox(self, step: Step) -> Position:
        async def start(frame: Frame) -> Position:
            sandbox, is_new = await self.runtime.sandboxes.start(frame.head, frame.agent)
            has_content = bool(frame.parent.workspace.files or frame.agent.sandbox_config.setup)
            update = {"sandbox": sandbox, "needs_restore": is_new and has_content}
            return position_at(frame.parent).model_copy(update=update)

        return await self.advance(step, start)

    @activity.defn
    async def release_sandbox(self, step: Step) -> Position:
        async def release(frame: Frame) -> Position:
            agent = self.runtime.app.agents.get(frame.state.agent)
            await self.runtime.sandboxes.remove(frame.parent, agent, for_good=False)
            self.runtime.journal.forget(step.task)
            return position_at(frame.parent)

        return await self.advance(step, release)
