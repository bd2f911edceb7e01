"""Search that the model's server hosts."""

from collections.abc import Sequence

from outlast.agents.tools.definition import AnyTool


class WebSearch:
    """Goes in `Agent(tools=[…])`. The server searches inside a reply, so Outlast has no tool to run."""

    async def tools(self) -> Sequence[AnyTool]:
        return ()

    async def close(self) -> None:
        pass
