"""Running many tasks from a file."""

from outlast.client.batch import BatchTask, read_batch, run_batch, stable_id

__all__ = ["BatchTask", "read_batch", "run_batch", "stable_id"]
