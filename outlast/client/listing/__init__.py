"""Finding tasks: among those that Temporal lists, and those that only the store still has."""

from outlast.client.listing import inbox, rows
from outlast.client.listing.index import TaskIndex
from outlast.client.listing.rows import Row

__all__ = ["Row", "TaskIndex", "inbox", "rows"]
