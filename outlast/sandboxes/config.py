"""How an agent's sandbox is set up."""

from pathlib import Path
from typing import ClassVar

from pydantic import (
    BaseModel,
    ConfigDict,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_serializer,
    field_validator,
)

from outlast.sandboxes.network.hosts import EVERY_PUBLIC_HOST, Host


class NamedProvider:
    """The part of `Provider` that `Sandbox` needs to know. A provider subclasses `Provider`, not this."""

    name: ClassVar[str]
    """The provider's name in checkpoints and in a task's status."""


class Sandbox(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    provider: str | type[NamedProvider] | None = None
    """A provider's name or class. By default, `OUTLAST_SANDBOX`."""
    image: str | None = None
    """A Docker or Modal image, or an E2B template. It must have Python 3.8 or later."""
    cpu: PositiveFloat | None = None
    memory_mb: PositiveInt = 4096
    disk_mb: PositiveInt | None = None
    """The disk limit, for `local` and `docker`. By default, 10 GiB more than the starting files."""
    max_processes: PositiveInt = 1024
    gpu: str | None = None
    network: bool | tuple[str, ...] = False
    """Off, every public host, or a list of hosts. A provider that cannot enforce this refuses it."""
    env: dict[str, str] = {}
    proxy: str | None = None
    """The URL of a proxy that the sandbox's HTTP and HTTPS traffic must pass through."""
    ca_certificates: tuple[Path, ...] = ()
    """PEM files on the worker. The sandbox trusts them in addition to its own authorities."""
    prepare: tuple[str, ...] = ()
    """Commands that install the project's dependencies. They run once, and later tasks get the result."""
    prepare_inputs: tuple[str, ...] | None = None
    """Globs for the files whose change makes `prepare` run again.

    By default, the usual lock files, and the files that the commands name.
    """
    setup: tuple[str, ...] = ()
    """Commands that run in each new sandbox, once the workspace is restored."""
    options: dict[str, JsonValue] = {}
    """For a provider that has options of its own."""

    @property
    def provider_name(self) -> str | None:
        return self.provider.name if isinstance(self.provider, type) else self.provider

    @property
    def hosts(self) -> tuple[Host, ...]:
        return (EVERY_PUBLIC_HOST,) if self.network is True else tuple(map(Host.parse, self.network or ()))

    @field_validator("network")
    @classmethod
    def _require_hosts(cls, network: bool | tuple[str, ...]) -> bool | tuple[str, ...]:
        return network if isinstance(network, bool) else tuple(str(Host.parse(host)) for host in network)

    @field_validator("prepare")
    @classmethod
    def _require_commands(cls, commands: tuple[str, ...]) -> tuple[str, ...]:
        if any(not command.strip() or "\0" in command for command in commands):
            raise ValueError("a command is empty or holds a NUL")
        return commands

    @field_validator("prepare_inputs")
    @classmethod
    def _require_globs(cls, globs: tuple[str, ...] | None, info: ValidationInfo) -> tuple[str, ...] | None:
        if globs is None:
            return None
        if not info.data.get("prepare", True):
            raise ValueError("it needs `prepare`")
        globs = tuple(glob.removeprefix("/workspace/").removeprefix("./") for glob in globs)
        if any(
            not glob.isprintable() or {"", ".."} & set(glob.removesuffix("/").split("/")) for glob in globs
        ):
            raise ValueError("give paths or globs inside the workspace, such as 'shop/package-lock.json'")
        return globs

    @field_validator("provider", mode="before")
    @classmethod
    def _require_a_name(cls, provider: object) -> object:
        if isinstance(provider, str | None) or (isinstance(provider, type) and hasattr(provider, "name")):
            return provider
        raise ValueError("give a provider's name, or a subclass of Provider that sets `name`")

    @field_serializer("provider")
    def _as_name(self, _: object) -> str | None:
        return self.provider_name
