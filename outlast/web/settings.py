"""What the environment configures for `outlast serve`."""

from pydantic import Field, HttpUrl, PositiveInt, SecretStr

from outlast.core.settings import EnvSettings


class WebSettings(EnvSettings):
    tokens: SecretStr | None = None
    """`name:token,…` or `name:token:role,…`. The name is recorded with whatever its token decides or says."""
    forge_webhook_secret: SecretStr | None = None
    """What GitHub or Gitea signs its webhooks with. Without it, they are refused."""
    temporal_ui: HttpUrl | None = None
    """Where a browser finds Temporal's UI. By default, the embedded server's."""
    currency: str = Field(default="USD", pattern="^[A-Z]{3}$")
    """That of the models' prices, with which the desk shows costs. The built-in prices are in US dollars."""
    max_upload_bytes: PositiveInt = 2**30
    """The largest request that starts a task, attachments included."""
