"""Sandboxes: the providers, and the worker's side of the guest that runs in each."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from outlast.core.settings import ProviderName, Settings
    from outlast.sandboxes.provider import Provider

_CLASSES = {
    "local": "LocalProvider",
    "docker": "DockerProvider",
    "modal": "ModalProvider",
    "e2b": "E2BProvider",
}


def open_provider(name: "ProviderName", settings: "Settings", deployment: str) -> "Provider":
    """Import a provider, and with it its SDK, only when it is used."""
    provider: type[Provider] = getattr(import_module(f"{__name__}.providers.{name}"), _CLASSES[name])
    return provider(settings, deployment)
