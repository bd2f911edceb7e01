"""The built-in providers. `modal` and `e2b` meet loopback stand-ins; `-live` ones need keys."""

from outlast.testing import ProviderContract
from tests.sandboxes.harness import on


@on("local", "docker", "modal", "e2b", "modal-live", "e2b-live")
class TestBuiltIn(ProviderContract):
    fleet = None  # Gives way to the fixture in conftest.py, which also starts the provider's service.
