"""A `Model` with every default filled in: its name, API, address and key."""

import os
from dataclasses import dataclass, field, replace
from urllib.parse import unquote, urlsplit

from outlast.core.errors import OutlastError
from outlast.core.settings import Settings
from outlast.models.config import Api, Model
from outlast.models.servers import OTHER, Server, server_at

_DEFAULT_URLS = {"OPENAI": "https://api.openai.com/v1", "ANTHROPIC": "https://api.anthropic.com"}
_SHORTEST_SECRET = 8


@dataclass(frozen=True)
class Endpoint:
    model: str
    api: Api
    server: Server
    url: str = field(repr=False)
    address: str
    """`url` without credentials, so it is safe to store and show."""
    url_setting: str
    """The setting that gave the address, for error messages."""
    is_default: bool
    """Whether the model has no `base_url`. Only then are the SDK's header variables sent to the server."""
    key_variable: str | None = None
    key: str = field(default="", repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def origin(self) -> str:
        """Marks the replies that this endpoint wrote."""
        return f"{self.api} {self.address} {self.model}"

    @property
    def secrets(self) -> list[str]:
        in_headers = [word for value in self.headers.values() for word in value.split()]
        password = unquote(urlsplit(self.url).password or "")
        return [self.key, password, *(word for word in in_headers if len(word) >= _SHORTEST_SECRET)]


def locate(model: Model, settings: Settings) -> Endpoint:
    """Where `model` is served, without its key."""
    name = model.name or settings.model
    vendor = _vendor(model, name)
    setting = "the model's base_url" if model.base_url else f"{vendor}_BASE_URL"
    url = (model.base_url or os.environ.get(setting, "")).strip() or _DEFAULT_URLS[vendor]
    host, address = _public_parts(url, setting)
    server = server_at(host)
    api = model.api or ("messages" if vendor == "ANTHROPIC" and not model.base_url else server.api)
    usual_key = server.key_variable if address.startswith("https:") else None
    variable = model.api_key_env or (usual_key if model.base_url else f"{vendor}_API_KEY")
    return Endpoint(name, api, server, url, address, setting, not model.base_url, variable)


def endpoint_of(model: Model, settings: Settings) -> Endpoint:
    """Raises if the key or the address is missing or malformed."""
    endpoint = locate(model, settings)
    if url := settings.script_url:
        return replace(endpoint, url=url, address=url, is_default=False, key_variable=None)
    variable = endpoint.key_variable
    key = os.environ.get(variable, "").strip() if variable else ""
    # A header may carry the key, as Azure's `api-key` does.
    if not key and (model.api_key_env or (endpoint.server is not OTHER and not model.headers)):
        fix = f"set {variable} where the worker runs" if variable else "give the model an api_key_env"
        raise OutlastError("missing_key", f"There is no key for {endpoint.address}: {fix}.")
    if not (key.isascii() and key.isprintable()):
        raise OutlastError("bad_key", f"{variable} holds characters that no key has: copy the key again.")
    return replace(endpoint, key=key, headers=model.headers)


def _vendor(model: Model, name: str) -> str:
    """The prefix of the environment variables that apply: "OPENAI" or "ANTHROPIC".

    A gateway in OPENAI_BASE_URL also serves Claude, unless ANTHROPIC_BASE_URL is set.
    """
    if model.api:
        return "ANTHROPIC" if model.api == "messages" else "OPENAI"
    gateway = os.environ.get("OPENAI_BASE_URL", "").rstrip("/").removeprefix(_DEFAULT_URLS["OPENAI"])
    has_gateway = gateway and not os.environ.get("ANTHROPIC_BASE_URL")
    return "ANTHROPIC" if name.startswith("claude") and not has_gateway else "OPENAI"


def _public_parts(url: str, setting: str) -> tuple[str, str]:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.query:
            address = parts.netloc.rpartition("@")[2].lower()
            return parts.hostname, f"{parts.scheme}://{address}{parts.path.rstrip('/')}"
    except ValueError:
        pass
    raise OutlastError("bad_setting", f"Set {setting} to an address such as http://localhost:8000/v1.")
