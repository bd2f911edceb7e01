"""Brings a task's changes into the user's directories, or onto a branch. Blocking."""

from outlast.client.apply.applier import Applier
from outlast.client.apply.history import ApplyHistory
from outlast.client.apply.results import Applied, ApplyConflict

__all__ = ["Applied", "Applier", "ApplyConflict", "ApplyHistory"]
