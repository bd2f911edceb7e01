"""Test doubles for your own tests. Importing them loads neither openai nor temporalio."""

from typing import TYPE_CHECKING, Any

from outlast.testing.model import Script, ScriptedModel
from outlast.testing.requests import ModelRequest
from outlast.testing.turns import Turn, call, error, raw_call, refuse, say

__all__ = ["ModelRequest", "Script", "ScriptedModel", "Turn", "call", "error", "raw_call", "refuse", "say"]

if TYPE_CHECKING:
    from outlast.testing.provider_contract import ProviderContract as ProviderContract
else:

    def __getattr__(name: str) -> Any:
        """Imports the contract suite on first use, since it alone needs pytest."""
        if name != "ProviderContract":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import pytest

        pytest.register_assert_rewrite(f"{__name__}.provider_contract")
        from outlast.testing.provider_contract import ProviderContract

        return ProviderContract
