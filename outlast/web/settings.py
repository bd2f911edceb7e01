"""What the environment configures for `outlast serve`."""

from pydantic import HttpUrl, PositiveInt, SecretStr

from outlast.core.settings import EnvSettings


class WebSettings(EnvSettings):
    tokens: SecretStr | None = None
    """`name:token,…` or `name:token:role,…`. The name is recorded with whatever its token decides or says."""
    forge_webhook_secret: SecretStr | None = None
    """What GitHub or Gitea signs its webhooks with. Without it, they are refused."""
    temporal_ui: HttpUrl | None = None
    """Where a browser finds Temporal's UI. By default, the embedded server's."""
    max_upload_bytes: PositiveInt = 2**30
    """The largest request that starts a task, attachments included."""
