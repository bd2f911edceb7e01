"""Reading a JSON Lines file with errors that name the line."""

from outlast.core.jsonl import BadLines, read_lines

__all__ = ["BadLines", "read_lines"]
