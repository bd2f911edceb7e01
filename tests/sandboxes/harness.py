import pytest


def on(*providers):
    """Run a test with the `fleet` of each of these."""
    return pytest.mark.parametrize("fleet", providers, indirect=True)
