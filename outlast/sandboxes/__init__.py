"""Sandboxes: the providers, and the worker's side of the guest that runs in each.

The names here are all that a provider of your own needs; see docs/writing-a-provider.md.
"""

from outlast.sandboxes.launch import relay_command
from outlast.sandboxes.process_channel import ProcessChannel
from outlast.sandboxes.provider import BucketMount, Channel, Listed, Provider, SandboxLost, SandboxSpec
from outlast.sandboxes.registry import open_provider

__all__ = [
    "BucketMount",
    "Channel",
    "Listed",
    "ProcessChannel",
    "Provider",
    "SandboxLost",
    "SandboxSpec",
    "open_provider",
    "relay_command",
]
