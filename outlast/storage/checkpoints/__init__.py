"""Checkpoints: a task's records in the store. docs/reference/storage-format.md describes them."""
