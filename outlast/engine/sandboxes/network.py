"""Works out a sandbox's network policy from its agent and the hosts granted to its task."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from outlast.agents.agent import Agent
from outlast.core.errors import OutlastError
from outlast.core.settings import Settings
from outlast.engine.effects import Effects
from outlast.engine.sandboxes.profile import certificates_of, provider_of
from outlast.manifests import Git
from outlast.sandboxes.network.control import Permit, Proxy, proxy_variables
from outlast.sandboxes.network.hosts import Host
from outlast.sandboxes.network.policy import Policy
from outlast.sandboxes.network.reserved import reserved_hosts
from outlast.sandboxes.network.secrets import Credential, git_logins
from outlast.sandboxes.operations import Environment
from outlast.sandboxes.provider import Provider, SandboxLost
from outlast.sandboxes.registry import Providers

_NO_STEP = 0
"""The step number for permits outside any step. It is the lowest, so it cannot replace a command's permit."""


class CommandPermit:
    """Lets a command's requests through the proxy as they become safe.

    The permit outlasts the command, because the command's background processes may go on sending.
    """

    def __init__(self, permit: Permit, effects: Effects, claim: Callable[[], Awaitable[bool]] | None) -> None:
        """`claim` marks the call, and is None if the call is marked already."""
        self._permit, self._effects, self._claim = permit, effects, claim
        self.may_write = asyncio.create_task(effects.perform(self._open))
        """Ends with True once writes are allowed, or with False if the call's mark names another sandbox."""

    def withdraw(self) -> None:
        """Take the permit back, because the command never started."""
        self._permit.withdraw()

    def close(self, *, committed: bool) -> None:
        """A committed command never runs again, so nothing that it left running has to wait for a mark."""
        if committed:
            self._permit.allow_writes()
        self._permit.close()
        if not self.may_write.cancel() and not self.may_write.cancelled():
            # Reading the error keeps asyncio from logging it. The step has raised it, or had finished first.
            self.may_write.exception()

    async def _open(self) -> bool:
        if self._claim:
            self._permit.allow_reads()
            if not await self._permit.write_waits():
                raise SandboxLost("the sandbox's proxy has ended")
            if not await self._claim():
                return False
        return await self._effects.perform(self._allow_writes)

    async def _allow_writes(self) -> bool:
        self._permit.allow_writes()
        return True


@dataclass
class Networks:
    settings: Settings
    providers: Providers
    temporal_address: str = ""

    def policy(self, agent: Agent, granted: Sequence[str] = ()) -> Policy | None:
        """The agent's policy, or None if it can never have a network.

        The task's `granted` hosts are added only for an agent that may request hosts.
        """
        if not agent.may_use_network:
            return None
        policy = self._own_policy(agent)
        for host in granted if agent.may_request_network else ():
            # A host that this provider refuses is skipped. It may have been granted on another provider.
            with suppress(OutlastError):
                wider = replace(policy, hosts=(*policy.hosts, Host.parse(host)))
                self._provider(agent).validate_policy(agent.sandbox_config, wider)
                policy = wider
        return self._with_reserved(policy)

    def validate(self, agent: Agent, requested: Sequence[str] = ()) -> None:
        """Raise `OutlastError` unless the agent can have its own hosts and those `requested`."""
        if not agent.may_use_network:
            if agent.sandbox_config.proxy or agent.host_secrets:
                option = "`proxy`" if agent.sandbox_config.proxy else "a `Secret` with hosts"
                raise OutlastError("bad_sandbox", f"{option} needs a network: set the sandbox's `network`")
            return
        policy = self._own_policy(agent)
        policy = replace(policy, hosts=(*policy.hosts, *map(Host.parse, requested)))
        self._with_reserved(policy).check()
        self._provider(agent).validate_policy(agent.sandbox_config, policy)

    def has_proxy(self, agent: Agent) -> bool:
        return agent.may_use_network and self._provider(agent).has_proxy

    def proxy(self, agent: Agent, sandbox: str) -> Proxy | None:
        return self._provider(agent).proxy(sandbox) if self.has_proxy(agent) else None

    def environment(self, agent: Agent, sandbox: str, base: Environment) -> Environment:
        """`base`, with the variables and certificates that let programs use the network with no setup."""
        variables = {secret.name: secret.placeholder for secret in agent.host_secrets}
        certificates = base.ca_certificates
        if proxy := self.proxy(agent, sandbox):
            variables |= proxy_variables(proxy.URL)
            certificates += "\n" + proxy.certificate()
        elif agent.sandbox_config.proxy:
            variables |= proxy_variables(agent.sandbox_config.proxy)
        logins = _git_variables(git_logins(agent.host_secrets, agent.sandbox_config.hosts), base.variables)
        changes = {"variables": variables | base.variables | logins, "ca_certificates": certificates}
        return base.model_copy(update=changes)

    async def open_without_marks(self, agent: Agent, granted: Sequence[str], sandbox: str) -> None:
        """Allow all requests to the agent's hosts at once.

        This is for setup commands and a person's shell.
        """
        proxy = self.proxy(agent, sandbox)
        if proxy and (policy := self.policy(agent, granted)) and policy.hosts:
            permit = await proxy.open_permit(_NO_STEP, "no step", policy)
            permit.allow_writes()
            permit.close()

    def _own_policy(self, agent: Agent) -> Policy:
        config = agent.sandbox_config
        credentials = [
            Credential(each, os.environ.get(each.name, "").strip(), _git_hosts(agent, each.name))
            for each in agent.host_secrets
        ]
        return Policy(
            hosts=config.hosts,
            credentials=tuple(credentials),
            upstream_proxy=config.proxy,
            ca_certificates=certificates_of(agent),
        )

    def _with_reserved(self, policy: Policy) -> Policy:
        if not policy.hosts:
            return policy
        return replace(policy, reserved=reserved_hosts(self.settings, self.temporal_address))

    def _provider(self, agent: Agent) -> Provider:
        return self.providers.get(provider_of(agent, self.settings))


def _git_hosts(agent: Agent, variable: str) -> tuple[str, ...]:
    """The hosts from which the agent's repositories are cloned with the token in that variable."""
    entries = [*(agent.manifest.entries.values() if agent.manifest else ()), *agent.cloneable]
    urls = [entry.url for entry in entries if isinstance(entry, Git) and entry.token_env == variable]
    return tuple(urlsplit(url).hostname or "" for url in urls)


def _git_variables(settings: Iterable[tuple[str, str]], given: Mapping[str, str]) -> dict[str, str]:
    """Git's settings as variables, numbered after those that the agent has `given` in this way."""
    count, variables = given.get("GIT_CONFIG_COUNT", ""), {}
    for number, (key, value) in enumerate(settings, int(count) if count.isdecimal() else 0):
        variables[f"GIT_CONFIG_KEY_{number}"], variables[f"GIT_CONFIG_VALUE_{number}"] = key, value
        variables["GIT_CONFIG_COUNT"] = str(number + 1)
    return variables
