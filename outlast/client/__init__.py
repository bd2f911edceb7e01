"""`Client`: what the command line and the web desk are built on."""

from outlast.client.client import Client
from outlast.client.types import (
    LogEntry,
    OpenApproval,
    OpenQuestion,
    Output,
    PendingAction,
    StatusChange,
    TaskSummary,
    Update,
)

__all__ = [
    "Client",
    "LogEntry",
    "OpenApproval",
    "OpenQuestion",
    "Output",
    "PendingAction",
    "StatusChange",
    "TaskSummary",
    "Update",
]
