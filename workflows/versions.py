"""Keeps this release's workflow code off the histories that it cannot replay."""

from temporalio import workflow

from outlast.core.protocol import PROTOCOL_PATCH


def require_this_protocol() -> None:
    """Fail the workflow task if an older release began the run. A worker then moves the task to a new run."""
    if not workflow.patched(PROTOCOL_PATCH):
        raise RuntimeError("An older release began this run. A worker moves it to a new run in a moment.")
