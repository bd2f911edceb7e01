"""What a sandbox provider must do. Everything that behaves alike everywhere is in the guest."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import ClassVar, Protocol

from pydantic import BaseModel

from outlast.core.errors import OutlastError
from outlast.core.settings import Settings
from outlast.sandboxes.config import NamedProvider, Sandbox
from outlast.sandboxes.errors import SandboxLost as SandboxLost
from outlast.sandboxes.network.control import Proxy
from outlast.sandboxes.network.policy import Policy

WORKSPACE = "/workspace"
SHOWN_PROGRAMS = "/opt/outlast/programs"


@dataclass(frozen=True)
class BucketMount:
    """An S3 prefix to show in the workspace. Its keys never enter the sandbox."""

    path: str
    """Relative to the workspace."""
    bucket: str
    prefix: str
    """Empty, or ending in `/`."""
    read_only: bool
    endpoint: str | None
    region: str | None
    credentials: dict[str, str] = field(repr=False)
    """`AWS_ACCESS_KEY_ID`, `AWS_SECRET_ACCESS_KEY` and perhaps `AWS_SESSION_TOKEN`."""


@dataclass(frozen=True)
class KeptTree:
    """The workspace of an earlier sandbox, as its restore left it."""

    label: str
    """The worker's name for the snapshot."""
    missing: frozenset[str]
    """The snapshot's paths that are no longer there."""


class WantedTree(Protocol):
    """The workspace that a new sandbox is about to get. Both methods may block."""

    def label(self) -> str: ...

    def rank(self, tree: KeptTree) -> float:
        """How much the tree would help the sandbox. A tree is used only if this is above zero."""


@dataclass(frozen=True)
class SandboxSpec:
    name: str
    """At most 63 of `a-z0-9-`, and unique across deployments."""
    task: str
    config: Sandbox
    mounts: tuple[BucketMount, ...] = ()
    policy: Policy | None = None
    """What the sandbox may reach at first. None if it will never have a network."""
    programs: tuple[Path, ...] = ()
    """Paths on the worker. A provider on the same machine shows them, read-only, in `SHOWN_PROGRAMS`."""
    restored_bytes: int = 0
    """The size of the files that will be restored into the sandbox."""
    wanted_tree: WantedTree | None = None
    """For a provider that keeps trees. None if the sandbox has no use for one."""

    def __post_init__(self) -> None:
        if self.policy is None and self.config.network:
            object.__setattr__(self, "policy", Policy(self.config.hosts))

    @property
    def is_open(self) -> bool:
        return self.policy is not None and self.policy.is_open

    @property
    def disk_bytes(self) -> int:
        """How much the sandbox's files may take. The checkpoint that it starts with always fits."""
        if self.config.disk_mb:
            return max(self.config.disk_mb * 2**20, self.restored_bytes)
        return self.restored_bytes + 10 * 2**30


@dataclass(frozen=True)
class Listed:
    name: str
    task: str
    created_at: datetime
    paused: bool = False


class Channel(Protocol):
    """Bytes to and from a guest. Closing it leaves the guest and its commands running."""

    async def send(self, data: bytes) -> None:
        """Raises `SandboxLost` if the other end is gone."""

    async def receive(self) -> bytes:
        """Some bytes, or none when the other end is gone."""

    async def close(self) -> None: ...


class NoOptions(BaseModel, extra="forbid"):
    pass


class Provider(NamedProvider, ABC):
    """One deployment's sandboxes, addressed by name. They outlive the worker that made them.

    A service that cannot be reached raises `Outage`; a bad key, image or option raises `OutlastError`.
    """

    Options: ClassVar[type[BaseModel]] = NoOptions
    """What `Sandbox(options=…)` may hold."""
    has_proxy: ClassVar[bool] = False
    """Whether Outlast's own proxy enforces the policies. If so, the provider needs no `set_policy`."""
    lifetime_s: float | None = None
    """The age at which the provider ends a sandbox."""

    def __init__(self, settings: Settings, deployment: str) -> None:
        self.settings = settings
        self.deployment = deployment

    @abstractmethod
    def validate(self, config: Sandbox) -> None:
        """Raise `OutlastError` if the provider cannot give all that `config` asks for.

        A worker calls this for each agent when it starts, so `create` gets only what has passed.
        """

    def programs(self, config: Sandbox) -> Sequence[str] | None:
        """Which of `toolbox.PROGRAMS` a sandbox has. With None, the sandbox's guest is asked instead."""
        return None

    async def platform(self, config: Sandbox) -> str:
        """Names the image and the architecture. A result of `prepare` is reused only on the same one."""
        return config.image or ""

    def validate_policy(self, config: Sandbox, policy: Policy) -> None:
        """Raise `OutlastError` if such a sandbox cannot be given this policy, at its start or later.

        By default a provider enforces only `config.network`, so it refuses grants and secrets with hosts.
        """
        if policy.credentials or policy.hosts != config.hosts:
            raise OutlastError("unsupported", f"the {self.name} sandbox takes no grant and no `Secret`")

    async def set_policy(self, name: str, policy: Policy) -> None:
        """Change what a running sandbox may reach, for a provider that has rules of its own."""
        raise NotImplementedError

    def proxy(self, name: str) -> Proxy:
        """The sandbox's proxy. Only a provider that `has_proxy` needs this method."""
        raise NotImplementedError

    @property
    def keeps_trees(self) -> bool:
        """Whether it keeps removed sandboxes' workspaces for later ones."""
        return False

    def kept_tree(self, name: str) -> KeptTree | None:
        """The tree that the sandbox was made with. The answer must not come from inside the sandbox."""
        return None

    async def check(self) -> None:
        """Raise an error that says how to fix it, if no sandbox could be made."""
        await self.list()

    @abstractmethod
    async def create(self, spec: SandboxSpec) -> None:
        """Make the sandbox, unless a live one has that name. A dead one of that name is replaced."""

    @abstractmethod
    async def connect(self, name: str) -> Channel:
        """Reach the sandbox's guest, resuming it if it is paused. Raises `SandboxLost` if it is gone."""

    @abstractmethod
    async def destroy(self, name: str) -> None:
        """Remove the sandbox and all that it left. A missing one is no error."""

    @abstractmethod
    async def list(self) -> list[Listed]:
        """This deployment's sandboxes, including dead ones whose remains still need `destroy`."""

    async def release(self, name: str) -> None:
        """Free the sandbox while its task waits. A provider that can pause a sandbox should do that."""
        await self.destroy(name)

    @property
    def pauses(self) -> bool:
        """Whether processes outlive a release."""
        return type(self).release is not Provider.release
