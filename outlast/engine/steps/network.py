"""A command's use of the network.

Behind Outlast's proxy, a call is marked as started only when it first sends something that may write. A call
with no mark has only read, so it runs again after an interruption, as one with no network does.
"""

import asyncio
import hashlib
from collections.abc import Callable, Coroutine

from outlast.agents.tools import network as tool
from outlast.agents.tools.registry import Allowed, Refused
from outlast.core.errors import OutlastError
from outlast.engine.attempts import ensure_current
from outlast.engine.context import StepContext
from outlast.engine.sandboxes.lease import Lease
from outlast.engine.sandboxes.network import CommandGate
from outlast.sandboxes.guest_client import Stale
from outlast.sandboxes.network.control import Gate, Proxy
from outlast.sandboxes.network.policy import Policy
from outlast.sandboxes.operations import Operation, Shell
from outlast.sandboxes.provider import SandboxLost
from outlast.storage.checkpoints.records import CallResult

Run = Callable[[], Coroutine[None, None, CallResult]]


def screen_request(ctx: StepContext, call: Allowed | Refused) -> Allowed | Refused:
    """Nobody is asked for a host that cannot be granted."""
    if isinstance(call, Allowed) and call.tool.function is tool.request_network.function:
        try:
            ctx.runtime.networks.validate(ctx.agent, call.arguments["hosts"])
        except OutlastError as error:
            return Refused(f"This cannot be granted. {error}")
    return call


class CommandNetwork:
    def __init__(self, ctx: StepContext, key: str, operation: Operation) -> None:
        self._ctx, self._key, self._operation = ctx, key, operation
        self._networks, self._agent = ctx.runtime.networks, ctx.sandbox_agent
        self._policy = self._networks.policy(self._agent, ctx.state.granted_hosts) or Policy()

    @property
    def has_hosts(self) -> bool:
        return bool(self._policy.hosts)

    @property
    def may_write_unseen(self) -> bool:
        """Whether the command has a way out that no proxy watches, so that it must be marked first."""
        if not (self.has_hosts and isinstance(self._operation, Shell)):
            return False
        return self._policy.is_open or not self._networks.has_proxy(self._agent)

    async def run(self, lease: Lease, run: Run, *, marked: bool) -> CallResult | None:
        """None if the call's mark is another sandbox's, so that the outcome is unknown."""
        if not isinstance(self._operation, Shell):
            return await run()
        if not (proxy := self._networks.proxy(self._agent, lease.handle.name)):
            await self._update_provider(lease)
            return await run()
        result = await (self._run_gated(proxy, lease, run, marked) if self.has_hosts else run())
        if result and (refusals := proxy.refusals(self._ctx.step)):
            notice = tool.refused(refusals, self._agent.may_request_network)
            return result.but(notices=(*result.notices, notice))
        return result

    async def _update_provider(self, lease: Lease) -> None:
        """A grant, or a secret's new value, takes effect in the sandbox that is running."""
        handle, policy = lease.handle, self._policy
        may_have_changed = policy.credentials or policy.hosts != self._agent.sandbox_config.hosts
        if self.has_hosts and may_have_changed and handle.policy != (lease.guest.guest_id, policy):
            await self._networks.providers.get(handle.provider).set_policy(handle.name, policy)
            handle.policy = lease.guest.guest_id, policy

    async def _run_gated(self, proxy: Proxy, lease: Lease, run: Run, marked: bool) -> CallResult | None:
        ctx, guest_id = self._ctx, lease.guest.guest_id
        if lease.is_new and not marked:
            mark = await asyncio.to_thread(ctx.head.task_store.call_started, self._key)
            if mark and mark.owner != guest_id:
                return None

        command = hashlib.sha256(f"{self._key}/{self._operation.model_dump_json()}".encode()).hexdigest()
        lease.handle.close_gate()
        gate = await proxy.open_gate(ctx.step, command, self._policy)
        opener = asyncio.create_task(self._open_gate(gate, guest_id, marked))
        lease.handle.gate = CommandGate(gate, opener)
        running = asyncio.create_task(run())
        try:
            await asyncio.wait([running, opener], return_when=asyncio.FIRST_COMPLETED)
            if running.done() or await opener:
                return await running
        except Stale:
            gate.withdraw()
            raise
        finally:
            running.cancel()
            await asyncio.wait([running])
        lease.spoiled = True  # Its write stays held until the sandbox is destroyed.
        return None

    async def _open_gate(self, gate: Gate, guest_id: str, marked: bool) -> bool:
        """Open the gate as far as is safe. Returns whether this guest is the one that may write."""
        ctx = self._ctx
        await ctx.confirmed()
        if not marked:
            gate.allow_reads()
            if not await gate.write_waits():
                raise SandboxLost("the sandbox's proxy has ended")
            if not await ctx.session.calls.claim(self._key, ctx.step, guest_id, ctx.decision):
                return False
            await ensure_current()
        gate.allow_writes()
        return True
