"""Sandboxes on Modal. Modal's unique names make `create` idempotent, and tags mark the deployment."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import count, takewhile
from urllib.parse import quote, unquote

import modal
from grpclib.exceptions import GRPCError, StreamTerminatedError
from modal import exception as errors
from modal.config import config as modal_config
from modal.container_process import ContainerProcess
from modal.stream_type import StreamType
from modal.types import SandboxTerminationReason as Reason
from pydantic import Field

from outlast.core.errors import Outage, OutlastError
from outlast.core.settings import EnvSettings, Settings
from outlast.core.text import preview
from outlast.sandboxes.config import Sandbox
from outlast.sandboxes.launch import relay_command
from outlast.sandboxes.network.policy import Policy
from outlast.sandboxes.provider import (
    WORKSPACE,
    BucketMount,
    Channel,
    Listed,
    Provider,
    SandboxLost,
    SandboxSpec,
)
from outlast.sandboxes.providers.hosted import (
    NO_PYTHON_CODES,
    PYTHON_PROBE,
    headers_by_domain,
    no_python,
    pieces,
    require_domains,
)

DEFAULT_IMAGE = "python:3.13"
_DAY_S = 24 * 3600
_TAG_LENGTH = 63
_SMALL_REQUEST_MB = 128
_FAULTS = (errors.Error, GRPCError, StreamTerminatedError, OSError)
_GONE = (
    errors.NotFoundError,
    errors.ConflictError,
    errors.SandboxTerminatedError,
    errors.SandboxTimeoutError,
)


class ModalSettings(EnvSettings):
    modal_app: str = "outlast"
    modal_lifetime_s: int = Field(default=_DAY_S, ge=10, le=_DAY_S)


class ModalProvider(Provider):
    name = "modal"

    def __init__(self, settings: Settings, deployment: str) -> None:
        super().__init__(settings, deployment)
        self._options = ModalSettings.load()
        self.lifetime_s = self._options.modal_lifetime_s
        self._client: modal.Client | None = None
        self._app: modal.App | None = None
        self._opening = asyncio.Lock()
        # Modal lists sandboxes without their tags. Our tags never change, so they are fetched only once.
        self._tags: dict[str, dict[str, str]] = {}

    def validate(self, config: Sandbox) -> None:
        if config.disk_mb:
            raise OutlastError("unsupported", "Modal sets a sandbox's disk itself: leave out `disk_mb`")
        require_domains("Modal", Policy(config.hosts))

    def validate_policy(self, config: Sandbox, policy: Policy) -> None:
        require_domains("Modal", policy)
        if config.gpu and policy.credentials:
            raise OutlastError("unsupported", "Modal cannot add a secret's value for a sandbox with a GPU")

    async def check(self) -> None:
        with _sorted_errors():
            await self._open()

    async def platform(self, config: Sandbox) -> str:
        return config.image or DEFAULT_IMAGE

    async def create(self, spec: SandboxSpec) -> None:
        image = spec.config.image or DEFAULT_IMAGE
        with _sorted_errors():
            try:
                sandbox = await self._start(spec, image)
            except errors.AlreadyExistsError:
                sandbox = await self._find(spec.name)
            try:
                await _require_python(sandbox, image)
            finally:
                await _detach(sandbox)

    async def connect(self, name: str) -> Channel:
        with _sorted_errors():
            sandbox = await self._find(name)
            try:
                relay = await sandbox.exec.aio(*relay_command(), text=False, stderr=StreamType.DEVNULL)
            except BaseException:
                await _detach(sandbox)
                raise
            return _Channel(sandbox, relay)

    async def set_policy(self, name: str, policy: Policy) -> None:
        with _sorted_errors():
            sandbox = await self._find(name)
            try:
                await sandbox.set_outbound_policy.aio(_outbound_policy(policy))
            finally:
                await _detach(sandbox)

    async def destroy(self, name: str) -> None:
        with suppress(SandboxLost), _sorted_errors():
            # The name is free again only once the sandbox has ended.
            await (await self._find(name)).terminate.aio(wait=True)

    async def list(self) -> list[Listed]:
        known, current = self._tags, {}
        with _sorted_errors():
            app = await self._open()
            ours = _to_tags("deployment", self.deployment)
            async for sandbox in modal.Sandbox.list.aio(app_id=app.app_id, tags=ours, client=self._client):
                with suppress(*_GONE):
                    current[sandbox.object_id] = known.get(sandbox.object_id) or await sandbox.get_tags.aio()
        self._tags = current
        return [
            Listed(
                tags["name"], _from_tags("task", tags), datetime.fromtimestamp(float(tags["created"]), UTC)
            )
            for tags in current.values()
            if _from_tags("deployment", tags) == self.deployment
        ]

    async def _open(self) -> modal.App:
        async with self._opening:
            token = modal_config["token_id"], modal_config["token_secret"]
            # The SDK's shared client keeps the first address and token that this process saw.
            if self._client is None and all(token):
                self._client = await modal.Client.from_credentials.aio(*token)
            if self._app is None:
                name = self._options.modal_app
                self._app = await modal.App.lookup.aio(name, client=self._client, create_if_missing=True)
            return self._app

    async def _find(self, name: str) -> modal.Sandbox:
        await self._open()
        try:
            return await modal.Sandbox.from_name.aio(self._options.modal_app, name, client=self._client)
        except errors.NotFoundError:
            raise SandboxLost(f"Modal has no running sandbox {name}") from None

    async def _start(self, spec: SandboxSpec, image: str) -> modal.Sandbox:
        app, config = await self._open(), spec.config
        policy = spec.policy
        needs_rules = policy and (policy.credentials or not policy.is_open)
        # Modal bills the larger of the request and the use, so the default `memory_mb` is only a limit.
        requested_mb = config.memory_mb if "memory_mb" in config.model_fields_set else _SMALL_REQUEST_MB
        try:
            return await modal.Sandbox.create.aio(
                *("sh", "-c", "while :; do sleep 86400; done"),  # The loop survives a `pkill sleep`.
                app=app,
                client=self._client,
                name=spec.name,
                tags={"name": spec.name, "created": f"{datetime.now(UTC).timestamp():.3f}"}
                | _to_tags("deployment", self.deployment)
                | _to_tags("task", spec.task),
                image=modal.Image.from_registry(
                    image, setup_dockerfile_commands=["ENTRYPOINT []", f"WORKDIR {WORKSPACE}"]
                ),
                workdir=WORKSPACE,
                timeout=self._options.modal_lifetime_s,
                cpu=(config.cpu, config.cpu) if config.cpu else None,
                memory=(requested_mb, config.memory_mb),
                gpu=config.gpu,
                block_network=policy is None,
                outbound_policy=_outbound_policy(policy) if policy and needs_rules else None,
                volumes={f"{WORKSPACE}/{mount.path}": _bucket(mount) for mount in spec.mounts},
            )
        except errors.RemoteError as error:
            problem = f"Modal could not build {image}; check that it is a public image: {_line(error)}"
            raise OutlastError("bad_image", problem) from error
        except _GONE as error:
            self._app = None  # The app may have been stopped, so the retry looks it up again.
            raise Outage("sandbox_unavailable", f"Modal did not start the sandbox: {_line(error)}") from error


class _Channel:
    def __init__(self, sandbox: modal.Sandbox, relay: "ContainerProcess[bytes]") -> None:
        self._sandbox = sandbox
        self._relay = relay
        self._sending = asyncio.Lock()

    async def send(self, data: bytes) -> None:
        try:
            async with self._sending:
                for piece in pieces(data):
                    self._relay.stdin.write(piece)
                    await self._relay.stdin.drain.aio()
        except (*_FAULTS, ValueError) as error:
            raise SandboxLost(f"The Modal sandbox takes no more input: {_line(error)}") from error

    async def receive(self) -> bytes:
        try:
            return await anext(self._relay.stdout, b"")
        except _FAULTS:
            return b""

    async def close(self) -> None:
        # Modal cannot kill a process; the relay ends with its input.
        with suppress(*_FAULTS):
            async with asyncio.timeout(2), self._sending:
                self._relay.stdin.write_eof()
                await self._relay.stdin.drain.aio()
        await _detach(self._sandbox)


async def _detach(sandbox: modal.Sandbox) -> None:
    await sandbox.detach.aio()  # type: ignore[no-untyped-call]


async def _require_python(sandbox: modal.Sandbox, image: str) -> None:
    try:
        code = await (await sandbox.exec.aio("sh", "-c", PYTHON_PROBE)).wait.aio()
    except _GONE:
        code = None
    if code in NO_PYTHON_CODES:
        await sandbox.terminate.aio(wait=True)
        raise no_python(f"image {image}")
    if code != 0:
        status = await sandbox.status.aio()
        cause = _line(status.message or status.termination_reason_name or f"exit code {code}")
        if status.termination_reason in (Reason.START_FAILED, Reason.EXITED, Reason.SPEND_LIMIT):
            fix = "check the image, the mounts and the account's limits"
            raise OutlastError("sandbox_refused", f"Modal could not start {image} ({cause}); {fix}")
        raise SandboxLost(f"The Modal sandbox ended as it started: {cause}")


def _outbound_policy(policy: Policy) -> modal.OutboundPolicy:
    routes = []
    for domain, headers in headers_by_domain(policy).items():
        # Each value goes in a secret, so that it is no part of the sandbox's definition.
        values: dict[str, str | None] = {f"VALUE_{n}": value for n, value in enumerate(headers.values())}
        templates = {header: f"${variable}" for header, variable in zip(headers, values, strict=True)}
        secret = modal.Secret.from_dict(values)
        routes.append(
            modal.OutboundRoute.https(
                domains=[domain], header_replacements=[{"headers": templates, "secret": secret}]
            )
        )
    if policy.hosts and not policy.is_open:
        routes.append(modal.OutboundRoute.tls(domains=[host.name for host in policy.hosts]))
    routes.append(modal.OutboundRoute.any() if policy.is_open else modal.OutboundRoute.any().block())
    return modal.OutboundPolicy(routes=routes, allow_tls_decryption=bool(policy.credentials))


def _bucket(mount: BucketMount) -> modal.CloudBucketMount:
    # The secret goes to the mount alone. The sandbox's environment gets none of it.
    variables: dict[str, str | None] = {**mount.credentials, "AWS_REGION": mount.region}
    return modal.CloudBucketMount(
        mount.bucket,
        bucket_endpoint_url=mount.endpoint,
        key_prefix=mount.prefix or None,
        secret=modal.Secret.from_dict(variables) if mount.credentials else None,
        read_only=mount.read_only,
        force_path_style=mount.endpoint is not None,
    )


def _to_tags(key: str, text: str) -> dict[str, str]:
    """Any text as tags that are short and plain enough for Modal: `task.0`, `task.1`, …"""
    plain = quote(text, safe="").replace("_", "%5F").replace("~", "%7E").replace("%", "_")
    return {f"{key}.{n}": part for n, part in enumerate(re.findall(f".{{1,{_TAG_LENGTH}}}", plain))}


def _from_tags(key: str, tags: dict[str, str]) -> str:
    parts = takewhile(bool, (tags.get(f"{key}.{n}", "") for n in count()))
    return unquote("".join(parts).replace("_", "%"))


def _line(cause: object) -> str:
    return preview(str(cause) or type(cause).__name__, 300)


@contextmanager
def _sorted_errors() -> Iterator[None]:
    try:
        yield
    except (errors.AuthError, errors.PermissionDeniedError) as error:
        fix = "run `modal token new`, or set MODAL_TOKEN_ID and MODAL_TOKEN_SECRET"
        raise OutlastError("sandbox_auth", f"Modal has no token that it accepts: {fix}") from error
    except _GONE as error:
        raise SandboxLost(f"The Modal sandbox is gone: {_line(error)}") from error
    except (errors.InvalidError, errors.VersionError, errors.UnimplementedError) as error:
        raise OutlastError("sandbox_refused", f"Modal refused the request: {_line(error)}") from error
    except _FAULTS as error:
        raise Outage("sandbox_unavailable", f"Modal is unavailable: {_line(error)}") from error
