"""Sandboxes: the providers, and the worker's side of the guest that runs in each.

The names here are all that a provider of your own needs; see docs/guides/providers.md.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outlast.sandboxes.launch import relay_command as relay_command
    from outlast.sandboxes.process_channel import ProcessChannel as ProcessChannel
    from outlast.sandboxes.provider import BucketMount as BucketMount
    from outlast.sandboxes.provider import Channel as Channel
    from outlast.sandboxes.provider import Listed as Listed
    from outlast.sandboxes.provider import Provider as Provider
    from outlast.sandboxes.provider import SandboxLost as SandboxLost
    from outlast.sandboxes.provider import SandboxSpec as SandboxSpec
    from outlast.sandboxes.registry import open_provider as open_provider

# The names are imported on first use, so that a sandbox's proxy process loads none of them.
_EXPORTS = {
    "launch": ["relay_command"],
    "process_channel": ["ProcessChannel"],
    "provider": ["BucketMount", "Channel", "Listed", "Provider", "SandboxLost", "SandboxSpec"],
    "registry": ["open_provider"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
