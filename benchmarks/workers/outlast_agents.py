"""Outlast's agent, with every default but the limit on turns."""

import os

from outlast import Agent, Sandbox, tool


@tool(needs_approval=True)
def deploy() -> str:
    """Ship the build."""
    return "shipped"


hosts = os.environ["ALLOWED_HOSTS"].split()
coder = Agent("coder", tools=[deploy], sandbox=Sandbox(network=hosts or False), max_turns=100_000)
