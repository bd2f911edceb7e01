"""The error kinds that code branches on. Any other kind is only shown to people."""

BAD_EDIT = "bad_edit"
BAD_ID = "bad_id"
BAD_INPUT = "bad_input"
BAD_SNAPSHOT = "bad_snapshot"
COLLECTED = "collected"
CORRUPT_OBJECT = "corrupt_object"
GIT_FAILED = "git_failed"
INTERNAL_ERROR = "internal_error"
INTERRUPTED = "interrupted"
MODEL_REFUSED = "model_refused"
NEWER_FORMAT = "newer_format"
NOT_A_TASK = "not_a_task"
TASK_ENDED = "task_ended"
TASK_EXISTS = "task_exists"
UNKNOWN_AGENT = "unknown_agent"
UNKNOWN_APPROVAL = "unknown_approval"
UNKNOWN_TASK = "unknown_task"
UNKNOWN_TOOL = "unknown_tool"
WORKSPACE_LIMIT = "workspace_limit"
WRONG_STORE = "wrong_store"

HELD_ELSEWHERE = "held_elsewhere"
"""A worker turns a step down, because another worker has the task's session."""
SUPERSEDED = "superseded"
"""Temporal has given the step to another activity attempt."""
WORKER_RESTARTED = "worker_restarted"
"""A restarted worker fails an activity attempt that it was running when killed. It stays the holder."""
WORKER_STOPPED = "worker_stopped"
"""A worker that is shutting down gives up a step, and the task with it."""
WRONG_WORKER = "wrong_worker"
"""A worker passes a step on, because it lacks the task's store, release, agent or tool."""

LIMIT_REACHED = {
    "turns": "turn_limit",
    "tokens": "token_limit",
    "seconds": "time_limit",
    "cost": "cost_limit",
}
"""The error kind for each field of `Limits`."""
NEEDS_ANOTHER_WORKER = (NEWER_FORMAT, UNKNOWN_AGENT, UNKNOWN_TOOL, WRONG_STORE)
NOT_IN_STORE = (BAD_ID, BAD_INPUT, COLLECTED, TASK_EXISTS, WRONG_STORE)
"""A run that fails to begin in one of these ways has no task in the store, so it writes nothing there."""
