"""What the environment configures. Each field is the variable `OUTLAST_<FIELD>`."""

import sys
from pathlib import Path
from typing import Annotated, Self

from platformdirs import user_data_path
from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from outlast.core.errors import OutlastError
from outlast.core.queues import project_queue


class EnvSettings(BaseSettings):
    """A group of `OUTLAST_…` variables."""

    model_config = SettingsConfigDict(env_prefix="OUTLAST_", env_ignore_empty=True, frozen=True)

    @classmethod
    def load(cls) -> Self:
        """Read the environment, naming the variable that is wrong."""
        try:
            return cls()
        except ValidationError as error:
            problem = error.errors()[0]
            variable = f"OUTLAST_{problem['loc'][0]}".upper()
            raise OutlastError("bad_setting", f"{variable}: {problem['msg']}") from None


class Settings(EnvSettings):
    home: Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())] = Field(
        default_factory=lambda: user_data_path("outlast")
    )
    """Everything kept on this machine, local sandboxes included."""
    store: str | None = None
    """`s3://bucket/prefix` or a directory. By default, a directory in the home."""
    sandbox: str = "local" if sys.platform == "linux" else "docker"
    task_queue: str = "outlast"
    project: str | None = Field(default=None, pattern=r"^[\w-]+$")
    """Whose task queue to use, in place of the shared one. Commands and `running` set it by themselves."""
    codec: str | None = None
    """`module:name` of a Temporal payload codec, or of a data converter that has one."""

    model: str = "gpt-6-luna"
    model_attempts: PositiveInt | None = None
    """Requests for one reply before the task fails. By default an outage is waited out."""
    currency: str = Field(default="USD", pattern="^[A-Z]{3}$")
    """That of the models' prices, with which the desk and the bot show costs."""
    script_url: str | None = None
    """A scripted model that gets every model request, whichever server an agent names, and no key."""

    reserved_hosts: str = ""
    """`host[:port],…` that no sandbox may reach: a desk or a Temporal UI that is not in this home."""

    max_files: PositiveInt = 500_000
    max_workspace_bytes: PositiveInt = 50 * 2**30
    max_kept_bytes: int = Field(default=4 * 2**30, ge=0)
    """The most disk space for the workspaces that the `local` provider keeps for later sandboxes."""

    release_after_s: float = Field(default=10, ge=0)
    """How long a waiting task keeps its sandbox."""
    keep_processes_s: float = Field(default=1800, ge=0)
    """How much longer it keeps a sandbox in which background processes are alive."""
    max_session_bytes: PositiveInt = 512 * 2**20
    """The most memory for the conversations that a worker keeps between steps."""
    heartbeat_timeout_s: PositiveFloat = 6
    """How long a silent worker keeps its step."""
    sweep_every_s: PositiveFloat = 15
    max_history_events: int = Field(default=2000, ge=10)
    """The history length at which a workflow continues as new."""

    webhook_url: str | None = None
    webhook_secret: SecretStr | None = None

    @property
    def project_queue(self) -> str:
        return project_queue(self.task_queue, self.project)

    @property
    def store_url(self) -> str:
        return self.store or str(self.home / "store")
