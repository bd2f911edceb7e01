"""Reading a JSON Lines file with errors that name the line."""

from outlast.core.jsonl import read_lines

__all__ = ["read_lines"]
