"""Works out which sandbox an agent needs."""

import os
from collections.abc import Sequence
from pathlib import Path

from outlast.agents.agent import Agent
from outlast.core.errors import OutlastError
from outlast.core.settings import Settings
from outlast.core.text import digest
from outlast.guest import wire
from outlast.sandboxes.operations import Environment
from outlast.sandboxes.provider import SHOWN_PROGRAMS


def provider_of(agent: Agent, settings: Settings) -> str:
    return agent.sandbox_config.provider_name or settings.sandbox


def profile_of(agent: Agent, settings: Settings) -> str:
    """A hash of the agent's sandbox settings and secrets' names.

    Agents share a sandbox only if their profiles are equal, so a handoff passes on no secret and no network.
    """
    facts = [provider_of(agent, settings), agent.sandbox_config.model_dump_json(exclude_defaults=True)]
    if agent.may_use_network:
        facts.append(f"may request more: {agent.may_request_network}")
    if agent.harness:
        facts.append(f"harness: {agent.harness.program or agent.harness.name}")
    secrets = sorted([*agent.plain_secrets, *map(repr, agent.host_secrets)])
    return digest(repr([*facts, secrets]), 8)


def shown_programs(agent: Agent) -> tuple[Path, ...]:
    """The files of the worker's own harness, for a sandbox on this machine to see."""
    program = _workers_program(agent)
    return (agent.harness.files_of(program),) if agent.harness and program else ()


def program_paths(agent: Agent) -> list[str]:
    """Where to look for the harness in its sandbox."""
    assert agent.harness
    paths = [str(agent.harness.program or agent.harness.name)]
    if program := _workers_program(agent):
        paths.insert(0, f"{SHOWN_PROGRAMS}/{program.relative_to(agent.harness.files_of(program).parent)}")
    return paths


def _workers_program(agent: Agent) -> Path | None:
    """The worker's copy of the harness. An agent with its own image uses the image's, unless it names one."""
    harness = agent.harness
    return harness.on_worker() if harness and (harness.program or not agent.sandbox_config.image) else None


def setup_of(agent: Agent) -> str:
    """A hash of the agent's setup commands, for `SandboxRecord.set_up`. Empty if the agent has none."""
    commands = agent.sandbox_config.setup
    return digest(repr(commands), 8) if commands else ""


def sandbox_name(deployment: str, task: str, profile: str, generation: int) -> str:
    """A name that is the same on every retry, so that a retry reuses the sandbox.

    The name depends on the guest's version, so a sandbox with another release's guest is never reused.
    """
    key = f"{deployment}/{task}/{profile}/{wire.VERSION}"
    return f"outlast-{digest(key, 20)}-{generation}"


def generation_of(name: str) -> int:
    return int(name.rpartition("-")[2])


def secrets_of(agent: Agent) -> dict[str, str]:
    """The values that enter the sandbox. Raises if the worker lacks any of the agent's secrets."""
    for name in agent.secret_names:
        if not os.environ.get(name):
            raise OutlastError("missing_secret", f"Agent {agent.name!r} needs {name}; set it for the worker")
    return {name: os.environ[name] for name in agent.plain_secrets}


def certificates_of(agent: Agent) -> str:
    try:
        return "\n".join(path.read_text("utf-8-sig") for path in agent.sandbox_config.ca_certificates)
    except (OSError, UnicodeError) as error:
        raise OutlastError("bad_certificate", f"A CA certificate cannot be read as PEM: {error}") from None


def environment_of(
    agent: Agent, settings: Settings, mounts: Sequence[str], placeholder_tag: str = ""
) -> Environment:
    config = agent.sandbox_config
    return Environment(
        variables=config.env,
        secrets=secrets_of(agent),
        placeholder_tag=placeholder_tag,
        ca_certificates=certificates_of(agent),
        setup=config.setup,
        mounts=tuple(mounts),
        max_files=settings.max_files,
        max_bytes=settings.max_workspace_bytes,
    )
