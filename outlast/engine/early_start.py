"""Which steps may start before the workflow asks for them."""

from outlast.core.protocol import next_step
from outlast.engine.context import StepFunction
from outlast.engine.session import Standing
from outlast.engine.steps.model import call_model
from outlast.engine.steps.tool import run_tool
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.checkpoints.views import result_at


def early_step(parent: Checkpoint, standing: Standing) -> StepFunction | None:
    """The step after `parent`, if it may start early.

    The workflow will ask for it unless a person steps in.
    """
    if parent.candidate:
        return None
    if parent.kind == "tool" and parent.agent != parent.state.agent:
        return None  # After a handoff, another workflow and perhaps another sandbox take over.
    match next_step(result_at(parent)):
        case "call_model" if _may_call_model(parent, standing):
            return call_model
        case "run_tool" if _may_run_command(parent, standing):
            return run_tool
    return None


def _may_call_model(parent: Checkpoint, standing: Standing) -> bool:
    """Two uncommitted replies never follow each other, or a model that says nothing would run far ahead."""
    return standing == "committed" or parent.kind != "model"


def _may_run_command(parent: Checkpoint, standing: Standing) -> bool:
    call = parent.state.pending[0]
    if not call.in_sandbox or call.gated:
        return False
    # The guest keeps only its last result, so that result must be committed before the next command starts.
    follows_a_command = parent.sandbox is not None and parent.sandbox.step == parent.step
    return standing == "committed" or (standing == "confirmed" and not follows_a_command)
