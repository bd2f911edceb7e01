"""Deterministic code with no I/O. Start with `loop.py`."""

from temporalio import workflow

# Temporal's sandbox reloads this package for each run. The modules below pass through, and load only once.
with workflow.unsafe.imports_passed_through():
    import outlast.activities.lifecycle
    import outlast.activities.sandbox
    import outlast.activities.signals
    import outlast.activities.steps
    import outlast.activities.webhook
    import outlast.core.contracts
    import outlast.core.error_kinds
    import outlast.core.markdown
    import outlast.core.protocol
    import outlast.core.queues
    import outlast.core.workers  # noqa: F401
