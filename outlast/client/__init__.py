"""`Client`: what the command line and the web desk are built on."""

from outlast.client.apply import Applied, ApplyConflict
from outlast.client.client import Client
from outlast.client.log import LogEntry
from outlast.client.spending import Spending
from outlast.client.types import (
    OpenApproval,
    OpenQuestion,
    Output,
    PendingAction,
    StatusChange,
    TaskSummary,
    Update,
)
from outlast.storage.checkpoints.actions import Action, Actor
from outlast.storage.checkpoints.records import Incoming

__all__ = [
    "Action",
    "Actor",
    "Applied",
    "ApplyConflict",
    "Client",
    "Incoming",
    "LogEntry",
    "OpenApproval",
    "OpenQuestion",
    "Output",
    "PendingAction",
    "Spending",
    "StatusChange",
    "TaskSummary",
    "Update",
]
