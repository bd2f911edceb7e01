"""A step's use of its task's sandbox. A command changes the workspace exactly once.

A command that may write outside the workspace is marked first, so that no other sandbox runs it again. Behind
Outlast's proxy the mark waits for the first request that may write. A command with no mark has only read, so
it runs again after an interruption, as one with no network does.
"""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from outlast.agents import prompts
from outlast.agents.agent import Agent
from outlast.agents.app import App
from outlast.agents.tools import network as network_tool
from outlast.core.contracts import Decided
from outlast.core.error_kinds import BAD_SNAPSHOT, WORKSPACE_LIMIT
from outlast.core.errors import OutlastError
from outlast.core.text import digest, warning_line
from outlast.engine.effects import Effects
from outlast.engine.in_flight import UNKNOWN, InFlightCalls
from outlast.engine.sandboxes.environments import TaskEnvironment
from outlast.engine.sandboxes.lease import Lease, SandboxState, WrongCheckpoint
from outlast.engine.sandboxes.network import CommandPermit
from outlast.engine.sandboxes.overlays import keeps_home, keeps_temporary_files
from outlast.engine.sandboxes.profile import profile_of
from outlast.engine.sandboxes.task_sandbox import TaskSandbox
from outlast.guest.secrets import Masker, as_text
from outlast.sandboxes.errors import Stale
from outlast.sandboxes.network.control import Proxy
from outlast.sandboxes.network.policy import Policy
from outlast.sandboxes.operations import Command, Operation, Outcome, Read, Sync, ViewImage
from outlast.sandboxes.provider import SandboxLost
from outlast.storage.checkpoints.checkpoint import CallResult
from outlast.storage.checkpoints.live import LiveOutput
from outlast.storage.checkpoints.loaded import LoadedCheckpoint
from outlast.storage.checkpoints.records import CallStarted

MAX_LOSSES = 4
"""How often a command may take its sandbox down with it before the model is told."""


@dataclass(frozen=True)
class SandboxTooOld:
    """The command has not run. Its sandbox must be replaced for its age, and has to be saved first."""


@dataclass(frozen=True)
class _Command:
    key: str
    operation: Operation
    live: bool
    policy: Policy
    is_marked_first: bool
    """The command can write outside the workspace in a way that no proxy sees."""

    @property
    def duration_s(self) -> float:
        return self.operation.timeout_s if isinstance(self.operation, Command) else 0


class Commands:
    def __init__(
        self,
        sandbox: TaskSandbox,
        calls: InFlightCalls,
        effects: Effects,
        app: App,
        head: LoadedCheckpoint,
        decision: Decided | None,
        interrupted: asyncio.Event,
    ) -> None:
        self._sandbox, self._calls, self._effects, self._app = sandbox, calls, effects, app
        self._head, self._decision, self._interrupted = head, decision, interrupted
        self._parent, self._step = head.checkpoint, head.checkpoint.step + 1
        self._manager, self._networks = sandbox.manager, sandbox.manager.networks

    @property
    def agent(self) -> Agent:
        """The agent in whose sandbox the next call runs."""
        return self._app.agent(self._parent.state.sandbox_agent)

    @property
    def environment(self) -> TaskEnvironment:
        return TaskEnvironment(self._manager, self._effects, self._app, self._head, self.agent)

    def programs(self, agent: Agent) -> Sequence[str] | None:
        return self._manager.known_programs(agent)

    def check_hosts(self, agent: Agent, hosts: Sequence[str]) -> None:
        """Raise `OutlastError` unless the agent's sandbox could be granted these hosts."""
        self._networks.validate(agent, hosts)

    async def run(self, key: str, operation: Operation, *, live: bool = True) -> CallResult | SandboxTooOld:
        """Run the call `key`, or join it. With `live`, watchers see the output while it runs."""
        if self._sandbox.losses_in(self._step) >= MAX_LOSSES:
            given_up = CallResult(text=prompts.SANDBOX_KEEPS_DYING, is_error=True)
            return await self._calls.earlier(key) or given_up
        command, last = self._command(key, operation, live), self._parent.sandbox
        is_unsaved = last is not None and last.has_unsaved_state
        if is_unsaved and await self._sandbox.is_too_old(self._parent, self.agent, command.duration_s):
            return SandboxTooOld()

        # A new sandbox runs the setup commands, whose requests the proxy sends on at once. So a sandbox with
        # both setup commands and a network must not start early.
        if command.is_marked_first or (self.agent.sandbox_config.setup and command.policy.hosts):
            result = await self._effects.perform(self._run_in_sandbox, command)
        else:
            result = await self._run_in_sandbox(command)
        if isinstance(result, WrongCheckpoint):
            result = await self._effects.perform(self._run_in_sandbox, command, replace=True)
        if isinstance(result, WrongCheckpoint):
            raise SandboxLost("A new sandbox does not hold the checkpoint that it was given.")
        return result

    async def read_unsaved(self, overlays: Sequence[str]) -> SandboxState | None:
        """Store the workspace and these overlays as they are now. None if no sandbox has anything to add."""
        last, settings = self._parent.sandbox, self._manager.settings
        if not (last and last.has_unsaved_state):
            return None
        # After a handoff, the sandbox still belongs to the previous agent, so look for it by its profile.
        agents = [agent for agent in self._app.agents.values() if profile_of(agent, settings) == last.profile]
        if not agents:
            return None
        async with self._sandbox.lease_if_alive(self._head, agents[0], self._effects) as lease:
            ran = await lease.run(Sync(), overlays=overlays) if lease else None
        return None if ran is None or isinstance(ran, WrongCheckpoint) else ran.after

    def _command(self, key: str, operation: Operation, live: bool) -> _Command:
        state = self._parent.state
        policy = self._networks.policy(self.agent, state.granted_hosts) or Policy()
        has_network = bool(policy.hosts) and isinstance(operation, Command)
        is_unwatched = has_network and (policy.is_open or not self._networks.has_proxy(self.agent))
        only_reads = isinstance(operation, Read | ViewImage | Sync)
        may_write_to_a_mount = not only_reads and any(not mount.read_only for mount in state.mounts)
        return _Command(key, operation, live, policy, is_marked_first=is_unwatched or may_write_to_a_mount)

    async def _run_in_sandbox(self, command: _Command, replace: bool = False) -> CallResult | WrongCheckpoint:
        # A mark names the one guest that may run the command, so reconnect first to be sure that it is alive.
        async with self._sandbox.lease(
            self._head,
            self.agent,
            self._effects,
            command_s=command.duration_s,
            replace=replace,
            reconnect=command.is_marked_first,
        ) as lease:
            if not command.is_marked_first:
                result = await self._run_with_network(command, lease)
            elif await self._claim(command, lease):
                result = await self._effects.perform(self._run_with_network, command, lease)
            else:
                result = _unknown(lease)
        if isinstance(result, WrongCheckpoint) or not lease.replaces_another:
            return result
        kept = keeps_home(self._parent, self.agent), keeps_temporary_files(self._parent, self.agent)
        return result.but(
            notices=(prompts.new_sandbox(*kept), *result.notices),
            warnings=(*lease.handle.warnings, *result.warnings),
        )

    async def _run_with_network(self, command: _Command, lease: Lease) -> CallResult | WrongCheckpoint:
        if not isinstance(command.operation, Command):
            return await self._execute(command, lease)
        if not (proxy := self._networks.proxy(self.agent, lease.handle.name)):
            await self._update_providers_policy(command.policy, lease)
            return await self._execute(command, lease)
        if command.policy.hosts:
            result = await self._run_behind_proxy(command, lease, proxy)
        else:
            result = await self._execute(command, lease)
        if isinstance(result, WrongCheckpoint):
            return result
        refusals, delays = await proxy.report(self._step)
        notices = [network_tool.refused(refusals, self.agent.may_request_network)] if refusals else []
        if delays := [delay for delay in delays if result.is_error or delay.outcome != "sent"]:
            notices.append(network_tool.delayed(delays))
        return result.but(notices=(*result.notices, *notices))

    async def _update_providers_policy(self, policy: Policy, lease: Lease) -> None:
        """Send the provider the policy, so that a grant or a new secret reaches a running sandbox."""
        handle = lease.handle
        may_have_changed = policy.credentials or policy.hosts != self.agent.sandbox_config.hosts
        if policy.hosts and may_have_changed and handle.policy != (lease.guest.guest_id, policy):
            await self._manager.providers.get(handle.provider).set_policy(handle.name, policy)
            handle.policy = lease.guest.guest_id, policy

    async def _run_behind_proxy(
        self, command: _Command, lease: Lease, proxy: Proxy
    ) -> CallResult | WrongCheckpoint:
        """The command starts at once, and the proxy holds back its requests until they are safe to send."""
        if lease.is_new and not command.is_marked_first:
            mark = await self._mark_of(command)
            if mark and mark.owner != lease.guest.guest_id:
                return _unknown(lease)

        name = digest(f"{command.key}/{command.operation.model_dump_json()}")
        lease.handle.close_permit()
        claim = None if command.is_marked_first else partial(self._claim, command, lease)
        try:
            opened = await proxy.open_permit(self._step, name, command.policy)
        except Stale:
            lease.spoiled = True
            return WrongCheckpoint()
        permit = CommandPermit(opened, self._effects, claim)
        lease.handle.permit = permit
        running = asyncio.create_task(self._execute(command, lease))
        try:
            await asyncio.wait([running, permit.may_write], return_when=asyncio.FIRST_COMPLETED)
            if running.done() or await permit.may_write:
                if isinstance(result := await running, WrongCheckpoint):
                    permit.withdraw()
                return result
        finally:
            running.cancel()
            await asyncio.wait([running])
        lease.spoiled = True  # The proxy holds back the command's request until the sandbox is destroyed.
        return _unknown(lease)

    async def _mark_of(self, command: _Command) -> CallStarted | None:
        return await asyncio.to_thread(self._head.task_store.call_started, command.key)

    async def _claim(self, command: _Command, lease: Lease) -> bool:
        guest = lease.guest.guest_id
        return await self._calls.claim(self._effects, command.key, self._step, guest, self._decision)

    async def _execute(self, command: _Command, lease: Lease) -> CallResult | WrongCheckpoint:
        # The guest masks only its own secrets, and an earlier agent's may lie encoded in a file.
        masker = Masker(self._app.secret_values())

        def show(text: str) -> None:
            if command.live:
                output.write(as_text(masker.feed(text.encode())))

        async def stop_when_interrupted() -> None:
            await self._interrupted.wait()
            await lease.interrupt()

        stopping = asyncio.create_task(stop_when_interrupted())
        try:
            if self._interrupted.is_set():
                # The guest is told first, so that it joins a running command but starts no new one.
                await stopping
            with LiveOutput(self._head.task_store, self._step) as output:
                ran = await lease.run(command.operation, show)
        except OutlastError as error:
            if error.kind not in (WORKSPACE_LIMIT, BAD_SNAPSHOT):
                raise
            # Failing the task would not help, since `resume` would run the same command again.
            lease.spoiled = True
            return CallResult(
                text=prompts.workspace_refused(error.message),
                is_error=True,
                warnings=(warning_line(f"Step {self._step} was undone: {error}"),),
                **lease.unchanged()._asdict(),
            )
        finally:
            stopping.cancel()
        if isinstance(ran, WrongCheckpoint):
            return ran
        result = CallResult(
            text=ran.outcome.text,
            is_error=not ran.outcome.ok,
            relayed=ran.outcome.relayed,
            images=(ran.outcome.image,) if ran.outcome.image else (),
            notices=tuple(self._notices(ran.outcome)),
            **ran.after._asdict(),
        )
        if ran.outcome.interrupted and await self._mark_of(command):
            return result.but(outcome="unknown", notices=(*result.notices, prompts.CUT_OFF_WHILE_WRITING))
        return result

    def _notices(self, outcome: Outcome) -> Iterator[str]:
        if outcome.skipped_paths:
            yield prompts.skipped_paths(outcome.skipped_paths)
        agent, last = self.agent, self._parent.sandbox
        if outcome.programs and self.programs(agent) is None:
            was_told = last and last.guest_id and last.profile == profile_of(agent, self._manager.settings)
            if not was_told:
                yield prompts.installed(outcome.programs)


def _unknown(lease: Lease) -> CallResult:
    """The result of a command whose mark names another sandbox's guest."""
    return UNKNOWN.but(**lease.unchanged()._asdict())
