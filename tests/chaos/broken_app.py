"""The chaos run's agents, on workers that leave one file out whenever they fill a new sandbox."""

from outlast.storage.snapshots import Snapshots
from tests.chaos.app import coder, flooder, helper, reviewer  # noqa: F401

_changes = Snapshots.changes


def _forgetful(self, snapshot, since=None):
    return (change for change in _changes(self, snapshot, since=since) if since or change.path != "log")


Snapshots.changes = _forgetful
