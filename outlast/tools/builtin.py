"""The built-in tools, to list in an agent with other options."""

from outlast.agents.tools.builtin import edit_file, handoff, read_file, shell, view_image, write_file

__all__ = ["edit_file", "handoff", "read_file", "shell", "view_image", "write_file"]
