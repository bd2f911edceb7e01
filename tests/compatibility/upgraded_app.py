"""The app that both releases serve in the test of an upgrade."""

import os
from pathlib import Path

from outlast import Agent, tool


@tool(needs_approval=True, approval_timeout_s=3600)
def deploy(target: str) -> str:
    with Path(os.environ["DEPLOYS"]).open("a") as deploys:
        print(target, file=deploys)
    return f"shipped to {target}"


# The old worker is given a long time to sleep, and the new one none.
coder = Agent("coder", tools=[deploy], handoffs=["reviewer"], secrets=["SLEEP_S"])
reviewer = Agent("reviewer", tools=[deploy])
talker = Agent("talker", sandbox_tools=False, human_input="before_finishing")
