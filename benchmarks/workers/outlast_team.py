"""A lead that delegates to coders."""

from outlast import Agent

lead = Agent("lead", subagents=["coder"])
coder = Agent("coder")
