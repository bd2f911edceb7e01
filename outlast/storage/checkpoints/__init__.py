"""Checkpoints: a task's records in the store. docs/storage-format.md describes them."""
