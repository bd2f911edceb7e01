"""The chaos run's agents, on workers for which every stored record is of a newer release."""

from outlast.storage.checkpoints import codec
from tests.chaos.app import coder, flooder, helper, reviewer  # noqa: F401

codec.FORMAT -= 1
