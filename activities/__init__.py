"""Thin Temporal adapters over the engine."""

from collections.abc import Callable
from typing import Any

from outlast.activities.lifecycle import LifecycleActivities
from outlast.activities.sandbox import SandboxActivities
from outlast.activities.signals import SignalActivities
from outlast.activities.steps import StepActivities
from outlast.activities.webhook import WebhookActivities
from outlast.core.protocol import Options
from outlast.engine.runtime import Runtime

GROUPS = (
    LifecycleActivities,
    SandboxActivities,
    StepActivities,
    SignalActivities,
    WebhookActivities,
)


def all_activities(runtime: Runtime, worker: str, options: Options) -> list[Callable[..., Any]]:
    """Each public method of a group is an activity."""
    return [
        getattr(group(runtime, worker, options), name)
        for group in GROUPS
        for name in vars(group)
        if not name.startswith("_")
    ]
