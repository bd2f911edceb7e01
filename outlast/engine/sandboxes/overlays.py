"""What a sandbox holds beside the workspace: its home and its temporary directories.

Programs keep credentials there, in forms that no masking finds. So each set of secrets has a home of its own,
and an agent never gets the home of an agent with other secrets.
"""

from outlast.agents.agent import Agent
from outlast.sandboxes.guest_client import HOME
from outlast.storage.checkpoints.checkpoint import Checkpoint
from outlast.storage.snapshots import Snapshot


def home_key(agent: Agent) -> str:
    return " ".join(sorted(agent.secret_names))


def homes_at(checkpoint: Checkpoint) -> dict[str, Snapshot]:
    """The checkpoint's home directories, by `home_key`."""
    last = checkpoint.sandbox
    return {**last.other_homes, last.home_key: checkpoint.home} if last and last.home_key is not None else {}


def prepared_home(checkpoint: Checkpoint, agent: Agent) -> Snapshot:
    """What `prepare` has put in the agent's home. A new sandbox gets it before `setup` runs."""
    homes = checkpoint.sandbox and checkpoint.sandbox.prepared_homes
    return (homes or {}).get(home_key(agent), Snapshot())


def keeps_home(checkpoint: Checkpoint, agent: Agent) -> bool:
    """Whether the agent's new sandbox has the home that the last step had."""
    return checkpoint.sandbox is not None and checkpoint.sandbox.home_key == home_key(agent)


def keeps_temporary_files(checkpoint: Checkpoint, agent: Agent) -> bool:
    """Whether a new sandbox gets the temporary files. It does not if they have changed since their save."""
    last = checkpoint.sandbox
    return last is not None and keeps_home(checkpoint, agent) and not last.temporary_files


def overlays_at(checkpoint: Checkpoint, agent: Agent, *, in_new_sandbox: bool) -> dict[str, Snapshot]:
    """The snapshots that the guest's changes build on, by overlay. Empty ones are left out."""
    overlays = {HOME: homes_at(checkpoint).get(home_key(agent), Snapshot())}
    if checkpoint.sandbox and (not in_new_sandbox or keeps_temporary_files(checkpoint, agent)):
        overlays |= checkpoint.sandbox.temporary
    return {name: snapshot for name, snapshot in overlays.items() if snapshot.layer}
