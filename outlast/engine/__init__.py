"""Runs a task's steps on a worker. It knows nothing of workflows or activities."""
