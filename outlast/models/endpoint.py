"""Where a model is served, and with which key."""

import os
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from outlast.core.errors import OutlastError
from outlast.models.config import Model

OPENAI_URL = "https://api.openai.com/v1"


@dataclass(frozen=True)
class Endpoint:
    url: str = field(repr=False)
    server: str
    """`url` without credentials: fit to be stored and shown."""
    key_variable: str | None
    key: str = field(repr=False)
    is_default: bool
    """Only the default server is told anything that the `OPENAI_…` variables hold."""

    @property
    def secrets(self) -> list[str]:
        return [self.key, unquote(urlsplit(self.url).password or "")]


def endpoint_of(model: Model) -> Endpoint:
    is_default = not model.base_url
    url = (model.base_url or os.environ.get("OPENAI_BASE_URL", "")).strip() or OPENAI_URL
    host, server = _public_parts(url, "OPENAI_BASE_URL" if is_default else "The model's base_url")
    variable = model.api_key_env or ("OPENAI_API_KEY" if is_default else None)
    key = os.environ.get(variable, "").strip() if variable else ""

    if not key and (model.api_key_env or host == "api.openai.com" or host.endswith(".api.openai.com")):
        mend = f"set {variable} where the worker runs" if variable else "give the model an api_key_env"
        raise OutlastError("missing_key", f"There is no key for {server}: {mend}.")
    if not (key.isascii() and key.isprintable()):
        raise OutlastError("bad_key", f"{variable} holds characters that no key has: copy the key again.")
    return Endpoint(url, server, variable, key, is_default)


def _public_parts(url: str, setting: str) -> tuple[str, str]:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.query:
            address = parts.netloc.rpartition("@")[2].lower()
            return parts.hostname, f"{parts.scheme}://{address}{parts.path.rstrip('/')}"
    except ValueError:
        pass
    raise OutlastError("bad_setting", f"{setting} must be an address such as http://localhost:8000/v1.")
