"""How an agent's sandbox is set up."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

from outlast.core.settings import ProviderName


class Sandbox(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    provider: ProviderName | None = None
    """By default, `OUTLAST_SANDBOX`."""
    image: str | None = None
    """A Docker or Modal image, or an E2B template. It must have Python 3.8 or later."""
    cpu: PositiveFloat | None = None
    memory_mb: PositiveInt = 4096
    max_processes: PositiveInt = 1024
    gpu: str | None = None
    network: bool | tuple[str, ...] = False
    """Off, on, or the only domains that may be reached. A provider that cannot hold the rule refuses it."""
    env: dict[str, str] = {}
    proxy: str | None = None
    ca_certificates: tuple[Path, ...] = ()
    """PEM files on the worker, trusted in the sandbox beside its own."""
    setup: tuple[str, ...] = ()
    """Commands that run in each new sandbox, once the workspace is restored."""
