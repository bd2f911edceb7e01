"""Brings a task's changes into the user's directories, or onto a branch. Blocking.

A directory's *sync point* is the files that it last had in common with the task. An apply is a three-way
merge with the sync point as its base. Start with `applier.py`.
"""

from outlast.client.apply.applier import Applier
from outlast.client.apply.history import ApplyHistory
from outlast.client.apply.results import Applied, ApplyConflict

__all__ = ["Applied", "Applier", "ApplyConflict", "ApplyHistory"]
