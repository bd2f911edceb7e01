"""Looking after a store: `gc` and `check`."""

from outlast.client.maintenance import CheckReport, GcReport, check, gc

__all__ = ["CheckReport", "GcReport", "check", "gc"]
