"""What a live worker says about itself."""

from pydantic import BaseModel

WORKER_INFO_WORKFLOW = "OutlastWorkerInfo"


class AgentInfo(BaseModel):
    name: str
    description: str = ""
    tools: list[str] = []
    """The names of the tools that the app lists for the agent."""
    fingerprint: str | None = None
    """A hash of its definition. Workers of release 0.2 give none."""
    has_verify: bool | None = None
    """Whether it has a `verify` command of its own. Workers of release 0.2 do not say."""


class WorkerInfo(BaseModel):
    id: str
    process: str
    """Its process id and host, or the identity that its Temporal client was given."""
    store: str
    """The start of its store's id."""
    store_url: str
    project: str | None = None
    agents: list[AgentInfo]
    """A task that names no agent goes to the first of these."""
