"""Looking after a store: `outlast gc` and `outlast check`."""

from outlast.client.maintenance.checking import CheckReport, check
from outlast.client.maintenance.collecting import GcReport, gc

__all__ = ["CheckReport", "GcReport", "check", "gc"]
