"""The stopped embedded server's list of workflows, read from its database.

Nothing changes while the server is down, and starting and stopping it takes two seconds.
"""

import sqlite3
from contextlib import closing
from datetime import datetime
from pathlib import Path

from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.client import WorkflowExecution
from temporalio.converter import DataConverter

from outlast.temporal import embedded

NAMESPACE = "default"
_QUERY = """
    SELECT workflow_id, run_id, status, task_queue, start_time, close_time, memo
    FROM executions_visibility WHERE workflow_type_name = ? ORDER BY start_time DESC
"""


def saved_executions(
    home: Path, workflow_type: str, converter: DataConverter
) -> list[WorkflowExecution] | None:
    """Newest first. None if only the server can tell: it is up, it crashed, or its tables are unknown."""
    if not (database := embedded.database_at_rest(home)):
        return None
    if not database.exists():
        return []
    try:
        with closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True)) as connection:
            rows = connection.execute(_QUERY, [workflow_type]).fetchall()
    except sqlite3.Error:
        return None
    executions = []
    for workflow_id, run_id, status, task_queue, started, closed, memo in rows:
        info = WorkflowExecutionInfo(status=status, task_queue=task_queue)
        info.execution.workflow_id, info.execution.run_id, info.type.name = workflow_id, run_id, workflow_type
        info.memo.ParseFromString(memo or b"")
        info.start_time.FromDatetime(datetime.fromisoformat(started))
        if closed:
            info.close_time.FromDatetime(datetime.fromisoformat(closed))
        executions.append(WorkflowExecution._from_raw_info(info, NAMESPACE, converter))
    return executions
