"""A sandbox's start, restore, save and release. A tool step replaces a lost sandbox without these."""

from temporalio import activity

from outlast.activities.base import Activities
from outlast.core.protocol import StepInput, StepResult
from outlast.engine.sandboxes.environments import needs_environment
from outlast.engine.sandboxes.overlays import overlays_at
from outlast.engine.steps import save
from outlast.storage.checkpoints.views import result_at


class SandboxActivities(Activities):
    @activity.defn
    async def start_sandbox(self, step: StepInput) -> StepResult:
        with self.only_if_right_for(step):
            session, _ = await self.session_for(step)
            with self.joined(session):
                head = await session.load(step.after)
                agent = self.runtime.app.agent(head.checkpoint.state.sandbox_agent)
                result = result_at(head.checkpoint)
                result.sandbox, is_new = await session.sandbox.start(head, agent, self.effects)
        overlays, config = overlays_at(head.checkpoint, agent, in_new_sandbox=True), agent.sandbox_config
        has_content = head.checkpoint.workspace.files or overlays or config.setup or config.prepare
        # The setup commands may need the environment, so the restore waits for the step that adds it.
        has_content = has_content and not needs_environment(head.checkpoint, agent)
        result.needs_restore, result.worker = is_new and bool(has_content), self.worker
        return result

    @activity.defn
    async def restore_workspace(self, step: StepInput) -> None:
        with self.only_if_right_for(step):
            session, _ = await self.session_for(step)
            with self.joined(session):
                head = await session.load(step.after)
                agent = self.runtime.app.agent(head.checkpoint.state.sandbox_agent)
                await session.sandbox.restore(head, agent, self.effects)

    @activity.defn
    async def save_sandbox(self, step: StepInput) -> StepResult:
        result = await self.advance(step, save.save)
        session = self.runtime.sessions.get(step.task)
        if handle := session and session.sandbox.handle:
            result.release_pauses = self.runtime.sandboxes.providers.get(handle.provider).pauses
        return result

    @activity.defn
    async def release_sandbox(self, step: StepInput) -> None:
        with self.only_if_right_for(step):
            session, _ = await self.session_for(step)
            with self.joined(session):
                await session.drop_work()
                head = await session.load(step.after)
                agent = self.runtime.app.agents.get(head.checkpoint.state.sandbox_agent)
                await session.sandbox.release(head, agent, self.effects)
            await self.runtime.close_session(step.task)
