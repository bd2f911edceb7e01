"""Thin Temporal adapters over the library."""

from collections.abc import Callable
from typing import Any

from outlast.activities.lifecycle import LifecycleActivities
from outlast.activities.model import ModelActivities
from outlast.activities.sandbox import SandboxActivities
from outlast.activities.snapshot import SnapshotActivities
from outlast.activities.tools import ToolActivities
from outlast.activities.webhook import WebhookActivities
from outlast.core.protocol import Options
from outlast.engine.runtime import Runtime


def all_activities(runtime: Runtime, worker: str, options: Options) -> list[Callable[..., Any]]:
    lifecycle = LifecycleActivities(runtime, worker, options)
    sandbox = SandboxActivities(runtime, worker)
    model = ModelActivities(runtime, worker)
    tools = ToolActivities(runtime, worker)
    return [
        *(lifecycle.begin_task, lifecycle.keep_messages, lifecycle.hear_messages, lifecycle.end_task),
        *(sandbox.start_sandbox, sandbox.release_sandbox),
        SnapshotActivities(runtime, worker).restore_workspace,
        *(model.call_model, model.compact),
        *(tools.run_tool, tools.vet_edit),
        WebhookActivities(runtime, worker).send_webhook,
    ]
