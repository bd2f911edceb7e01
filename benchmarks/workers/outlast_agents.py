"""Outlast's agent, with every default but the limit on turns."""

import os

from outlast import Agent, Sandbox, tool


@tool(needs_approval=True)
def deploy() -> str:
    """Ship the build."""
    return "shipped"


hosts, reviewed = os.environ["ALLOWED_HOSTS"].split(), os.environ.get("REVIEWED", "").split()
coder = Agent(
    "coder", tools=[deploy], review=reviewed, sandbox=Sandbox(network=hosts or False), max_turns=100_000
)
