"""Sandboxes on E2B, or on CubeSandbox, which speaks its API. Only what `e2b` 2.29.5 has is used."""

import builtins
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from pydantic import Field, PositiveFloat

from outlast.core.errors import Outage, OutlastError

try:
    import e2b
except ModuleNotFoundError:
    raise OutlastError("missing_extra", "E2B sandboxes need a package: pip install e2b") from None

from outlast.core.settings import EnvSettings, Settings
from outlast.core.text import preview
from outlast.sandboxes.config import Sandbox
from outlast.sandboxes.network.policy import Policy
from outlast.sandboxes.provider import WORKSPACE, Channel, Listed, Provider, SandboxLost, SandboxSpec
from outlast.sandboxes.providers.e2b_channel import USER, E2BChannel
from outlast.sandboxes.providers.hosted import (
    NO_PYTHON_CODES,
    PYTHON_PROBE,
    headers_by_domain,
    no_python,
    require_domains,
)


class E2BSettings(EnvSettings):
    e2b_template: str = "base"
    """For agents that name no image."""
    e2b_timeout_s: int = Field(default=600, ge=1, le=3600)
    """How long a running sandbox lasts with no worker connected."""
    e2b_lifetime_s: PositiveFloat = 3600
    """The longest run that the account's plan allows."""


class E2BProvider(Provider):
    name = "e2b"

    def __init__(self, settings: Settings, deployment: str) -> None:
        super().__init__(settings, deployment)
        self._options = E2BSettings.load()
        self.lifetime_s = self._options.e2b_lifetime_s

    def validate(self, config: Sandbox) -> None:
        if config.gpu:
            raise OutlastError("unsupported", "E2B has no GPUs: leave out `gpu`, or use Modal")
        if config.disk_mb:
            raise OutlastError("unsupported", "E2B sets a sandbox's disk itself: leave out `disk_mb`")
        require_domains("E2B", Policy(config.hosts))

    def validate_policy(self, config: Sandbox, policy: Policy) -> None:
        require_domains("E2B", policy)

    async def platform(self, config: Sandbox) -> str:
        return config.image or self._options.e2b_template

    async def create(self, spec: SandboxSpec) -> None:
        if spec.mounts:
            raise OutlastError("unsupported", "E2B cannot mount a bucket: copy the files, or use Modal")
        template = spec.config.image or self._options.e2b_template
        sandbox = await self._adopt(spec.name) or await self._start(spec, template)
        try:
            await _prepare(sandbox, spec.config, template)
        except OutlastError:
            await self.destroy(spec.name)
            raise

    async def connect(self, name: str) -> Channel:
        if not (found := await self._find(name=name)):
            raise SandboxLost(f"E2B has no sandbox {name}")
        sandbox = await self._attach(found[0])
        with _sorted_errors():
            return await E2BChannel.open(sandbox, self._options.e2b_timeout_s)

    async def set_policy(self, name: str, policy: Policy) -> None:
        for found in await self._find(name=name):
            with _sorted_errors("change the sandbox's network"):
                await e2b.AsyncSandbox.update_network(found.sandbox_id, _egress(policy))

    async def release(self, name: str) -> None:
        try:
            for found in await self._find(name=name):
                if not _is_paused(found):
                    with _sorted_errors():
                        await e2b.AsyncSandbox.pause(found.sandbox_id)
        except (Outage, OutlastError):
            await self.destroy(name)

    async def destroy(self, name: str) -> None:
        for found in await self._find(name=name):
            await _delete(found.sandbox_id)

    async def list(self) -> list[Listed]:
        return [
            Listed(each.metadata["name"], each.metadata["task"], each.started_at, _is_paused(each))
            for each in await self._find()
        ]

    async def _find(self, **metadata: str) -> builtins.list[e2b.SandboxInfo]:
        """Our sandboxes with this metadata, oldest first."""
        metadata["outlast"] = self.deployment
        states = [e2b.SandboxState.RUNNING, e2b.SandboxState.PAUSED]
        found = []
        with _sorted_errors():
            pages = e2b.AsyncSandbox.list(e2b.SandboxQuery(metadata=metadata, state=states))
            while pages.has_next:
                found += await pages.next_items()
        # The results may be deleted, so filter them again in case a compatible server ignores the query.
        ours = [each for each in found if metadata.items() <= each.metadata.items()]
        return sorted(ours, key=lambda each: (each.started_at, each.sandbox_id))

    async def _attach(self, found: e2b.SandboxInfo) -> e2b.AsyncSandbox:
        with _sorted_errors():
            try:
                return await e2b.AsyncSandbox.connect(found.sandbox_id, timeout=self._options.e2b_timeout_s)
            except e2b.SandboxException as error:
                if _is_paused(found) and _status(error) not in (429, 503):
                    raise SandboxLost(f"E2B could not resume {found.sandbox_id}: {_line(error)}") from error
                raise

    async def _adopt(self, name: str) -> e2b.AsyncSandbox | None:
        for found in await self._find(name=name):
            try:
                return await self._attach(found)
            except SandboxLost:
                await _delete(found.sandbox_id)  # By id, since another worker may have replaced it.
        return None

    async def _start(self, spec: SandboxSpec, template: str) -> e2b.AsyncSandbox:
        # By default anyone who knows a sandbox's address can reach its ports.
        network: e2b.SandboxNetworkOpts = {"allow_public_traffic": False}
        if spec.policy:
            network |= cast("e2b.SandboxNetworkOpts", _egress(spec.policy))
        with _sorted_errors(f"start template {template}"):
            sandbox = await e2b.AsyncSandbox.create(
                template,
                timeout=self._options.e2b_timeout_s,
                metadata={"outlast": self.deployment, "name": spec.name, "task": spec.task},
                allow_internet_access=spec.policy is not None,
                network=network,
            )
        # E2B has no unique names. If two workers raced, the older sandbox wins.
        rivals = await self._find(name=spec.name)
        if not rivals or rivals[0].sandbox_id == sandbox.sandbox_id:
            return sandbox
        await _delete(sandbox.sandbox_id)
        return await self._attach(rivals[0])


def _egress(policy: Policy) -> "e2b.SandboxNetworkUpdate":
    egress: e2b.SandboxNetworkUpdate = {}
    if headers := headers_by_domain(policy):
        egress["rules"] = {domain: [{"transform": {"headers": each}}] for domain, each in headers.items()}
    if not policy.is_open:
        egress["allow_out"] = [*dict.fromkeys([*(host.name for host in policy.hosts), *headers])]
        egress["deny_out"] = [e2b.ALL_TRAFFIC]
    return egress


async def _delete(sandbox_id: str) -> None:
    with _sorted_errors(f"delete sandbox {sandbox_id}"):
        await e2b.AsyncSandbox.kill(sandbox_id)


async def _prepare(sandbox: e2b.AsyncSandbox, config: Sandbox, template: str) -> None:
    with _sorted_errors():
        # A template has a fixed size. Check it only against what the agent asked for, not against the
        # default.
        memory_mb = 0 if config.memory_mb == Sandbox().memory_mb else config.memory_mb
        if config.cpu or memory_mb:
            size = await sandbox.get_info()
            if memory_mb > size.memory_mb or (config.cpu or 0) > size.cpu_count:
                has = f"{size.cpu_count} CPUs and {size.memory_mb} MB"
                raise OutlastError(
                    "unsupported", f"The template {template} has only {has}: build a larger one"
                )
        try:
            await sandbox.commands.run(f"mkdir -p {WORKSPACE} && {PYTHON_PROBE}", user=USER)
        except e2b.CommandExitException as error:
            if error.exit_code in NO_PYTHON_CODES:
                raise no_python(f"template {template}") from None
            raise


def _is_paused(sandbox: e2b.SandboxInfo) -> bool:
    return sandbox.state == e2b.SandboxState.PAUSED


def _status(error: Exception) -> int:
    """The HTTP status, which the older client gives only at the start of its message."""
    match = re.match(r"(\d{3}):", str(error))
    return getattr(error, "status_code", None) or (int(match[1]) if match else 0)


def _line(error: Exception) -> str:
    return preview(str(error) or type(error).__name__, 300)


@contextmanager
def _sorted_errors(action: str = "serve the request") -> Iterator[None]:
    try:
        yield
    except (Outage, OutlastError):
        raise
    except e2b.AuthenticationException as error:
        raise OutlastError("sandbox_auth", "E2B has no key that it accepts: set E2B_API_KEY") from error
    except e2b.NotFoundException as error:
        raise SandboxLost(f"The E2B sandbox is gone: {_line(error)}") from error
    except Exception as error:  # Each version of the client lets a different transport's errors through.
        # The server lacks a route or a field that the client expects.
        if _status(error) == 405 or isinstance(error, KeyError):
            problem = "The server does not know this e2b client; for CubeSandbox: pip install e2b==2.29.5"
            raise OutlastError("sandbox_refused", problem) from error
        if _status(error) in (400, 402, 403, 404, 422):
            raise OutlastError("sandbox_refused", f"E2B refused to {action}: {_line(error)}") from error
        raise Outage("sandbox_unavailable", f"E2B could not {action}: {_line(error)}") from error
